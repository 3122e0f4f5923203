"""Images: decoding them, and running the vision tower."""
