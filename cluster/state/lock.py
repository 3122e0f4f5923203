"""A lock that limits a default state dir to one running server.

Without it, two servers of one model would share the default dir by accident, and each could list or
delete the other's adapters.

Each process of the server holds a shared `flock` on a file that names it and its Ray cluster.
The OS releases a lock when its process ends, so a crash leaves nothing to clean up.
"""

import fcntl
from pathlib import Path
from typing import IO

from cluster.state.storage import StateError

# The file that the server's processes keep locked, and a file that is locked only while a process
# acquires the first.
HOLDERS, TURN = "server.lock", "server.turn"


def lock_state_dir(folder: str, service: str) -> IO[str]:
    """Lock `folder` for the processes of `service`, until the returned file is closed.

    Raises `StateError` if another service has the lock.
    """
    holders = Path(folder, HOLDERS).open("a+")  # noqa: SIM115
    with Path(folder, TURN).open("a") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)  # so that no process reads the name before it is written
        try:
            fcntl.flock(holders, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holders.seek(0)
            if holders.read() != service:
                holders.close()
                raise StateError(
                    f"another server of this model uses the default state dir, {folder}; give "
                    "this one a --name or a --state-dir of its own, or name that dir to share its "
                    "adapters"
                ) from None
        else:
            holders.truncate(0)
            print(service, end="", file=holders, flush=True)
        fcntl.flock(holders, fcntl.LOCK_SH)
    return holders
