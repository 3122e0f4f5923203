"""Which format a state dir has, and which base model it is for."""

import logging
import socket
from contextlib import suppress

from pydantic import BaseModel, ValidationError

from cluster.state.reserve import refill_reserve
from cluster.state.storage import FullError, StateError, Storage

logger = logging.getLogger("polyrank")

FILE, SPARE = "polyrank.json", "polyrank.spare.json"
VERSION = 1


class Header(BaseModel):
    version: int
    model: str = ""  # as it was first named, for people to read
    fingerprint: str = ""


def claim(storage: Storage, model: str, fingerprint: str) -> None:
    """Make a state dir for this model, or check that it is one. A refusal writes nothing."""
    try:
        data = storage.read(FILE)
    except FileNotFoundError:
        data = _create(storage, Header(version=VERSION, model=model, fingerprint=fingerprint))
    header = _parse(storage, data)
    if header.version != VERSION:
        raise StateError(
            f"the state dir {storage.location} has format version {header.version}, and this "
            f"release reads version {VERSION}; upgrade Polyrank"
        )
    if header.fingerprint != fingerprint:
        raise StateError(
            f"the state dir {storage.location} was made for another base model, {header.model}, "
            "whose weights differ; name another --state-dir"
        )
    with suppress(FileExistsError, FullError):
        if SPARE not in storage.children(""):
            storage.create(SPARE, data)
    refill_reserve(storage)


def _parse(storage: Storage, data: bytes) -> Header:
    with suppress(ValidationError):
        return Header.model_validate_json(data)
    damaged = f"{storage.location}/{FILE} is damaged"
    try:
        header = Header.model_validate_json(storage.read(SPARE))
    except (FileNotFoundError, ValidationError) as error:
        remedy = "if this state dir was made for this model, remove that file"
        raise StateError(f"{damaged}, or is not Polyrank's; {remedy}") from error
    logger.warning("%s; its spare copy is used", damaged)
    return header


def check_shared(storage: Storage) -> None:
    """On each node, that it sees the state dir that was claimed."""
    try:
        storage.read(FILE)
    except FileNotFoundError as error:
        raise StateError(
            f"the node {socket.gethostname()} cannot see the state dir {storage.location}; "
            "give --state-dir a folder that all nodes share, or a bucket"
        ) from error


def _create(storage: Storage, header: Header) -> bytes:
    data = header.model_dump_json(indent=2).encode()
    with suppress(FileExistsError):
        storage.create(FILE, data)
        storage.create(FILE, data)  # the journal relies on this failing
        storage.remove([FILE])
        raise StateError(f"{storage.location} cannot be a state dir: it has no exclusive writes")
    return storage.read(FILE)
