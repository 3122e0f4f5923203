"""Finding, validating and naming adapters."""
