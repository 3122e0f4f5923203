"""The scheduler: decides which sequences run in each step, and which arena pages they use.

It runs on rank 0 only. It holds no tensors and reads no clock, so it can be tested in simulation.
"""
