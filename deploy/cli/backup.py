"""`polyrank backup`, which also restores one."""

from pathlib import Path

from cluster.logs import logger
from cluster.state.backup import back_up
from cluster.state.header import read_header
from cluster.state.storage import absolute_location, is_remote, open_storage


def backup(source: str, target: str) -> int:
    """Returns the exit status, which is 1 if a damaged adapter was left out."""
    origin, copy = (open_storage(absolute_location(given)) for given in (source, target))
    read_header(origin)  # so that a wrong source leaves no empty target behind
    if not is_remote(copy.location):  # the adapters may be private
        Path(copy.location).mkdir(0o700, parents=True, exist_ok=True)
    snapshot, damaged = back_up(origin, copy)
    for folder in sorted(damaged):
        logger.error("error: %s is damaged in %s, and was left out", folder, origin.location)
    count = len({record.folder for record in snapshot.records()} - damaged)
    print(f"{copy.location} has {count} stored adapters; serve it with --state-dir")
    return int(bool(damaged))
