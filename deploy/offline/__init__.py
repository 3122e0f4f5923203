"""Offline inference: `polyrank.LLM` and `polyrank eval`."""
