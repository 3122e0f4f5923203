"""Sources of a base model's weights."""
