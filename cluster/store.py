"""Private copies of adapters, by digest, so that their sources may change or vanish."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from lora.files import adapter_files
from worker.messages import Adapter


class Store:
    """An adapter's files stay for as long as a name or a request holds it.

    Only `staged` may be called from other threads. Nothing here outlives the service.
    """

    def __init__(self, parent: Path | None) -> None:
        if parent:
            parent.mkdir(parents=True, exist_ok=True)
        self._root = tempfile.TemporaryDirectory(prefix="polyrank-adapters-", dir=parent)
        self._holds: Counter[str] = Counter()

    @contextmanager
    def staged(self, source: Path) -> Iterator[Path]:
        """A copy to judge, which no trainer can rewrite meanwhile. A refusal removes it."""
        files = adapter_files(source)
        folder = Path(tempfile.mkdtemp(dir=self._root.name))
        try:
            for file in files:
                shutil.copyfile(file, folder / file.name)
            yield folder
        except BaseException:
            shutil.rmtree(folder)
            raise

    def commit(self, staged: Adapter) -> Adapter:
        """File a staged copy under its digest, and hold it once."""
        adapter = replace(staged, folder=str(Path(self._root.name, staged.digest)))
        if self._holds[adapter.digest]:
            shutil.rmtree(staged.folder)
        else:
            Path(staged.folder).rename(adapter.folder)
        self.hold(adapter)
        return adapter

    def hold(self, adapter: Adapter) -> None:
        self._holds[adapter.digest] += 1

    def release(self, adapter: Adapter) -> None:
        self._holds[adapter.digest] -= 1
        if not self._holds[adapter.digest]:
            del self._holds[adapter.digest]
            shutil.rmtree(adapter.folder, ignore_errors=True)

    def close(self) -> None:
        self._root.cleanup()
