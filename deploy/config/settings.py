"""Every setting of `polyrank serve`, defined once as a field of `Settings`.

Command-line flags and `POLYRANK_*` environment variables are derived from the fields. A field's
docstring is shown to users as the flag's help text.
"""

import json
import os
import re
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

from pydantic import (
    ByteSize,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from cluster.config import (
    DEFAULT_NAME,
    MAX_LOGPROBS,
    LogprobsMode,
    ReasoningParser,
    ReplicaRange,
    Routing,
    ToolCallParser,
    parse_key,
)
from deploy.config import compat_flags
from deploy.config.config_file import read_config
from deploy.config.flag_rules import SWITCH, VALUE, VALUES
from deploy.config.honoured_flags import parse_bool
from worker.config import Device, Dtype, EngineConfig, KvCacheDtype, QuantizationFlag, Speculation

KEYS = "api_key", "admin_key", "api_key_file", "admin_key_file", "tenants"
# Overrides for commands that serve no HTTP, so that they ignore API keys in the environment.
NO_KEYS: dict[str, Any] = dict.fromkeys(KEYS)


class Settings(BaseSettings):
    """Validated settings. Arguments override environment variables, which override `--config`.

    The constructor also accepts names spelled as flags, and vLLM's and SGLang's names. It raises
    `ValueError`, of which pydantic's `ValidationError` is a subclass.
    """

    model_config = SettingsConfigDict(
        env_prefix="POLYRANK_",
        env_ignore_empty=True,
        extra="forbid",
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
    )

    model: Annotated[str, Field(min_length=1)]
    """The base model: a folder or a hub id."""
    revision: Annotated[str, Field(min_length=1)] | None = None
    """The branch, tag or commit of a hub model. MODEL@REVISION says the same."""
    download_dir: Path | None = None
    """Where the model and start-up adapters are downloaded. By default HF_HUB_CACHE."""
    config: Path | None = None
    """A YAML file of settings, named as the flags are. Flags and variables win over it."""
    lora_modules: Annotated[list[str], NoDecode] = []
    """Adapters to start with, each as NAME=PATH. PATH may be a hub id."""
    lora_dir: Path | None = None
    """Start with every adapter folder in this one, named after its folder."""
    pinned_adapters: Annotated[list[str], NoDecode] = []
    """The names of start-up adapters to pin, so that they stay resident."""
    lora_resolver_dir: Annotated[str, Field(min_length=1)] | None = None
    """A folder or a bucket's URI, from which an adapter is loaded when a request names it."""
    load_replaces: bool = False
    """Let vLLM's and SGLang's load routes replace a name that is taken, as trainers need."""
    served_model_name: Annotated[list[str], NoDecode] = []
    """The base model's names in the API. By default, MODEL as given."""
    host: str = "127.0.0.1"
    """Where to listen. Except on loopback, changing adapters over HTTP needs --admin-key."""
    port: Annotated[int, Field(ge=1, le=65535)] = 8000
    """The HTTP port."""
    api_key: SecretStr | None = None
    """The bearer key for asking, and for all that shows adapters' names."""
    admin_key: SecretStr | None = None
    """The bearer key for changing adapters. It also does all that --api-key does."""
    api_key_file: Path | None = None
    """In place of --api-key: a file with a key on each line. An edit of it needs no restart."""
    admin_key_file: Path | None = None
    """The same, in place of --admin-key."""
    tenants: Path | None = None
    """A YAML file of teams, each with its own keys, adapters and share. Edits need no restart."""
    allowed_hosts: Annotated[list[str], NoDecode] = []
    """Names of this machine, beside localhost, by which adapters may be changed with no key."""
    allowed_origins: Annotated[list[str], NoDecode] = []
    """The origins of web pages that may call the API (CORS), or * for any. By default none."""
    allow_priority: bool = False
    """Let any caller go ahead of others by a priority. Otherwise that needs --admin-key."""
    adapter_root: Path | None = None
    """The folder in which paths that are sent over HTTP must lie."""
    max_body_size: Annotated[ByteSize, Field(gt=0)] = cast(ByteSize, "64MiB")
    """The largest request body."""
    max_upload_size: Annotated[ByteSize, Field(gt=0)] = cast(ByteSize, "8GiB")
    """The largest upload of an adapter."""
    max_response_size: Annotated[ByteSize, Field(gt=0)] = cast(ByteSize, "64MiB")
    """The largest answer to one request, by an estimate of its JSON."""
    address: str | None = None
    """A Ray cluster to join. By default RAY_ADDRESS, or else a private Ray is started."""
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$")] = DEFAULT_NAME
    """The Serve application's name. Services with other names and prefixes share a cluster."""
    route_prefix: str = "/"
    """The path under which the service answers, such as /qwen."""
    detach: bool = False
    """On a cluster, exit once ready and leave it serving."""
    replace: bool = False
    """On a cluster, take the place of the running service of this --name."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto, cpu or cuda. auto takes GPUs if there are any."""
    dtype: Dtype = "auto"
    """auto, float32, float16 or bfloat16. auto is the fast choice; float32 is exact throughout."""
    quantization: QuantizationFlag | None = None
    """Quantize a 16-bit checkpoint as it loads: nf4, nf4-double or fp8. Others need no flag."""
    kv_cache_dtype: KvCacheDtype = "auto"
    """auto follows --dtype. fp8 takes half the memory of 16 bits, and changes the answers."""
    tensor_parallel_size: PositiveInt = 1
    """Ranks in each replica."""
    fully_sharded_loras: bool = False
    """Split both factors of each adapter among the ranks, for one more small collective."""
    replicas: Annotated[ReplicaRange, NoDecode] = ReplicaRange(1, 1)
    """Copies of the model: N, or MIN:MAX to scale with the queued work."""
    scale_down_delay: NonNegativeFloat = 300
    """Seconds for which fewer replicas must have been enough, before one is drained."""
    ingresses: PositiveInt = 1
    """Processes that answer HTTP."""
    routing: Routing = "placement"
    """placement, or least-loaded to ignore where adapters lie."""
    max_model_len: Annotated[int, Field(ge=2)] | None = None
    """The most tokens in a sequence. By default the model's limit, or what the arena holds."""
    max_num_seqs: Annotated[int, Field(ge=1, le=4096)] = EngineConfig.max_num_seqs
    """The most sequences that a replica runs at once."""
    max_queued_requests: NonNegativeInt = EngineConfig.max_queued_requests
    """The most sequences that wait in a replica. Past that the answer is a 429."""
    max_num_batched_tokens: PositiveInt | None = None
    """The most tokens in a step. By default 8192 on a GPU and 512 on a CPU."""
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] = (
        EngineConfig.gpu_memory_utilization
    )
    """The share of each GPU to fill, unless --cache-memory is given."""
    cache_memory: Annotated[ByteSize, Field(gt=0)] | None = None
    """Each rank's arena for KV and adapters, such as 512MiB. By default 2GiB on a CPU."""
    host_cache_memory: ByteSize | None = None
    """Each rank's host tier for adapters. By default 4GiB with a GPU and 512MiB without."""
    state_dir: Annotated[str, Field(min_length=1)] | None = None
    """Where adapters are kept: a folder that all nodes share, or a URI such as s3://bucket/path."""
    state_grace: Annotated[float, Field(ge=1)] = 3600
    """Seconds for which the state dir keeps files that nothing names any more."""
    keep_versions: Annotated[int, Field(ge=1, le=100)] = 3
    """How many versions each adapter's name keeps for a rollback, with its current one."""
    log_requests: bool = False
    """Log a line of JSON for each request, with its tokens and times. Never its text."""
    chat_template: Path | None = None
    """A Jinja file to use in place of the model's chat template."""
    generation_config: Literal["auto", "vllm"] = "auto"
    """auto obeys generation_config.json. vllm takes only its stop tokens."""
    override_generation_config: Annotated[dict[str, Any], NoDecode] = {}
    """Fields that replace those of generation_config.json, as JSON."""
    default_chat_template_kwargs: Annotated[dict[str, Any], NoDecode] = {}
    """Variables for the chat template, as JSON. A request's own win."""
    hf_overrides: Annotated[dict[str, Any], NoDecode] = {}
    """Fields that replace those of the model's config.json, as JSON."""
    logprobs_mode: LogprobsMode = "raw_logprobs"
    """processed_logprobs reports them after penalties, temperature, top-k, top-p and min-p."""
    max_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 20
    """The most alternatives that a request may ask for at each token."""
    return_tokens_as_token_ids: bool = False
    """Spell the tokens in logprobs as token_id:N, unless a request says otherwise."""
    runner: Literal["auto", "generate", "pooling"] = "auto"
    """With pooling, the base model also gives embeddings. auto goes by its files."""
    pooler_config: Annotated[dict[str, Any], NoDecode] = {}
    """How embeddings are pooled, as JSON, such as {"pooling_type": "MEAN"}."""
    tool_call_parser: ToolCallParser = "auto"
    """How calls are marked, by vLLM's names, such as hermes. auto goes by the chat template."""
    reasoning_parser: ReasoningParser = "auto"
    """How thoughts are marked, such as think. none leaves them in. auto goes by the template."""
    language_model_only: bool = False
    """Load no vision tower, and refuse images."""
    allowed_local_media_path: Path | None = None
    """The folder in which the images that file: URLs name must lie."""
    allowed_media_domains: Annotated[list[str], NoDecode] = []
    """The hosts from which images may be fetched. By default there are none."""
    limit_mm_per_prompt: Annotated[
        dict[Literal["image", "video", "audio"], NonNegativeInt], NoDecode
    ] = {}
    """The most images in a prompt, as {"image": 4}. By default 32."""
    mm_processor_kwargs: Annotated[dict[str, Any], NoDecode] = {}
    """Options of the model's image processor, as JSON, such as {"max_pixels": 1003520}."""
    encoder_cache_memory: ByteSize = cast(ByteSize, "512MiB")
    """The host memory in which each replica keeps images' features."""
    prefix_caching: bool = True
    """Reuse the KV of prompts' beginnings."""
    speculation: Speculation = "auto"
    """auto drafts tokens from the request and the adapter's earlier answers, where that pays."""
    enforce_eager: bool = False
    """Capture no CUDA graphs. Steps are slower, and the start is quicker."""
    kernels: Literal["auto", "reference"] = "auto"
    """`reference` runs every kernel's slow plain-torch twin, to rule out a fault in a tuned one."""
    step_timeout: PositiveFloat = 300
    """Seconds after which a step counts as hung, and its replica is replaced."""
    failover_timeout: PositiveFloat = 300
    """Seconds for which a request waits when no replica is there to take it."""
    shutdown_timeout: NonNegativeFloat = 30
    """Seconds for which Ctrl-C or SIGTERM lets open answers go on."""

    def __init__(self, **given: Any) -> None:
        super().__init__(**_keys_in_environment() | _by_field(given, type(self).model_fields))

    @property
    def cluster(self) -> str | None:
        """The address of the Ray cluster to join, or `None` to start a private Ray."""
        address = self.address or os.environ.get("RAY_ADDRESS")
        return None if address in ("", "local") else address

    def resolve_device(self, count_gpus: Callable[[], int]) -> Device:
        """The device to use. `auto` becomes `cuda` if `count_gpus()` is not zero, else `cpu`."""
        return self.device if self.device != "auto" else "cuda" if count_gpus() else "cpu"

    @model_validator(mode="before")
    @classmethod
    def _add_file(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Fill in unset settings from the `--config` file, and then from vLLM's variables."""
        if (path := given.pop("config", None)) is not None:
            in_file = without_nulls(read_config(Path(path)))
            given = _by_field(in_file, cls.model_fields.keys() - {"config"}) | given
        if "VLLM_API_KEY" in os.environ and "api_key_file" not in given:
            given.setdefault("api_key", os.environ["VLLM_API_KEY"])
        if folder := os.environ.get("VLLM_LORA_RESOLVER_CACHE_DIR"):
            given.setdefault("lora_resolver_dir", folder)
        return given

    @field_validator("replicas", mode="before")
    @classmethod
    def _parse_replicas(cls, value: Any) -> ReplicaRange:
        if match := re.fullmatch(r"(\d+)(?::(\d+))?", str(value).strip()):
            bounds = ReplicaRange(int(match[1]), int(match[2] or match[1]))
            if 1 <= bounds.least <= bounds.most:
                return bounds
        raise ValueError("it takes N, or MIN:MAX with 1 <= MIN <= MAX")

    @field_validator("route_prefix")
    @classmethod
    def _check_prefix(cls, prefix: str) -> str:
        if not (prefix := prefix.rstrip("/")) or re.fullmatch(r"(/\w[\w.~-]*)+", prefix, re.ASCII):
            return prefix or "/"
        raise ValueError("it takes a path of letters, digits and hyphens, such as /qwen")

    @field_validator("served_model_name", mode="before")
    @classmethod
    def _one_or_several(cls, names: Any) -> Any:
        return [] if names is None else [names] if isinstance(names, str) else names

    @field_validator("allowed_origins", mode="before")
    @classmethod
    def _json_or_words(cls, origins: Any) -> Any:
        """vLLM takes a JSON list."""
        words = shlex.split(origins) if isinstance(origins, str) else origins
        text = origins if isinstance(origins, str) else " ".join(map(str, origins))
        return json.loads(text) if text.lstrip().startswith("[") else words

    @field_validator(
        "mm_processor_kwargs", "override_generation_config", "default_chat_template_kwargs",
        "hf_overrides", "pooler_config", mode="before",
    )  # fmt: skip
    @classmethod
    def _from_json(cls, value: Any) -> Any:
        """Accept JSON text, or `image=4,video=0` as older releases of vLLM take it."""
        if isinstance(value, str) and re.fullmatch(r"\w+=\d+(,\w+=\d+)*", value):
            return {name: int(count) for name, count in re.findall(r"(\w+)=(\d+)", value)}
        return json.loads(value) if isinstance(value, str) else value

    @field_validator("limit_mm_per_prompt", mode="before")
    @classmethod
    def _only_counts(cls, limits: Any) -> Any:
        """vLLM also takes `{"image": {"count": 4, "width": 512}}`, whose sizes are only hints."""
        limits = cls._from_json(limits)
        if not isinstance(limits, dict):
            return limits
        return {k: v.get("count") if isinstance(v, dict) else v for k, v in limits.items()}

    @field_validator("api_key", "admin_key")
    @classmethod
    def _trim_key(cls, key: SecretStr | None) -> SecretStr | None:
        return None if key is None else SecretStr(parse_key(key.get_secret_value()))

    @field_validator("api_key_file", "admin_key_file", "tenants", mode="before")
    @classmethod
    def _refuse_empty_path(cls, path: Any) -> Any:
        if path == "":
            raise ValueError("it must name a file, but it is empty; is its variable unset?")
        return path

    @model_validator(mode="after")
    def _refuse_key_beside_file(self) -> Self:
        """A key that is given beside a file would stay valid after it was removed from the file."""
        for name in "api", "admin":
            if getattr(self, f"{name}_key") and getattr(self, f"{name}_key_file"):
                raise ValueError(f"give --{name}-key or --{name}-key-file, and not both")
        return self

    @field_validator(
        "lora_modules", "pinned_adapters", "allowed_hosts", "allowed_media_domains", mode="before"
    )
    @classmethod
    def _listed(cls, value: Any) -> Any:
        """Accept a list as a shell-quoted string, or as a YAML mapping from names to paths."""
        if isinstance(value, dict):
            return [f"{name}={path or ''}" for name, path in value.items()]
        return shlex.split(value) if isinstance(value, str) else value


def without_nulls(given: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the settings that have no value in YAML, so that their defaults apply.

    An API key with no value becomes an empty string instead. Validation then refuses it, rather
    than start a server without authentication.
    """
    guards = "_key", "_key_file", "tenants"
    filled = {name: "" for name in given if name.replace("-", "_").endswith(guards)}
    return filled | {name: value for name, value in given.items() if value is not None}


def _keys_in_environment() -> dict[str, Any]:
    """Read the API keys from `POLYRANK_*` variables, including empty ones.

    Other empty or unknown variables are ignored. An empty or misspelled key variable must be an
    error, because ignoring it would leave the server without authentication.
    """
    keys = {}
    for variable, value in os.environ.items():
        if match := re.fullmatch(r"polyrank_((\w*keys?|tenants)(_?files?)?)", variable.lower()):
            if variable.lower().removeprefix("polyrank_") not in KEYS:
                raise ValueError(
                    f"{variable} is not a setting; POLYRANK_API_KEY and POLYRANK_ADMIN_KEY are, "
                    "and POLYRANK_TENANTS"
                )
            keys[match[1]] = value
    return keys


def _by_field(given: dict[str, Any], fields: Collection[str]) -> dict[str, Any]:
    """Rename the keys of `given` to field names. Raises `ValueError` if unknown or repeated.

    A key may have leading dashes, hyphens for underscores or a `no-` prefix on a boolean, or be
    vLLM's or SGLang's name for the setting. `name.key` gives one field of a JSON setting.
    """
    named: dict[str, Any] = {}
    dotted = []
    for key, value in given.items():
        field, dot, path = key.lstrip("-").partition(".")
        field = field.replace("-", "_")
        if (positive := field.removeprefix("no_")) != field and arguments_of(positive) == SWITCH:
            with _naming(key):
                field, value = positive, not parse_bool(value)
        if field not in fields and field not in compat_flags.FLAGS:
            near = [name.replace("_", "-") for name in get_close_matches(field, fields, n=1)]
            raise ValueError(f"{key} is not a setting" + "".join(f"; {name} is" for name in near))
        if dot:
            dotted.append((key, field, compat_flags.nested(path, value)))
        elif field in named:
            raise ValueError(f"{key} is given twice")
        else:
            named[field] = value
    for key, field, value in dotted:
        with _naming(key):
            named[field] = compat_flags.merged(named.get(field, {}), value)
    return compat_flags.translate(named)


@contextmanager
def _naming(key: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from error


def arguments_of(name: str) -> str:
    """What the flag of a setting, or one of vLLM or SGLang, takes."""
    if info := Settings.model_fields.get(name):
        return SWITCH if info.annotation is bool else VALUES if info.default == [] else VALUE
    return compat_flags.FLAGS[name].takes if name in compat_flags.FLAGS else VALUE
