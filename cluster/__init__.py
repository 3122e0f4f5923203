"""The service around the engines: HTTP, text, the adapter registry and Ray Serve."""
