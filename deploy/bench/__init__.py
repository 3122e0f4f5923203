"""`polyrank bench`: a load generator for any server, and our own beside its peers."""
