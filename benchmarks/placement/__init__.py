"""Our placement against other policies: simulated at scale, and checked on two real replicas."""
