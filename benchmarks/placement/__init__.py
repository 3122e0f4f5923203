"""Compares adapter placement with other routing policies, in simulation and on real replicas."""
