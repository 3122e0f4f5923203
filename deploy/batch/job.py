"""The command: it starts replicas and a controller of its own, and is their only ingress."""

import asyncio
import hashlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from cluster.api.responder import Responder
from cluster.catalogue import Catalogue
from cluster.config import ServiceConfig
from cluster.fleet import Fleet
from deploy.batch.files import Line, read_lines, resumed
from deploy.batch.rows import Rows
from deploy.session import prepared
from deploy.settings import Settings

logger = logging.getLogger("polyrank")

REPORT_S = 5
SURPLUS = 1.25  # rows for each seat, so that a freed seat is taken in the next step


def batch(settings: Settings, source: Path, target: Path) -> None:
    settings.max_queued_requests = sys.maxsize  # no row may be turned away
    source, target = (path.expanduser().absolute() for path in (source, target))
    if not source.is_file():
        raise FileNotFoundError(f"there is no file at {source}")
    total = sum(1 for _ in read_lines(source, settings.max_body_size))
    lines = read_lines(source, settings.max_body_size)
    with resumed(target, lines) as (output, done):
        logger.info("%d of %d rows are already in %s", done, total, target)
        if done == total:
            return
        with prepared(settings, listens=False) as config:
            from cluster.serve import application  # it imports Ray, whose environment is now set

            # A run that was killed leaves its replicas on a cluster. The next one replaces them.
            name = f"polyrank-batch-{hashlib.sha256(bytes(target)).hexdigest()[:8]}"
            http = (settings.host, settings.port) if settings.cluster else None
            with application.without_ingress(config, name, http) as controller:
                asyncio.run(_run(config, controller, lines, output, done, total))


async def _run(
    config: ServiceConfig,
    controller: Any,
    lines: Iterator[Line],
    output: IO[bytes],
    done: int,
    total: int,
) -> None:
    from cluster.serve.ingress import follow

    fleet, catalogue = Fleet(config), Catalogue(config)
    seats = config.engine.max_num_seqs * config.replicas.most
    rows = Rows(Responder(config, fleet, catalogue), int(SURPLUS * seats))
    following = asyncio.create_task(follow(controller, fleet, catalogue))
    writing = asyncio.create_task(rows.write(lines, output))
    while not writing.done():
        await asyncio.wait([writing], timeout=REPORT_S)
        logger.info("%d of %d rows, %d errors", done + rows.answered, total, rows.failed)
    following.cancel()
    writing.result()
