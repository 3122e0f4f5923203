"""Finds a base model's files, and turns its `config.json` into a `ModelSpec`."""
