"""A little room that a state dir sets aside, so that a full disk can still record a removal."""

from contextlib import suppress

from cluster.state.storage import FullError, Storage, is_remote

FOLDER = "reserve"
PIECES, PIECE_BYTES = 16, 16 << 10  # several, since another program may take what one has freed


def refill_reserve(storage: Storage) -> None:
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
