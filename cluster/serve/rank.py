"""The Ray actor that holds one rank. Ray starts and watches it, and carries none of its steps."""

import logging
import os
import sys
from contextlib import suppress

import ray

from cluster.config import ServiceConfig
from cluster.state.header import check_shared
from cluster.state.storage import open_storage
from cluster.text.grammar import base_vocabulary
from worker.distributed.link import Address, RankListener


class RankActor:
    def place(self) -> tuple[str, str | None]:
        """This rank's node, and its GPU there."""
        gpus = ray.get_gpu_ids()
        return ray.get_runtime_context().get_node_id(), str(gpus[0]) if gpus else None

    def pid(self) -> int:
        return os.getpid()

    def start_listener(self) -> Address:
        self._listener = RankListener(ray.util.get_node_ip_address())
        return self._listener.address

    def run(
        self, service: ServiceConfig, rank: int, address: Address, gpus: list[str], sharers: int
    ) -> None:
        """Serve until the group breaks up. `gpus` are the group's on this node."""
        config, own_gpu = service.engine, self.place()[1]
        check_shared(open_storage(service.state_dir))
        if own_gpu is not None:  # NCCL needs to see its peers, to reach them directly
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        # Imported late: CUDA reads that variable once, and a replica should not load torch at all.
        from worker.distributed import rank as loops
        from worker.models.files import sampled_digest

        if sampled_digest(config.model) != service.weights_digest:
            raise ValueError(
                f"the files in {config.model} are not those that the service was started with"
            )
        if own_gpu is None:
            loops.use_threads(max(1, _node_cores() // sharers))
        else:
            loops.use_gpu(gpus.index(own_gpu))
        if rank == 0:
            logger = logging.getLogger("polyrank")
            logger.addHandler(logging.StreamHandler(sys.stderr))  # Ray passes it on to the driver
            logger.setLevel(logging.INFO)
            with suppress(ValueError):  # a request with a constraint will be told why
                base_vocabulary(config.model)
            loops.run_leader(config, self._listener)
        else:
            loops.run_follower(config, rank, address)


def _node_cores() -> int:
    here = ray.get_runtime_context().get_node_id()
    return next(int(node["Resources"]["CPU"]) for node in ray.nodes() if node["NodeID"] == here)
