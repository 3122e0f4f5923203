"""Keeping a default state dir to one live server, so that no other shows or deletes its adapters.

Each process of that server holds a shared lock on a file that names its Ray cluster. The system
drops a lock when its process ends, so a crash leaves nothing to clean up.
"""

import fcntl
from pathlib import Path
from typing import IO

from cluster.state.storage import StateError

HOLDERS, TURN = "server.lock", "server.turn"


def lock_state_dir(folder: str, cluster: str) -> IO[str]:
    """Lock it until the returned file is closed. Raises `StateError` if another cluster has it."""
    holders = Path(folder, HOLDERS).open("a+")  # noqa: SIM115
    with Path(folder, TURN).open("a") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)  # so that nobody reads the name before it is written
        try:
            fcntl.flock(holders, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holders.seek(0)
            if holders.read() != cluster:
                holders.close()
                raise StateError(
                    f"another server of this model uses the default state dir, {folder}; give "
                    "this one a --state-dir of its own, or name that one to share its adapters"
                ) from None
        else:
            holders.truncate(0)
            print(cluster, end="", file=holders, flush=True)
        fcntl.flock(holders, fcntl.LOCK_SH)
    return holders
