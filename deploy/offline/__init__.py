"""Offline inference: the implementation of `polyrank.LLM`."""
