"""A script that holds two GPUs as a replica would, and prints the room of two services."""

import json
import time

import ray
from ray import serve

from cluster.serve.gpu_room import GpuRoom
from cluster.serve.group import GPU_RANK, NOMINAL_CPU


@serve.deployment(
    ray_actor_options={"num_cpus": NOMINAL_CPU},
    placement_group_bundles=[{"CPU": NOMINAL_CPU}, GPU_RANK, GPU_RANK],
    placement_group_strategy="STRICT_PACK",
)
class Replica: ...


if __name__ == "__main__":
    ray.init()
    serve.start(proxy_location="Disabled")
    serve.run(Replica.bind(), name="ours", route_prefix=None)
    while ray.available_resources()["GPU"] != 1:  # Ray's count lags
        time.sleep(0.05)
    print(json.dumps({name: GpuRoom.of(name) for name in ("ours", "other")}))
