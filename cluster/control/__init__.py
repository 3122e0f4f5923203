"""The control plane's logic: adapter placement, request routing, failover and autoscaling.

Nothing here reads a clock or a socket. Callers pass in messages and call `tick` at fixed intervals,
so the same code runs in production and in simulation.
"""
