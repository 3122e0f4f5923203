"""The collectives of one tensor-parallel group: NCCL on GPUs, gloo on CPUs."""

from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from lora.layout import Shard

# Older releases of torch have only the second name, and newer ones deprecate it.
_all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class TPGroup(NamedTuple):
    """One rank's handle on its TP group. Every rank must make the same calls in the same order.

    Without a process group, it is a group of one whose collectives return their input.
    """

    shard: Shard = Shard()
    process_group: dist.ProcessGroup | None = None

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum `x` over the ranks in place, and return it."""
        if self.process_group is not None:
            dist.all_reduce(x, group=self.process_group)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Return every rank's `x`, concatenated along the last dimension."""
        if self.process_group is None:
            return x
        parts = x.new_empty(self.shard.size, *x.shape)
        _all_gather_single(parts.flatten(), x.flatten(), group=self.process_group)
        return parts.movedim(0, -2).flatten(-2)

    def broadcast(self, x: Tensor) -> Tensor:
        """Overwrite `x` with rank 0's `x`, and return it."""
        if self.process_group is not None:
            dist.broadcast(x, src=0, group=self.process_group)
        return x
