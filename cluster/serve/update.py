"""What a deployment replica asks Serve, to learn how far a rolling update has come.

Serve updates the three deployments independently. These answers let an ingress and a replica wait
for each other, so that requests always have a path from an ingress to a replica of its signature.
"""

import asyncio
from collections.abc import Collection
from typing import Any

from ray import serve

from cluster.config import ServiceConfig
from cluster.serve.http_address import user_config

# Serve's states of a replica that has started and is not stopping.
RUNNING = "RUNNING", "UPDATING", "PENDING_MIGRATION"


def count_running(application: str, deployment: str, wanted: Collection[str] = RUNNING) -> int:
    """How many replicas of any signature a Serve deployment has in these states. This blocks."""
    found = serve.status().applications.get(application)
    status = found and found.deployments.get(deployment)
    states = status.replica_states.items() if status else ()
    return sum(count for state, count in states if state in wanted)


# The functions below take handles, because Serve renames a deployment if the user's application
# has another of its name.


async def running_replicas(replicas: Any, wanted: Collection[str] = RUNNING) -> int:
    return await asyncio.to_thread(
        count_running, replicas.app_name, replicas.deployment_name, wanted
    )


async def is_superseded(config: ServiceConfig, controller: Any) -> bool:
    """Whether Serve is updating the caller's application to another signature than `config`'s."""
    target = await asyncio.to_thread(user_config, controller.app_name, controller.deployment_name)
    return bool(target.get("signature", config.signature) != config.signature)
