"""The one logger of all Polyrank's processes."""

import json
import logging
from datetime import UTC, datetime

logger = logging.getLogger("polyrank")


def log_to_stderr() -> None:
    """Call this once in each process. Ray forwards a worker's stderr to the driver."""
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)


def log_event(**fields: object) -> None:
    """Log one line of JSON, which begins with the time. Users' text cannot break out of it."""
    time = datetime.now(UTC).isoformat(timespec="milliseconds")
    logger.info("%s", json.dumps({"time": time, **fields}))
