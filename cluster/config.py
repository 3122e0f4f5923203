"""`ServiceConfig`: the validated settings that every process of a service receives."""

import hashlib
import re
from contextlib import nullcontext
from dataclasses import dataclass, replace
from ipaddress import ip_address
from pathlib import Path
from typing import Literal, NamedTuple

from cluster.types import Json
from worker.config import EngineConfig

# The folder that contains Polyrank's packages. Child processes start in it, so that a user's
# `worker.py` cannot shadow the `worker` package.
INSTALL_ROOT = Path(__file__).parents[1]

# Where the keys of one kind come from: a key's `key_digest`, a file of keys, or nowhere.
KeySource = bytes | Path | None

DEFAULT_NAME = "polyrank"  # of a service
MAX_LOGPROBS = 10_000  # the highest `--max-logprobs`
LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]
Routing = Literal["placement", "least-loaded"]

ToolCallParser = Literal[
    "auto", "deepseek_v3", "deepseek_v31", "gemma4", "glm45", "granite", "hermes", "llama3_json",
    "mistral", "nemotron_json", "olmo3", "openai", "qwen3_xml",
]  # fmt: skip
ReasoningParser = Literal["auto", "gemma4", "granite", "mistral", "none", "openai_gptoss", "think"]


class Parsers(NamedTuple):
    """The values of `--tool-call-parser` and `--reasoning-parser`."""

    tool_calls: ToolCallParser
    reasoning: ReasoningParser


class ReplicaRange(NamedTuple):
    """The value of `--replicas`: the autoscaler's bounds, which are equal for a fixed count."""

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
    """The SHA-256 hash of an API key, which is the form that `Access` keeps."""
    return hashlib.sha256(key).digest()


def parse_key(text: str) -> str:
    """Check a key, and strip whitespace: one from a file often ends in a newline."""
    if not (key := text.strip()):
        raise ValueError("a key must be set to something, but it is empty; is its variable unset?")
    if not re.fullmatch(r"[!-~]+", key):
        raise ValueError("a key must be visible ASCII characters, with no spaces")
    return key


def read_keys(source: KeySource) -> frozenset[bytes]:
    """The digests of the keys that `source` gives now.

    Raises `OSError` or `ValueError` for a file that is unreadable, or has a bad key or none.
    """
    if not isinstance(source, Path):
        return frozenset([source] if source else [])
    lines = filter(str.strip, source.read_text("latin-1").splitlines())
    try:
        return frozenset(key_digest(parse_key(key).encode()) for key in list(lines) or [""])
    except ValueError:
        raise ValueError(
            f"{source} must hold keys of visible ASCII characters, one on each line"
        ) from None


@dataclass(frozen=True)
class Access:
    """Who may call the HTTP API, and how much they may send and receive.

    Keys are kept as hashes or in files, because Ray stores and displays a deployment's arguments.
    """

    on_loopback: bool  # whether `--host` is a loopback address
    api_key: KeySource  # `--api-key` or `--api-key-file`
    admin_key: KeySource  # `--admin-key` or `--admin-key-file`
    tenants: Path | None  # `--tenants`
    adapter_root: Path | None  # if set, an adapter path sent over HTTP must be inside this folder
    max_body_bytes: int
    max_upload_bytes: int
    max_response_bytes: int
    allowed_hosts: frozenset[str]  # names that count as this machine in `Host` and `Origin`
    allowed_origins: tuple[str, ...]  # for CORS
    keyless_changes: bool  # whether a local caller may change adapters with no key
    allow_priority: bool  # whether a priority below 0 is accepted without the admin key


@dataclass(frozen=True)
class MediaAccess:
    """Where a request's images may come from, besides `data:` URLs, and how many it may have."""

    local_path: Path | None  # `--allowed-local-media-path`
    domains: frozenset[str]  # `--allowed-media-domains`, in lower case
    max_images: int


@dataclass(frozen=True)
class RequestDefaults:
    """The flags that say what a request gets, where it does not say so itself."""

    # Whether `generation_config.json` supplies sampling defaults. Its stop tokens always apply.
    from_generation_config: bool
    generation_overrides: Json  # `--override-generation-config`
    chat_template_kwargs: Json
    logprobs_mode: LogprobsMode
    tokens_as_ids: bool  # `--return-tokens-as-token-ids`
    pooler_config: Json


@dataclass(frozen=True)
class ServiceConfig:
    """The settings of one service. `deploy/preflight.py` builds them from the user's flags."""

    name: str  # of the Serve application that `polyrank serve` deploys
    engine: EngineConfig
    weights_digest: str  # `sampled_digest` of the model's files at deployment; each rank checks it
    model_name: str  # the base model's name in the API
    model_source: str  # the model's path or hub id, as the user gave it
    model_aliases: tuple[str, ...]  # its further names in the API
    runner: Literal["auto", "generate", "pooling"]
    defaults: RequestDefaults
    max_logprobs: int
    chat_template: str | None  # the Jinja text that replaces the model's template
    parsers: Parsers
    replicas: ReplicaRange
    ingresses: int  # the number of `Ingress` replicas
    routing: Routing
    step_timeout: float  # seconds after which an engine step counts as hung
    failover_timeout: float  # seconds that a request waits when no replica can take it
    scale_down_delay: float  # seconds of low load before a replica is removed
    state_dir: str  # an absolute path or a URI
    state_grace: float  # seconds for which adapter files are kept after nothing refers to them
    keep_versions: int  # the most versions that a name keeps, with its current one
    locks_state_dir: bool  # true for a server that uses the default state dir; see `state/lock.py`
    startup_key: str  # the key of this service's `StartupSet` in the registry
    working_dir: Path  # the folder that relative adapter paths are resolved against
    home: Path  # the user's home folder; a private Ray runs with a different `HOME`
    lora_resolver_dir: str | None  # an absolute path or a URI
    load_replaces: bool
    access: Access
    media: MediaAccess
    log_requests: bool

    @property
    def model_names(self) -> tuple[str, str]:
        """The names by which an adapter's config may refer to this base model."""
        return self.model_source, self.model_name

    @property
    def served_names(self) -> tuple[str, ...]:
        return self.model_name, *self.model_aliases

    def without_base(self, model: str) -> str:
        """The `NAME` of a request's `BASE:NAME`. Any other text is unchanged."""
        prefixes = (f"{base}:" for base in self.served_names)
        return model.removeprefix(next(filter(model.startswith, prefixes), ""))

    @property
    def signature(self) -> str:
        """A hash of the weights and the engine settings.

        An ingress uses only replicas with its own signature, so that a rolling update never mixes
        the old deployment with the new one.
        """
        # `fetch` is a function, and its repr contains a memory address that differs by process.
        engine = replace(self.engine, fetch=nullcontext)
        return hashlib.sha256(f"{self.weights_digest} {engine}".encode()).hexdigest()
