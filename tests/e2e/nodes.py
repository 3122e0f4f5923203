"""A real Ray cluster on loopback, started apart from Polyrank. As a script, it is that cluster."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from cluster.serve.runtime import private_environment


class Nodes(NamedTuple):
    environment: dict  # that reaches it
    raylets: dict  # processes by node id, the head first


def kill_tree(pid):
    """As a power cut would: nothing gets to clean up."""
    root = psutil.Process(pid)
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def ray_nodes(cwd, *cpus, gpus=0):
    """A node for each count of `cpus`. Each claims to have `gpus`, which are never used."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        environment = private_environment(Path(folder))
        with subprocess.Popen(
            [sys.executable, __file__, *map(str, (gpus, *cpus))],
            env=os.environ | environment | {"RAY_AUTH_MODE": "token"},
            cwd=cwd, stdin=subprocess.PIPE, stdout=subprocess.PIPE,
        ) as keeper:  # fmt: skip
            try:
                address, pids = json.loads(keeper.stdout.readline())
                raylets = {node: psutil.Process(pid) for node, pid in pids.items()}
                yield Nodes(environment | {"RAY_ADDRESS": address}, raylets)
            finally:
                kill_tree(keeper.pid)


if __name__ == "__main__":
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    options = {"include_dashboard": False, "object_store_memory": 10**8}
    gpus, *counts = map(int, sys.argv[1:])
    nodes = [cluster.add_node(num_cpus=cpus, num_gpus=gpus, **options) for cpus in counts]
    pids = {node.node_id: node.all_processes["raylet"][0].process.pid for node in nodes}
    print(json.dumps([cluster.address, pids]), flush=True)
    sys.stdin.read()
