"""From a `GenerationRequest` to a stream of events. Nothing here knows of HTTP."""
