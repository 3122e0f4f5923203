"""Adapter management: locating, validating and storing adapters, and resolving their names."""
