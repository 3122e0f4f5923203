"""The Ray actor that runs one tensor-parallel rank.

Ray only starts and monitors a rank. Per-step traffic goes over the ranks' own connections.
"""

import os
from contextlib import suppress

import psutil
import ray

from cluster.config import ServiceConfig
from cluster.logs import log_to_stderr, logger
from cluster.serve.rank_errors import summarize
from cluster.serve.runtime import is_private
from cluster.state.header import check_shared
from cluster.state.storage import open_storage
from cluster.transport.cores import usable_cores
from worker.distributed.link import Address, RankListener


class RankActor:
    """One rank. `run` occupies one of the actor's two threads, and the other answers `pid`."""

    def place(self) -> tuple[str, str | None]:
        """This rank's Ray node id, and its GPU's id on that node if it has a GPU."""
        gpus = ray.get_gpu_ids()
        return ray.get_runtime_context().get_node_id(), str(gpus[0]) if gpus else None

    def pid(self) -> int:
        return os.getpid()

    def start_listener(self) -> Address:
        """On rank 0, before `run`: listen for the other ranks and the replica, and return where."""
        self._listener = RankListener(ray.util.get_node_ip_address())
        return self._listener.address

    def run(
        self, service: ServiceConfig, rank: int, address: Address, gpus: list[str], sharers: int
    ) -> None:
        """Load the model and run this rank's loop, until the group shuts down or fails.

        `address` is rank 0's. `gpus` are the ids of the group's GPUs on this node. `sharers` is the
        most ranks that may share this node's cores, which sets a CPU rank's thread count.
        """
        try:
            self._run(service, rank, address, gpus, sharers)
        except (ValueError, OSError):
            raise  # these are written for the user
        except Exception as error:
            raise summarize(error) from error

    def _run(
        self, service: ServiceConfig, rank: int, address: Address, gpus: list[str], sharers: int
    ) -> None:
        config, own_gpu = service.engine, self.place()[1]
        check_shared(open_storage(service.state_dir))
        # By default gloo binds to the host name's address, which is often a loopback one.
        if interface := interface_with(ray.util.get_node_ip_address()):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        # NCCL's watchdog would abort the process on a CUDA fault, before the rank could report it.
        os.environ.setdefault("TORCH_NCCL_RETHROW_CUDA_ERRORS", "0")
        # NCCL uses peer-to-peer transfers only between GPUs that are visible to the process.
        if own_gpu is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        if rank == 0:
            log_to_stderr()
            logger.info("Importing torch and transformers")
        # Imported late, because CUDA reads `CUDA_VISIBLE_DEVICES` only once, and because the
        # replica's process imports this module and must not load torch.
        from cluster.text.grammar import base_vocabulary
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
            # Build the vocabulary for structured output now, because that holds the GIL for long.
            # If it fails, each request that needs it gets the error.
            with suppress(ValueError):
                base_vocabulary(config.model)
            loops.run_leader(config, self._listener)
        else:
            loops.run_follower(config, rank, address)


def interface_with(address: str) -> str | None:
    """The name of the network interface that has this IP address, if one has."""
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if address in (a.address for a in own)), None)


def _node_cores() -> int:
    """The cores for this node's CPU ranks. On a shared cluster, no more than Ray was given."""
    if is_private():  # its count of CPUs is deliberately small
        return usable_cores()
    here = ray.get_runtime_context().get_node_id()
    given = next(int(node["Resources"]["CPU"]) for node in ray.nodes() if node["NodeID"] == here)
    return min(given, usable_cores())
