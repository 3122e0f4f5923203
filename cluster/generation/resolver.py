"""`--lora-resolver-dir`: loading an adapter when a request first names it, as in vLLM."""

import asyncio
import os
from pathlib import Path

from cluster.adapters.registry import AdapterRegistry
from cluster.adapters.sources import OutOfBoundsError, locate_within
from cluster.adapters.validation import LONGEST_NAME
from cluster.config import ServiceConfig
from cluster.control.messages import UnavailableError
from cluster.state.storage import StateError, is_remote
from cluster.tenants import Tenant
from cluster.transport.client import EngineClient


class AdapterResolver:
    """Requests that name an adapter together share one load.

    A name that an earlier server stored is read once more, since its files may have changed.
    """

    def __init__(
        self, config: ServiceConfig, registry: AdapterRegistry, engine_client: EngineClient
    ) -> None:
        self._config, self._engine_client = config, engine_client
        self._registry = registry.by("--lora-resolver-dir")
        self._loading: dict[str, asyncio.Task[None]] = {}
        self._current: set[str] = set()  # the stored names that this process has looked up

    async def ensure(self, model: str, tenant: Tenant) -> None:
        """Load `model` if the folder has it, and no adapter from elsewhere has its name.

        It becomes a shared adapter. Raises `RefusedError` if the adapter there cannot be served.
        """
        root, name = self._config.lora_resolver_dir, self._config.without_base(model)
        if root is None or name in self._config.served_names or not _is_plain(name):
            return
        entry = (await self._registry.of(tenant).names()).get(name)
        if entry and (
            name in self._current or entry.tenant or entry.record.source != f"{root}/{name}"
        ):
            return
        if name not in self._loading:
            self._loading[name] = task = asyncio.create_task(self._load(root, name, bool(entry)))
            task.add_done_callback(lambda _: self._loading.pop(name))
        await asyncio.shield(self._loading[name])  # one caller's hang-up must not end the others'

    async def _load(self, root: str, name: str, is_stored: bool) -> None:
        def locate(scratch: Path) -> Path:
            if is_remote(root):
                return locate_within(source, None, scratch)
            if not os.path.isdir(folder := locate_within(source, Path(root), scratch)):
                raise FileNotFoundError(source)
            return folder

        source, capacity = f"{root}/{name}", await self._engine_client.capacity()
        try:
            await self._registry.load(name, source, locate, capacity, replace=True)
        except (FileNotFoundError, OutOfBoundsError):
            if not is_stored:
                return
        except StateError:
            raise
        except OSError as error:
            raise UnavailableError(f"--lora-resolver-dir cannot be read: {error}") from error
        self._current.add(name)


def _is_plain(name: str) -> bool:
    """Whether a name is a relative path that cannot lead out of a folder or a bucket's prefix."""
    is_name = name.isprintable() and len(name.encode()) < LONGEST_NAME
    return is_name and all(part.strip(". ") for part in name.split("/"))
