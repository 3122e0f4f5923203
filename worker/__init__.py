"""The engine: one tensor-parallel group that runs a base model with many adapters."""
