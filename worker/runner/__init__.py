"""Runs a scheduled step on one rank: its inputs, the forward pass, sampling and adapter loads."""
