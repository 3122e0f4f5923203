"""Filler files that reserve disk space, so that an unload can still be recorded on a full disk."""

from contextlib import suppress

from cluster.state.storage import FullError, Storage, is_remote

FOLDER = "reserve"
# The reserve is freed one piece at a time, because another program may take the freed space.
PIECES, PIECE_BYTES = 16, 16 << 10


def refill_reserve(storage: Storage) -> None:
    """Create the missing pieces, as far as there is space. A bucket needs none."""
    if is_remote(storage.location):
        return
    for name in {*map(str, range(PIECES))} - storage.children(FOLDER):
        with suppress(FileExistsError, FullError):
            storage.create(f"{FOLDER}/{name}", bytes(PIECE_BYTES))


def release_reserve(storage: Storage) -> bool:
    """Free one piece, and return whether there was one."""
    pieces = sorted(storage.children(FOLDER))[:1]
    storage.remove([f"{FOLDER}/{name}" for name in pieces])
    return bool(pieces)
