"""The OpenAI-compatible API. It knows of engines only through `Engines`, and not of Ray."""
