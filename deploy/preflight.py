"""Start-up checks: turns `Settings` into a `ServiceConfig`, or raises the reason it cannot.

The checks run before any rank starts, so that a bad flag, model or adapter fails quickly.
"""

import os
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Self

import torch
from jinja2 import TemplateSyntaxError
from pydantic import SecretStr

from cluster.adapters.registry import PINNED_SHARE
from cluster.adapters.sources import locate_adapter
from cluster.adapters.startup import Source, refusal, register_startup_adapters
from cluster.adapters.validation import AdapterValidator, check_name
from cluster.config import (
    DEFAULT_NAME,
    Access,
    KeySource,
    MediaAccess,
    Parsers,
    RequestDefaults,
    ServiceConfig,
    is_loopback,
    key_digest,
    read_keys,
)
from cluster.logs import logger
from cluster.state.header import init_state_dir
from cluster.state.storage import absolute_location, is_remote, local_copy, open_storage
from cluster.tenants import read_tenants
from cluster.text.chat_template import check_template
from cluster.text.generation_config import check_overrides
from cluster.text.tokenizer import Tokenizer
from deploy.config.settings import Settings
from lora.checkpoint.folder import CONFIG, checkpoint_hint
from lora.checkpoint.pooler import Pooler
from lora.checkpoint.refusal import RefusedError
from worker.config import Device, EngineConfig
from worker.distributed.gpu_check import check_gpus_apart
from worker.images.processor import ImageProcessor
from worker.messages import Capacity
from worker.models.files import fetch_weights, has_weights, locate, pinned, sampled_digest
from worker.models.hub import Snapshot
from worker.rank_plan import RankPlan
from worker.runner.memory import check_weights_fit
from worker.weights.checkpoint import Checkpoint, fingerprint

# The directory in which Ray unpacks a job's `working_dir`. Ray deletes it after the job.
JOB_FOLDERS = "working_dir_files"
MAX_IMAGES = 32  # in a prompt, unless --limit-mm-per-prompt says otherwise


def engine_config(settings: Settings, device: Device) -> EngineConfig:
    """Build the `EngineConfig` from the settings that have the same names as its fields.

    The model becomes an absolute path, or a Hub id pinned to one commit, so that every node loads
    the same files. From here on, this process downloads into `--download-dir`.
    """
    Snapshot.cache_dir = settings.download_dir and settings.download_dir.expanduser().absolute()
    if settings.download_dir and settings.cluster:
        logger.warning("--download-dir holds for this command; each node uses its HF_HUB_CACHE")
    shared = settings.model_dump(include={field.name for field in fields(EngineConfig)})
    shared["model"] = _model(settings.model, settings.revision)
    shared["device"] = device
    return EngineConfig(**shared, fetch=local_copy)


def _model(given: str, revision: str | None) -> str:
    if (folder := Path(given).expanduser()).exists():
        if revision:
            logger.info("--revision is not needed: the model is a folder")
        return str(folder.absolute())
    repository, _, own = given.partition("@")
    if revision and own not in ("", revision):
        raise ValueError(f"{given} names a revision, and --revision names another")
    return pinned(f"{repository}@{revision}" if revision else given)


def read_chat_template(settings: Settings) -> str | None:
    """The text of `--chat-template`. Raises `ValueError` or `OSError`."""
    path = settings.chat_template
    template = path.expanduser().read_text("utf-8-sig") if path else None
    if template:
        try:
            check_template(template)
        except TemplateSyntaxError as error:
            raise ValueError(f"{path}, line {error.lineno}: {error}") from error
    return template


def check_image_options(rank_plan: RankPlan) -> None:
    """Raise `ValueError` if the model's image processor cannot obey `--mm-processor-kwargs`."""
    if rank_plan.config.mm_processor_kwargs and (vision := rank_plan.spec.vision):
        ImageProcessor(rank_plan.config, vision)


def check_pins(settings: Settings, pages: Mapping[str, int], capacity: Capacity | None) -> None:
    """Raise `ValueError` if the pinned adapters pass their limit. `pages` is by adapter name."""
    total = sum(pages[name] for name in pages.keys() & settings.pinned_adapters)
    if capacity and total > (limit := int(capacity.adapter_pages * PINNED_SHARE)):
        raise ValueError(
            f"pinned adapters would take {total * capacity.page_bytes:,} bytes on each rank, and "
            f"the limit is {limit * capacity.page_bytes:,}; pin fewer or raise --cache-memory"
        )


def check_generation_config(settings: Settings, tokenizer: Tokenizer) -> None:
    """Raise `ValueError` if `generation_config.json` applies and sets an unsupported field."""
    if settings.generation_config == "auto" and (fields := tokenizer.generation.unsupported):
        raise ValueError(
            f"the model's generation_config.json sets {', '.join(fields)}, which is not supported; "
            "remove that, or give --generation-config vllm to take only its stop tokens"
        )


