"""Reading a PEFT adapter's files, and validating them against a model."""
