"""Keeps DoRA's weight norms by digest, since computing them reads most of the base checkpoint."""

import os
import pickle
import tempfile
import threading
import weakref
from contextlib import suppress
from typing import IO

from lora.checkpoint.update_values import Norms

MAX_BYTES = 4 << 30  # an adapter on all of an 8B model takes 6 MB; a full store begins anew


class NormStore:
    """Thread-safe. Its one file has no name, so that even a killed rank leaves nothing behind."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._places: dict[str, tuple[int, int]] = {}  # each digest's length and offset
        self._end, self._lock = 0, threading.Lock()

    def get(self, digest: str) -> Norms:
        with self._lock:
            if self._file is None or digest not in self._places:
                return {}
            return dict(pickle.loads(os.pread(self._file.fileno(), *self._places[digest])))

    def put(self, digest: str, norms: Norms) -> None:
        if not norms or digest in self._places:
            return
        data = pickle.dumps(norms)
        with self._lock, suppress(OSError):  # on a full disk, the norms are computed each time
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            if self._end + len(data) > MAX_BYTES:
                self._places, self._end = {}, 0
            if os.pwrite(self._file.fileno(), data, self._end) == len(data):
                self._places[digest], self._end = (len(data), self._end), self._end + len(data)