def check_outside_job_dir(path: Path, flag: str) -> None:
    """Raise `ValueError` if Ray will delete `path` after the job. `flag` names it in the error."""
    if JOB_FOLDERS in path.parts:
        raise ValueError(
            f"{flag} lies in the job's working folder, which Ray deletes after the job; give an "
            "absolute path"
        )


class Preflight:
    """The start-up sequence: construct, optionally `download`, then `store`.

    The constructor checks everything that needs no base weights: the chat template, the model's
    config and tokenizer, and the start-up adapters' names and shapes. Each step raises `ValueError`
    or `OSError`.
    """

    def __init__(self, settings: Settings, device: Device) -> None:
        self._settings, self._working_dir = settings, Path.cwd()
        self.engine = engine_config(settings, device)
        self._model_name = next(iter(settings.served_model_name), settings.model)
        self._template = read_chat_template(settings)
        self._access, self._defaults = _access(settings), request_defaults(settings)
        named = named_adapters(settings)
        logger.info("Checking %s and %d adapters", settings.model, len(named))
        self._rank_plan = RankPlan(self.engine)
        check_image_options(self._rank_plan)
        self._capacity = self._rank_plan.known_capacity()
        check_generation_config(settings, tokenizer := Tokenizer(self.engine.model))
        self._validator = AdapterValidator(
            self._rank_plan, tokenizer, (settings.model, self._model_name)
        )
        self._sources = self._checked(named)

    @classmethod
    def on_this_machine(cls, settings: Settings) -> Self:
        """For ranks that will run here. Their GPUs are checked before anything is downloaded.

        On a cluster, each rank checks its own GPU instead.
        """
        device = settings.resolve_device(torch.cuda.device_count)
        if device == "cpu":
            return cls(settings, device)
        ranks = settings.replicas.least * settings.tensor_parallel_size
        # If one GPU is needed and none is seen, the check below says why.
        if ranks > max(1, gpus := torch.cuda.device_count()):
            raise ValueError(f"the replicas need {ranks} GPUs in all, and this machine has {gpus}")
        logger.info("Checking the driver, the compiler and %d GPUs", ranks)
        free, total = check_gpus_apart(ranks)
        check_weights_fit((preflight := cls(settings, device))._rank_plan, free, total)
        return preflight

    def download(self) -> None:
        """Download a Hub model's weights, and point `engine` at the local folder.

        No other process on this machine then needs to contact the Hub.
        """
        fetch_weights(self.engine.model)
        self.engine = replace(self.engine, model=str(locate(self.engine.model)))

    def store(self, is_server: bool = True) -> ServiceConfig:
        """Copy the start-up adapters into the state dir, and return the service's configuration.

        The state dir is created for this base model, or checked to belong to it. `is_server` is
        false for a batch job or `polyrank.LLM`, which do not lock the default state dir, and use
        every start-up adapter, even one that was replaced or removed over HTTP.
        """
        settings, model, spec = self._settings, self.engine.model, self._rank_plan.spec
        if has_weights(model):  # otherwise each rank checks the weights after downloading them
            Checkpoint.checked(model, spec)
        identity = fingerprint(model, spec.lora_targets)
        given, resolver_dir = settings.state_dir, settings.lora_resolver_dir
        folder = _state_dir(given) if given else _default_state_dir(identity, settings.name)
        storage = open_storage(folder)
        init_state_dir(storage, self._model_name, identity)
        logger.info("Adapters are kept in %s", storage.location)
        return ServiceConfig(
            name=settings.name,
            engine=self.engine,
            weights_digest=sampled_digest(model),
            model_name=self._model_name,
            model_source=settings.model,
            model_aliases=tuple(settings.served_model_name[1:]),
            runner=settings.runner,
            defaults=self._defaults,
            max_logprobs=settings.max_logprobs,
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
            keep_versions=settings.keep_versions,
            locks_state_dir=is_server and not given,
            startup_key=register_startup_adapters(
                storage,
                self._sources,
                self._validator,
                self._capacity,
                settings.state_grace,
                is_server,
                settings.pinned_adapters,
            ),
            working_dir=self._working_dir,
            home=Path.home(),
            lora_resolver_dir=None if resolver_dir is None else absolute_location(resolver_dir),
            load_replaces=settings.load_replaces,
            access=self._access,
            media=_media_access(settings),
            log_requests=settings.log_requests,
        )

    def _checked(self, named: dict[str, str]) -> dict[str, Source]:
        """Locate each start-up adapter and check its shapes. A `ValueError` lists all failures."""
        sources, pages, problems = {}, {}, []
        for name, given in named.items():
            try:
                check_name(name, self._model_name)
                sources[name] = Source(given, locate_adapter(given, self._working_dir))
                fit = self._validator.validate_shapes(sources[name].folder, self._capacity)
                pages[name] = fit.pages
            except (RefusedError, OSError) as error:
                problems.append(refusal(name, error))
        if problems:
            raise ValueError("\n".join(problems))
        check_pins(self._settings, pages, self._capacity)
        return sources


