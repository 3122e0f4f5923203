"""What a deployment replica asks Serve, to learn how far a rolling update has come.

Serve updates the three deployments independently. These answers let an ingress and a replica wait
for each other, so that requests always have a path from an ingress to a replica of its signature.
"""

import asyncio
from collections.abc import Collection

from ray import serve

from cluster.config import ServiceConfig
from cluster.serve.http_address import user_config

# Serve's states of a replica that has started and is not stopping.
RUNNING = "RUNNING", "UPDATING", "PENDING_MIGRATION"


def count_running(application: str, wanted: Collection[str] = RUNNING) -> int:
    """How many replicas of any signature a Serve application has in these states. This blocks."""
    found = serve.status().applications.get(application)
    deployment = found and found.deployments.get("Replica")
    states = deployment.replica_states.items() if deployment else ()
    return sum(count for state, count in states if state in wanted)


async def running_replicas(wanted: Collection[str] = RUNNING) -> int:
    """`count_running` for the caller's own application."""
    return await asyncio.to_thread(count_running, serve.get_replica_context().app_name, wanted)


async def is_superseded(config: ServiceConfig) -> bool:
    """Whether Serve is updating the caller's application to another signature than `config`'s."""
    application = serve.get_replica_context().app_name
    target = await asyncio.to_thread(user_config, application, "Controller")
    return bool(target.get("signature", config.signature) != config.signature)
