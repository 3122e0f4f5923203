"""How a service's replicas fit on the cluster's GPUs, which decides how Serve places them."""

from collections import Counter
from typing import NamedTuple, Self

import ray
from ray._private.state import available_resources_per_node  # a developer API with no public name

from cluster.config import ReplicaRange


class GpuRoom(NamedTuple):
    """The GPUs that one service may use: those that are free, and those that it holds."""

    by_node: tuple[int, ...] = ()
    held: tuple[int, ...] = ()  # the number of GPUs of each replica that the service has now

    @classmethod
    def of(cls, application: str) -> Self:
        """Survey the cluster for the named Serve application.

        The room is empty if Ray is not initialized, as while `serve run` builds the application.
        Nodes that an autoscaler could add are not counted, because Ray does not report them.
        """
        if not ray.is_initialized():
            return cls()
        free = available_resources_per_node()
        by_node = Counter({node: int(own.get("GPU", 0)) for node, own in free.items()})
        held = []
        for group in ray.util.placement_group_table().values():
            # Serve names a replica's placement group after the replica.
            if group["state"] == "CREATED" and f"::{application}#Replica#" in group["name"]:
                bundles = [index for index, own in group["bundles"].items() if own.get("GPU")]
                by_node.update(group["bundles_to_node_id"][index] for index in bundles)
                held.append(len(bundles))
        return cls(tuple(by_node.values()), tuple(held))

    def keeps_groups_whole(self, ranks: int, replicas: ReplicaRange) -> bool:
        """Whether keeping each group of `ranks` on one node costs the service no replica."""
        whole = sum(gpus // ranks for gpus in self.by_node)
        return whole >= max(1, min(replicas.most, sum(self.by_node) // ranks))

    def has_spare(self, ranks: int, replicas: ReplicaRange) -> bool:
        """Whether one more replica than Serve's target fits, in any mix of old and new ones."""
        target = min(max(len(self.held), replicas.least), replicas.most)
        widest = max([ranks, *self.held])
        if self.keeps_groups_whole(ranks, replicas):
            return sum(gpus // widest for gpus in self.by_node) > target
        return sum(self.by_node) // widest > target
