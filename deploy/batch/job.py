"""`polyrank batch` starts its own replicas and controller, and sends to them with no HTTP."""

import asyncio
import hashlib
import sys
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

from cluster.adapters.registry import AdapterRegistry
from cluster.config import ServiceConfig
from cluster.generation.service import GenerationService
from cluster.logs import logger
from cluster.transport.cluster_client import ClusterClient
from deploy.batch.files import Kept, Line, locked_output, read_lines, resume
from deploy.batch.rows import BatchRunner, RowIds
from deploy.config.settings import Settings
from deploy.preflight import check_outside_job_dir
from deploy.session import service_session

REPORT_S = 5
# Rows in flight for each sequence that the replicas can run, so that a waiting row is at hand in
# the step after one ends.
SURPLUS = 1.25


def batch(settings: Settings, source: Path, target: Path) -> int:
    """Answer each line of `source` in `target`. Returns the exit status: 1 if every row failed."""
    settings.max_queued_requests = sys.maxsize  # a row waits, and never gets a 429
    source, target = (path.expanduser().absolute() for path in (source, target))
    if not source.is_file():
        raise FileNotFoundError(f"there is no file at {source}")
    check_outside_job_dir(target, "the output")
    read = partial(read_lines, source, settings.max_body_size)
    total = sum(1 for _ in read())
    with (
        locked_output(target) as output,
        service_session(settings, is_server=False) as config,
        asyncio.Runner() as loop,
    ):
        # Ray reads its environment on import, and `service_session` has only now set it.
        from cluster.serve.application import without_ingress
        from cluster.serve.http_address import HttpAddress

        ids = RowIds(config, registry := AdapterRegistry(config))
        kept = loop.run(resume(output, read(), ids.of_line))
        logger.info("%d of %d rows are already in %s", kept.rows, total, target)
        if kept.rows == total:
            return 0
        # A run that was killed leaves its replicas on a cluster. The next one replaces them.
        name = f"polyrank-batch-{hashlib.sha256(bytes(target)).hexdigest()[:8]}"
        http = HttpAddress(settings.host, settings.port) if settings.cluster else None
        with without_ingress(config, name, http) as controller:
            lines = islice(read(), kept.rows, None)
            errors = loop.run(_run(config, controller, registry, ids, lines, output, kept, total))
    if errors == total:
        logger.error("error: every row failed; %s has the causes", target)
    return int(errors == total)


async def _run(
    config: ServiceConfig,
    controller: Any,
    registry: AdapterRegistry,
    ids: RowIds,
    lines: Iterator[Line],
    output: IO[bytes],
    kept: Kept,
    total: int,
) -> int:
    """Write the remaining rows and log progress. Returns the errors, those kept included."""
    from cluster.serve.ingress import poll_controller

    cluster_client = ClusterClient.for_service(config)
    at_once = int(SURPLUS * config.engine.max_num_seqs * config.replicas.most)
    rows = BatchRunner(GenerationService(config, cluster_client, registry), ids, at_once)
    following = asyncio.create_task(poll_controller(config, controller, cluster_client, registry))
    writing = asyncio.create_task(rows.write(lines, output))
    while not writing.done():
        await asyncio.wait([writing], timeout=REPORT_S)
        errors = kept.errors + rows.failed
        logger.info("%d of %d rows, %d errors", kept.rows + rows.answered, total, errors)
    following.cancel()
    writing.result()
    return errors
