"""The state dir's header file, which records the format version and the base model."""

import socket
from contextlib import suppress

from pydantic import BaseModel, ValidationError

from cluster.logs import logger
from cluster.state.reserve import refill_reserve
from cluster.state.storage import FullError, StateError, Storage

FILE, SPARE = "polyrank.json", "polyrank.spare.json"  # the header, and a backup copy of it
VERSION = 1  # the format version that this release reads and writes


class Header(BaseModel):
    """The content of the header file. The field names are a stored format, and must not change."""

    version: int  # the format version of the whole state dir
    model: str = ""  # the base model's name when the state dir was created; only for messages
    fingerprint: str = ""  # a hash of a sample of the base model's weights, which identifies it


def init_state_dir(storage: Storage, model: str, fingerprint: str) -> None:
    """Initialize a state dir for this base model, or check that an existing one belongs to it.

    Raises `StateError` for another model or format version, and then writes nothing.
    """
    try:
        data = storage.read(FILE)
    except FileNotFoundError:
        data = _create(storage, Header(version=VERSION, model=model, fingerprint=fingerprint))
    header = _of_known_version(storage, data)
    if header.fingerprint != fingerprint:
        raise StateError(
            f"the state dir {storage.location} was made for another base model, {header.model}, "
            "whose weights differ; name another --state-dir"
        )
    with suppress(FileExistsError, FullError):
        if SPARE not in storage.children(""):
            storage.create(SPARE, data)
    refill_reserve(storage)


def read_header(storage: Storage) -> Header:
    """Raises `StateError` unless `storage` is a state dir of this release's format."""
    try:
        return _of_known_version(storage, storage.read(FILE))
    except FileNotFoundError as error:
        raise StateError(f"{storage.location} is not a state dir: it has no {FILE}") from error


def _of_known_version(storage: Storage, data: bytes) -> Header:
    if (header := _parse(storage, data)).version != VERSION:
        raise StateError(
            f"the state dir {storage.location} has format version {header.version}, and this "
            f"release reads version {VERSION}; upgrade Polyrank"
        )
    return header


def _parse(storage: Storage, data: bytes) -> Header:
    """Parse the header, falling back to the spare copy if it is damaged."""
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
    """Raise `StateError` unless this node can see the state dir that `init_state_dir` made."""
    try:
        storage.read(FILE)
    except FileNotFoundError as error:
        raise StateError(
            f"the node {socket.gethostname()} cannot see the state dir {storage.location}; "
            "give --state-dir a folder that all nodes share, or a bucket"
        ) from error


def _create(storage: Storage, header: Header) -> bytes:
    """Write the header, and test that the storage has exclusive creates. Returns the stored header.

    That is another process's header, if the other created it first.
    """
    data = header.model_dump_json(indent=2).encode()
    with suppress(FileExistsError):
        storage.create(FILE, data)
        storage.create(FILE, data)  # must raise `FileExistsError`; the journal relies on that
        storage.remove([FILE])
        raise StateError(f"{storage.location} cannot be a state dir: it has no exclusive writes")
    return storage.read(FILE)
