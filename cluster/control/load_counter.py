"""Counts the load that open sequences put on a replica, for routing."""

from cluster.control.messages import ReplicaLoad
from worker.messages import Adapter


class LoadCounter:
    """The number of open sequences, and the total pages of their distinct adapters."""

    def __init__(self) -> None:
        self.sequences = self.pages = 0
        self.users: dict[str, int] = {}  # the number of open sequences, by adapter digest

    def add(self, adapter: Adapter | None) -> None:
        self.sequences += 1
        if adapter:
            users = self.users[adapter.digest] = self.users.get(adapter.digest, 0) + 1
            self.pages += adapter.pages * (users == 1)

    def remove(self, adapter: Adapter | None) -> None:
        self.sequences -= 1
        if adapter:
            self.users[adapter.digest] -= 1
            if not self.users[adapter.digest]:
                del self.users[adapter.digest]
                self.pages -= adapter.pages

    def minus(self, part: "LoadCounter") -> ReplicaLoad:
        """This load minus `part`, which counts a subset of the same sequences."""
        return ReplicaLoad(self.sequences - part.sequences, self.pages - part.pages)
