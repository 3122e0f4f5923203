"""What lies behind `polyrank.LLM`."""
