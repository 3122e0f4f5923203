"""The decoder's forward pass, built from a `ModelSpec` for one rank."""
