"""What a service is asked to be."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from worker.config import EngineConfig

Routing = Literal["placement", "least-loaded"]

ToolCallParser = Literal["auto", "hermes", "llama3_json", "mistral", "qwen3_xml"]
ReasoningParser = Literal["auto", "think", "none"]


class Parsers(NamedTuple):
    tool_calls: ToolCallParser
    reasoning: ReasoningParser


class Span(NamedTuple):
    least: int
    most: int

    def __str__(self) -> str:
        return str(self.least) if self.least == self.most else f"{self.least}:{self.most}"


def key_digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


@dataclass(frozen=True)
class Access:
    """Keys are held as digests, or empty if unset, since Ray stores and shows what it is given."""

    on_loopback: bool
    api_key: bytes
    admin_key: bytes
    adapter_root: Path | None
    max_body_bytes: int
    max_upload_bytes: int


@dataclass(frozen=True)
class ServiceConfig:
    engine: EngineConfig
    model_name: str
    chat_template: str | None
    parsers: Parsers
    replicas: Span
    ingresses: int
    routing: Routing
    step_timeout: float
    failover_timeout: float
    scale_down_delay: float
    state_dir: str  # an absolute path or a URI
    state_grace: float
    launch: str  # the key of its start-up adapters in the catalogue
    working_dir: Path  # where adapters' relative paths start
    home: Path  # the user's, since a private Ray has another
    access: Access
    log_requests: bool