def request_defaults(settings: Settings) -> RequestDefaults:
    """Raises `ValueError` for a field of a JSON flag that cannot be obeyed."""
    check_overrides(settings.override_generation_config)
    Pooler().overridden(settings.pooler_config)
    return RequestDefaults(
        from_generation_config=settings.generation_config == "auto",
        generation_overrides=settings.override_generation_config,
        chat_template_kwargs=settings.default_chat_template_kwargs,
        logprobs_mode=settings.logprobs_mode,
        tokens_as_ids=settings.return_tokens_as_token_ids,
        pooler_config=settings.pooler_config,
    )


def _media_access(settings: Settings) -> MediaAccess:
    path = settings.allowed_local_media_path
    return MediaAccess(
        local_path=path and path.expanduser().absolute(),
        domains=frozenset(map(str.lower, settings.allowed_media_domains)),
        max_images=settings.limit_mm_per_prompt.get("image", MAX_IMAGES),
    )


def _access(settings: Settings) -> Access:
    root = settings.adapter_root and settings.adapter_root.expanduser().absolute()
    api_key = _key_source(settings.api_key, settings.api_key_file)
    admin_key = _key_source(settings.admin_key, settings.admin_key_file)
    on_loopback = is_loopback(settings.host)
    if tenants := settings.tenants and settings.tenants.expanduser().absolute():
        check_outside_job_dir(tenants, "--tenants")
        read_tenants(tenants)  # so that a bad file stops the start
    if not (on_loopback or api_key or tenants):
        logger.warning("There is no --api-key, so anyone who reaches the server can use it")
    # vLLM's switch for loading and unloading adapters at run time. Here it only turns off changes
    # without a key, and leaving it unset allows them.
    updating = os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "")
    is_off = updating.strip().lower() in ("0", "false")
    return Access(
        on_loopback=on_loopback,
        api_key=api_key,
        admin_key=admin_key,
        tenants=tenants,
        adapter_root=root,
        max_body_bytes=settings.max_body_size,
        max_upload_bytes=settings.max_upload_size,
        max_response_bytes=settings.max_response_size,
        allowed_hosts=frozenset(host.lower() for host in settings.allowed_hosts),
        allowed_origins=tuple(settings.allowed_origins),
        keyless_changes=not (api_key or admin_key or tenants or is_off),
        allow_priority=settings.allow_priority,
    )


def _key_source(key: SecretStr | None, file: Path | None) -> KeySource:
    if file is None:
        return key_digest(key.get_secret_value().encode()) if key else None
    # Links are not resolved, because Kubernetes updates a mounted Secret by changing one.
    check_outside_job_dir(file := file.expanduser().absolute(), "a key file")
    read_keys(file)  # so that a bad file stops the start
    return file


def _state_dir(given: str) -> str:
    if not is_remote(location := absolute_location(given)):
        check_outside_job_dir(Path(location), "--state-dir")
    return location


def _default_state_dir(identity: str, service: str) -> str:
    """Create the default state dir of a service, whose model has the fingerprint `identity`.

    Only its owner may read it, since it holds copies of adapters that may be private.
    """
    home = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    name = identity[:16] + f"-{service}" * (service != DEFAULT_NAME)
    folder = Path(home, "polyrank", name).expanduser().absolute()
    folder.mkdir(0o700, parents=True, exist_ok=True)
    folder.chmod(0o700)  # the folder may already exist with wider permissions
    return str(folder)


def named_adapters(settings: Settings) -> dict[str, str]:
    """The start-up adapters from `--lora-dir` and `--lora-modules`, as name -> path or Hub id."""
    pairs = _adapters_in(settings.lora_dir.expanduser()) if settings.lora_dir else []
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
    if unknown := [name for name in settings.pinned_adapters if name not in adapters]:
        raise ValueError(f"--pinned-adapters names {unknown[0]!r}, which is no start-up adapter")
    return adapters


def _adapters_in(parent: Path) -> list[tuple[str, str]]:
    """The name and path of each adapter folder directly under `parent`.

    A training run's folder, whose adapters are in checkpoint subfolders, is skipped with a warning.
    Raises `ValueError` if there is no adapter at all.
    """
    folders = sorted(parent.iterdir())
    pairs = [(folder.name, str(folder.absolute())) for folder in folders if _holds_adapter(folder)]
    runs = [
        f"{folder} is a training run{hint}"
        for folder in folders
        if not _holds_adapter(folder) and (hint := checkpoint_hint(folder))
    ]
    if not pairs:
        found = ["it is itself an adapter, for --lora-modules"] * _holds_adapter(parent) + runs[:1]
        raise ValueError("; ".join([f"no folder in --lora-dir {parent} holds an {CONFIG}", *found]))
    for run in runs:
        logger.warning("Left out: %s", run)
    return pairs


def _holds_adapter(folder: Path) -> bool:
    """Any `adapter_*` file counts, so that an incomplete adapter is refused rather than skipped."""
    return folder.is_dir() and any(folder.glob("adapter_*"))
