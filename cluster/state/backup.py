"""Copying a state dir as it was at one moment, while servers use and change it."""

import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cluster.state import header, usage
from cluster.state.journal import Journal
from cluster.state.snapshot import RegistrySnapshot
from cluster.state.storage import StateError, Storage, local_copy
from cluster.state.store import FILES, Store, digest_in
from lora.checkpoint.digest import is_intact


def back_up(source: Storage, target: Storage) -> tuple[RegistrySnapshot, set[str]]:
    """Make the empty `target` a state dir like `source`. Raises `StateError`.

    Returns the registry that was copied, and its folders that are damaged in `source` and so were
    left out. The header is written last, so a copy that has one is whole.
    """
    head = header.read_header(source)
    if target.children(""):
        raise StateError(f"{target.location} is not empty; name a new folder for each backup")
    journal, copied, failed = Journal(source), set[str](), set[str]()
    snapshot = journal.read()
    while wanted := _folders(snapshot) - copied - failed:
        for folder in sorted(wanted):
            (copied if _copy_folder(source, target, folder) else failed).add(folder)
        # A folder may be gone because its name was removed meanwhile, which a later registry shows.
        if failed & wanted:
            snapshot = journal.read(snapshot)
    Store(target).remove(copied - _folders(snapshot))
    _copy_usage(source, target)
    Journal(target).begin_with(replace(snapshot, unnamed={}))
    for name in header.SPARE, header.FILE:
        target.create(name, head.model_dump_json(indent=2).encode())
    return snapshot, failed & _folders(snapshot)


def _folders(snapshot: RegistrySnapshot) -> set[str]:
    return {record.folder for record in snapshot.records()}


def _copy_folder(source: Storage, target: Storage, folder: str) -> bool:
    """Copy one adapter, unless its files are missing or do not match its digest."""
    with target.staging(FILES) as staged:
        try:
            Store(source).describe(folder)
            with local_copy(Store(source).location(folder)) as files:
                shutil.copytree(files, staged, dirs_exist_ok=True)
        except OSError:
            if Store(source).is_whole(folder):  # so the fault is the target's, or will pass
                raise
            return False
        if is_whole := is_intact(Path(staged), digest_in(folder)):
            target.publish(Path(staged), f"{FILES}/{folder}")
        return is_whole


def _copy_usage(source: Storage, target: Storage) -> None:
    """A writer replaces its file with a newer one, so a missing file calls for another listing."""
    copied, is_done = set[str](), False
    while not is_done:
        with suppress(FileNotFoundError):
            for name in filter(usage.FILE.fullmatch, source.children(usage.FOLDER) - copied):
                target.create(path := f"{usage.FOLDER}/{name}", source.read(path))
                copied.add(name)
            is_done = True
