"""The process loops of a tensor-parallel group, and the sockets between its ranks."""
