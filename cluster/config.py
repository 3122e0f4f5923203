"""What a service is asked to be."""

import hashlib
from contextlib import nullcontext
from dataclasses import dataclass, replace
from ipaddress import ip_address
from pathlib import Path
from typing import Literal, NamedTuple

from worker.config import EngineConfig

# Child processes start in this folder, so that a user's `worker.py` cannot shadow our package.
INSTALL_ROOT = Path(__file__).parents[1]

Routing = Literal["placement", "least-loaded"]

ToolCallParser = Literal["auto", "hermes", "llama3_json", "mistral", "qwen3_xml"]
ReasoningParser = Literal["auto", "think", "none"]


class Parsers(NamedTuple):
    tool_calls: ToolCallParser
    reasoning: ReasoningParser


class ReplicaRange(NamedTuple):
    least: int
    most: int

    def __str__(self) -> str:
        return str(self.least) if self.least == self.most else f"{self.least}:{self.most}"


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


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
    max_response_bytes: int
    allowed_hosts: frozenset[str]  # that count as this machine in a `Host` header
    keyless_changes: bool  # whether a local caller may change adapters with no key
    allow_priority: bool  # whether any caller may go ahead of others


@dataclass(frozen=True)
class ServiceConfig:
    engine: EngineConfig
    weights_digest: str  # `sampled_digest` of the model's files, when the service was deployed
    model_name: str
    model_source: str  # as it was given
    generation_defaults: bool  # whether `generation_config.json` gives more than stop tokens
    chat_template: str | None
    parsers: Parsers
    replicas: ReplicaRange
    ingresses: int
    routing: Routing
    step_timeout: float
    failover_timeout: float
    scale_down_delay: float
    state_dir: str  # an absolute path or a URI
    state_grace: float
    locks_state_dir: bool  # it is the default one, and this is a server
    startup_key: str  # the key of its start-up adapters in the catalogue
    working_dir: Path  # where adapters' relative paths start
    home: Path  # the user's, since a private Ray has another
    access: Access
    log_requests: bool

    @property
    def model_names(self) -> tuple[str, str]:
        return self.model_source, self.model_name

    @property
    def signature(self) -> str:
        """Equal for two deployments only if either one's replicas may answer for the other."""
        engine = replace(self.engine, fetch=nullcontext)  # a function's text holds its address
        return hashlib.sha256(f"{self.weights_digest} {engine}".encode()).hexdigest()
