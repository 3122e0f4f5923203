"""What a service is asked to be."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from worker.config import EngineConfig


@dataclass(frozen=True)
class ServiceConfig:
    engine: EngineConfig
    model_name: str
    adapters: Mapping[str, str]  # to start with: paths or hub ids by name
    chat_template: str | None
    replicas: int
    step_timeout: float
    state_dir: Path | None
    working_dir: Path  # where adapters' relative paths start
    accepts_changes: bool  # whether adapters may be loaded and unloaded over HTTP
