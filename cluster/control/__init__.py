"""Placement, routing and failover. Nothing here reads a clock or a socket: time comes as ticks."""
