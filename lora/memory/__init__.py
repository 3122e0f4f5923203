"""Packing an adapter into pages, and the pool of adapters that are resident in the arena."""
