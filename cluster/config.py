"""What a service is asked to be, with every path made absolute."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from worker.config import EngineConfig


@dataclass(frozen=True)
class ServiceConfig:
    engine: EngineConfig
    model_name: str
    adapters: Mapping[str, Path]  # to start with
    chat_template: str | None
    replicas: int
    step_timeout: float
    state_dir: Path | None
    working_dir: Path  # where relative paths in requests start
    accepts_changes: bool  # whether adapters may be loaded and unloaded over HTTP
