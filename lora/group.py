"""The collectives of one tensor-parallel group: NCCL on GPUs, gloo on CPU."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lora.layout import Shard


class TPGroup(NamedTuple):
    """With no process group, this is a group of one whose collectives do nothing."""

    shard: Shard = Shard()
    process_group: dist.ProcessGroup | None = None

    def all_reduce(self, x: Tensor) -> Tensor:
        if self.process_group is not None:
            dist.all_reduce(x, group=self.process_group)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, joined along the last dimension."""
        if self.process_group is None:
            return x
        parts = [torch.empty_like(x) for _ in range(self.shard.size)]
        dist.all_gather(parts, x, group=self.process_group)
        return torch.cat(parts, dim=-1)

    def broadcast(self, x: Tensor) -> Tensor:
        """Overwrite `x` with rank 0's."""
        if self.process_group is not None:
            dist.broadcast(x, src=0, group=self.process_group)
        return x
