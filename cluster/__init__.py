"""The service around the engines: HTTP, text, the adapter catalogue and Ray Serve."""
