"""From settings to a service that can start, or to the reason why not."""

import logging
import os
from dataclasses import fields
from pathlib import Path

from jinja2 import TemplateSyntaxError

from cluster.api.access import is_loopback
from cluster.config import Access, Parsers, ServiceConfig, key_digest
from cluster.inspection import Inspector, check_name
from cluster.launch import Source, record_launch, refusal
from cluster.sources import locate_adapter
from cluster.state.header import claim
from cluster.state.storage import is_remote, local_copy, open_storage
from cluster.tokenizer import Tokenizer, check_template
from deploy.settings import Settings
from lora.folder import CONFIG
from lora.refusal import RefusedError
from worker.blueprint import Blueprint
from worker.checkpoint import fingerprint
from worker.config import Device, EngineConfig

logger = logging.getLogger("polyrank")


def engine_config(settings: Settings, device: Device) -> EngineConfig:
    model = Path(settings.model).expanduser()
    shared = settings.model_dump(include={field.name for field in fields(EngineConfig)})
    shared |= {
        "model": str(model.absolute()) if model.exists() else settings.model,
        "device": device,
    }
    return EngineConfig(**shared, fetch=local_copy)


class Preflight:
    """Making one checks all that needs no weights. Both steps raise `ValueError` or `OSError`."""

    def __init__(self, settings: Settings, device: Device) -> None:
        self._settings, self._working_dir = settings, Path.cwd()
        self.engine = engine_config(settings, device)
        self._model_name = settings.served_model_name or settings.model
        template = settings.chat_template
        self._template = template.expanduser().read_text("utf-8-sig") if template else None
        if self._template:
            try:
                check_template(self._template)
            except TemplateSyntaxError as error:
                raise ValueError(f"{template}, line {error.lineno}: {error}") from error
        self._access = _access(settings)
        named = _named_adapters(settings)
        logger.info("Checking %s and %d adapters", settings.model, len(named))
        self._blueprint = Blueprint(self.engine)
        self._capacity = self._blueprint.known_capacity()
        self._inspector = Inspector(self._blueprint, Tokenizer(self.engine.model))
        self._sources = self._checked(named)

    def store(self) -> ServiceConfig:
        """Claim the state dir, and put the start-up adapters in it."""
        settings = self._settings
        identity = fingerprint(self.engine.model, self._blueprint.spec.surface)
        storage = open_storage(_state_dir(settings.state_dir, identity))
        claim(storage, self._model_name, identity)
        logger.info("Adapters are kept in %s", storage.location)
        return ServiceConfig(
            engine=self.engine,
            model_name=self._model_name,
            chat_template=self._template,
            parsers=Parsers(settings.tool_call_parser, settings.reasoning_parser),
            replicas=settings.replicas,
            ingresses=settings.ingresses,
            routing=settings.routing,
            step_timeout=settings.step_timeout,
            failover_timeout=settings.failover_timeout,
            scale_down_delay=settings.scale_down_delay,
            state_dir=storage.location,
            state_grace=settings.state_grace,
            launch=record_launch(
                storage, self._sources, self._inspector, self._capacity, settings.state_grace
            ),
            working_dir=self._working_dir,
            home=Path.home(),
            access=self._access,
            log_requests=settings.log_requests,
        )

    def _checked(self, named: dict[str, str]) -> dict[str, Source]:
        sources, problems = {}, []
        for name, given in named.items():
            try:
                check_name(name, self._model_name)
                sources[name] = Source(given, locate_adapter(given, self._working_dir))
                inert = self._inspector.glance(sources[name].folder, self._capacity).plan.inert
            except (RefusedError, OSError) as error:
                problems.append(refusal(name, error))
                continue
            if inert:
                logger.info(
                    "%s: %d tensors, such as %s, have no effect on text", name, len(inert), inert[0]
                )
        if problems:
            raise ValueError("\n".join(problems))
        return sources


def _access(settings: Settings) -> Access:
    root = settings.adapter_root and settings.adapter_root.expanduser().absolute()
    api_key, admin_key = (
        key_digest(key.get_secret_value().encode()) if key else b""
        for key in (settings.api_key, settings.admin_key)
    )
    on_loopback = is_loopback(settings.host)
    if not (on_loopback or api_key):
        logger.warning("Without --api-key, anyone who reaches %s can ask", settings.host)
    return Access(
        on_loopback, api_key, admin_key, root, settings.max_body_size, settings.max_upload_size
    )


def _state_dir(given: str | None, identity: str) -> str:
    if given is None:
        home = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
        given = f"{home}/polyrank/{identity[:16]}"
    given = given.removeprefix("file://")
    return given.rstrip("/") if is_remote(given) else str(Path(given).expanduser().absolute())


def _named_adapters(settings: Settings) -> dict[str, str]:
    pairs = []
    if settings.lora_dir:
        folders = sorted(settings.lora_dir.expanduser().iterdir())
        pairs = [
            (folder.name, str(folder.absolute())) for folder in folders if _holds_adapter(folder)
        ]
        if not pairs:
            logger.warning("No folder in %s holds an %s", settings.lora_dir, CONFIG)
    for entry in settings.lora_modules:
        name, _, path = entry.partition("=")
        if not path:
            raise ValueError(f"--lora-modules takes NAME=PATH, not {entry!r}")
        pairs.append((name, path))
    adapters: dict[str, str] = {}
    for name, source in pairs:
        if name in adapters:
            raise ValueError(f"two adapters are named {name!r}")
        adapters[name] = source
    return adapters


def _holds_adapter(folder: Path) -> bool:
    """Half an adapter counts, so that it is refused and not passed over."""
    return folder.is_dir() and any(folder.glob("adapter_*"))
