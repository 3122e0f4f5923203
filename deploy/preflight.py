"""From settings to a service that can start, or to the reason why not. No base weight is read."""

import logging
from dataclasses import fields
from pathlib import Path

from cluster.api.adapters import is_loopback
from cluster.config import ServiceConfig
from cluster.inspection import Inspector, check_name
from cluster.sources import locate_adapter
from cluster.tokenizer import Tokenizer
from deploy.settings import Settings
from lora.files import CONFIG
from lora.refusal import RefusedError
from worker.blueprint import Blueprint
from worker.config import Device, EngineConfig

logger = logging.getLogger("polyrank")


def service_config(settings: Settings, device: Device) -> ServiceConfig:
    model = Path(settings.model).expanduser()
    shared = settings.model_dump(include={field.name for field in fields(EngineConfig)})
    shared |= {
        "model": str(model.absolute()) if model.exists() else settings.model,
        "device": device,
    }
    template = settings.chat_template
    return ServiceConfig(
        engine=EngineConfig(**shared),
        model_name=settings.served_model_name or settings.model,
        adapters=_named_adapters(settings),
        chat_template=template.expanduser().read_text("utf-8-sig") if template else None,
        replicas=settings.replicas,
        step_timeout=settings.step_timeout,
        state_dir=settings.state_dir and settings.state_dir.expanduser().absolute(),
        working_dir=Path.cwd(),
        accepts_changes=is_loopback(settings.host),
    )


def check(config: ServiceConfig) -> None:
    """Raise `ValueError` or `OSError` with the cause, if the service could not start."""
    blueprint = Blueprint(config.engine)
    capacity = blueprint.capacity(blueprint.arena_bytes) if blueprint.arena_bytes else None
    inspect = Inspector(blueprint, Tokenizer(config.engine.model), reads_base=False)
    problems = []
    for name, source in config.adapters.items():
        try:
            check_name(name, config.model_name)
            if inert := inspect(locate_adapter(source, config.working_dir), capacity).plan.inert:
                logger.info(
                    "%s: %d tensors, such as %s, have no effect on text", name, len(inert), inert[0]
                )
        except (RefusedError, OSError) as error:
            problems.append(f"the adapter {name!r} is refused: {error}")
    if problems:
        raise ValueError("\n".join(problems))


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
