"""The one logger of all Polyrank's processes."""

import logging

logger = logging.getLogger("polyrank")


def log_to_stderr() -> None:
    """Call this once in each process. Ray forwards a worker's stderr to the driver."""
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
