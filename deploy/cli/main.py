"""The `polyrank` command: argument parsing, dispatch to subcommands, and error reporting."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

from pydantic import ByteSize, Field, PositiveInt, TypeAdapter, ValidationError
from setproctitle import setproctitle

from cluster.logs import log_to_stderr, logger
from deploy.bench.flags import add_bench_command
from deploy.cli.launch_command import environment, split_quoted, unwrap
from deploy.cli.launch_flags import SECRET_FLAGS, UsageError, is_flag, read_flag, read_launch
from deploy.config.flag_rules import SWITCH, VALUES
from deploy.config.settings import NO_KEYS, Settings, arguments_of

DEFAULT_URL = "http://127.0.0.1:8000"
# The commands that take launch flags. Each has options of its own, with their numbers of values.
OWN_OPTIONS = {
    "serve": {},
    "batch": {"-i": 1, "--input-file": 1, "-o": 1, "--output-file": 1},
    "check": {"--json": 0, "--gpu-memory": 1, "--lora-rank": 1},
    "eval": {"--json": 0, "--data": 1},
}
KEY_VARIABLES = "POLYRANK_ADMIN_KEY", "POLYRANK_API_KEY", "VLLM_API_KEY"


def run(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status. Errors are logged, not raised.

    The status is 2 for an invalid setting, 130 after an interrupt and 1 for any other error.
    argparse itself exits for `--help`, and with 2 for an unknown flag.
    """
    if argv is None:
        _hide_keys()
    log_to_stderr()
    try:
        arguments = _arguments(sys.argv[1:] if argv is None else argv)
        return arguments.pop("run")(**arguments) or 0
    except KeyboardInterrupt:
        return 130
    except ValidationError as error:
        for problem in error.errors():
            place = "".join(f"{_flag(str(name))}: " for name in problem["loc"][:1])
            logger.error("error: %s%s", place, problem["msg"].removeprefix("Value error, "))
        return 2
    except (ValueError, OSError) as error:
        logger.error("error: %s", error)
        return 1
    except Exception as error:
        if os.environ.get("POLYRANK_TRACEBACK"):
            raise
        cause = f"{type(error).__name__}: {' '.join(str(error).split()):.1000}"
        logger.error("error: %s (POLYRANK_TRACEBACK=1 shows where)", cause)
        return 1


def _arguments(words: Sequence[str]) -> dict[str, Any]:
    """The subcommand's function, under `run`, and its arguments."""
    parser = _parser()
    if not words or words[0] not in OWN_OPTIONS:
        return vars(parser.parse_args(map(_hyphenated, words)))
    command, *rest = words
    try:
        own, rest = _own_options(command, split_quoted(rest) if command == "check" else rest)
        arguments = vars(parser.parse_args([command, *own]))
        if command == "check":
            arguments["variables"], rest = unwrap(rest)
        with environment(arguments.get("variables", {})):
            flags, positionals = read_launch(rest)
        if command in ("check", "eval"):
            arguments["sources"] = positionals
        elif positionals:
            raise UsageError(f"{positionals[0]} belongs to no flag, and MODEL is given already")
    except UsageError as error:
        parser.exit(2, f"polyrank {command}: error: {error}\n")
    return arguments | flags


def _own_options(command: str, words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Separate the command's own options, which argparse reads, from the launch flags."""
    counts = {"-h": 0, "--help": 0} | OWN_OPTIONS[command]
    own, rest, left = list[str](), list[str](), list(words)
    while left:
        flag, equals, value = _hyphenated(left[0]).partition("=")
        # vLLM reads `--gpu-memory 0.9` as a prefix of --gpu-memory-utilization.
        is_share = flag == "--gpu-memory" and re.fullmatch(r"0?\.\d+", value or "".join(left[1:2]))
        if flag in counts and not is_share:
            count = 0 if equals else counts[flag]
            own += [flag + equals + value, *left[1 : count + 1]]
            del left[: count + 1]
        else:
            rest.append(left.pop(0))
    return own, rest


def masked(words: Sequence[str]) -> list[str]:
    """The words with each key or token as `*`, also within a command that is one quoted word."""
    shown, is_secret, is_first = [], False, False
    for word in (word for word in " ".join(words).split() if word != "\\"):
        head, equals, _ = word.partition("=")
        if is_first or (is_secret and not is_flag(word)):  # vLLM's --api-key takes a list
            shown.append("*")
            is_first = False
            continue
        is_secret = _names_secret(head.strip("\"'"))
        is_first = is_secret and not equals
        shown.append(f"{head}=*" if is_secret and equals else word)
        is_secret = is_first
    return shown


def _names_secret(word: str) -> bool:
    if re.fullmatch(r"[A-Z_]*_(KEY|TOKEN)", word):
        return True
    try:
        return is_flag(word) and read_flag(word).name in SECRET_FLAGS
    except UsageError:
        return False


def _hide_keys() -> None:
    """Mask API keys in the process title, which every user of the machine can read with `ps`."""
    if (shown := masked(sys.orig_argv)) != " ".join(sys.orig_argv).split():
        os.environ["SPT_NOENV"] = "1"  # or setproctitle would also overwrite /proc/PID/environ
        setproctitle(" ".join(shown))


# Each subcommand imports its heavy modules only when it runs, so that --help and a bad flag get an
# immediate response.
def _serve(**flags: Any) -> None:
    settings = Settings(**flags)
    from deploy.cli.server import serve

    with suppress(KeyboardInterrupt):  # Ctrl-C or SIGTERM is a normal exit for a server
        serve(settings)


def _batch(source: Path, target: Path, **flags: Any) -> int:
    settings = Settings(**flags)
    from deploy.batch.job import batch

    return batch(settings, source, target)


def _check(
    sources: list[str],
    variables: dict[str, str],
    json: bool = False,
    gpu_memory: int | None = None,
    lora_rank: int | None = None,
    **flags: Any,
) -> int:
    if lora_rank and not gpu_memory:
        raise ValueError("--lora-rank needs --gpu-memory")
    if "admin_api_key" in flags:
        flags["admin_key"] = flags.pop("admin_api_key")
    with environment(variables):  # before the import, since the hub's client reads its own then
        try:
            settings = Settings(**NO_KEYS | flags)
        except ValidationError:
            raise
        except ValueError as error:
            from deploy.cli.check import refuse_flags

            return refuse_flags(
                flags.get("model", flags.get("model_path", "MODEL")), str(error), json
            )
        if gpu_memory and settings.device == "cpu":
            raise ValueError("--gpu-memory has no use with --device cpu")
        from deploy.cli.check import check

        return check(settings, sources, json, gpu_memory, lora_rank or 16)


def _eval(sources: list[str], data: Path, json: bool = False, **flags: Any) -> None:
    settings = Settings(**NO_KEYS | flags)
    if settings.lora_modules or settings.lora_dir:
        raise ValueError("name the adapters after MODEL, and not by --lora-modules or --lora-dir")
    from deploy.offline.evaluation import evaluate

    evaluate(settings, sources, data.expanduser(), json)


def _backup(source: str, target: str) -> int:
    from deploy.cli.backup import backup

    return backup(source, target)


def _doctor(**flags: Any) -> int:
    from worker.doctor import doctor

    return doctor(**flags)


def _checked(kind: Any) -> Callable[[str], Any]:
    """An argparse type that validates as pydantic does."""

    def value(text: str) -> Any:
        try:
            return TypeAdapter(kind).validate_python(text)
        except ValidationError as error:
            raise argparse.ArgumentTypeError(error.errors()[0]["msg"]) from error

    return value


def _remote(
    action: str, url: str, key: str | None = None, tenant: str | None = None, **flags: Any
) -> int | None:
    """Call the function named `action` in `deploy.cli.remote`, with a client for the server."""
    from deploy.cli import remote
    from deploy.client import ApiClient

    key = key or next(filter(None, map(os.environ.get, KEY_VARIABLES)), None)
    status: int | None = getattr(remote, action)(ApiClient(url, key, tenant), **flags)
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "polyrank", description="Serve many LoRA adapters on one model."
    )
    parser.add_argument("--version", action="version", version=f"polyrank {version('polyrank')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, run: Callable[..., int | None], job: str) -> argparse.ArgumentParser:
        options: dict[str, Any] = {"argument_default": argparse.SUPPRESS, "allow_abbrev": False}
        (command := commands.add_parser(name, help=job, **options)).set_defaults(run=run)
        return command

    serve = add("serve", _serve, "serve a model and its adapters")
    serve.epilog = (
        "Each setting can also come from a variable, such as POLYRANK_CACHE_MEMORY. "
        "The flags of vLLM and SGLang are understood too."
    )
    batch = add("batch", _batch, "answer a file of requests in OpenAI's Batch format")
    for flags, name, meaning in [
        (("-i", "--input-file"), "source", "JSON lines with custom_id, method, url and body"),
        (("-o", "--output-file"), "target", "a row for each line; if it has some, it is resumed"),
    ]:
        batch.add_argument(
            *flags, dest=name, type=Path, required=True, metavar="FILE", help=meaning
        )
    for command in serve, batch:
        command.add_argument("model", metavar="MODEL", nargs="?", help="a folder or a hub id")
        _add_settings(command)

    check = add("check", _check, "judge adapters and plan memory, without reading base weights")
    check.epilog = (
        "It takes every flag of serve. In place of MODEL it takes a whole launch command, such as "
        "vllm serve MODEL ... or python -m sglang.launch_server ..., also as one quoted string."
    )
    check.add_argument(
        "model", metavar="MODEL", nargs="?", help="a folder with config.json, or a hub id"
    )
    check.add_argument("sources", metavar="ADAPTER", nargs="*", help="folders or hub ids")
    check.add_argument("--json", action="store_true", help="print the report as JSON")
    check.add_argument(
        "--gpu-memory", metavar="SIZE", type=_checked(Annotated[ByteSize, Field(ge=1 << 30)]),
        help="find the fewest GPUs of this size, such as 80GiB, and what they hold",
    )  # fmt: skip
    check.add_argument(
        "--lora-rank", metavar="N", type=_checked(Annotated[int, Field(ge=1, le=512)]),
        help="of the adapters that --gpu-memory counts (16)",
    )  # fmt: skip

    evaluation = add("eval", _eval, "rank adapters by their loss on held-out data")
    evaluation.epilog = "It takes the model's flags of serve, such as --dtype float32."
    evaluation.add_argument("model", metavar="MODEL", nargs="?", help="a folder or a hub id")
    evaluation.add_argument(
        "sources", metavar="ADAPTER", nargs="*", help="folders, training runs' folders or hub ids"
    )
    evaluation.add_argument(
        "--data", metavar="FILE", type=Path, required=True,
        help="JSON lines with text, with prompt and completion, or with messages",
    )  # fmt: skip
    evaluation.add_argument("--json", action="store_true", help="print the losses as JSON")

    backup = add("backup", _backup, "copy a state dir, even while servers change it")
    backup.add_argument("source", metavar="STATE_DIR", help="a folder or a bucket's URI")
    backup.add_argument("target", metavar="COPY", help="a new folder or a bucket's URI")

    doctor = add("doctor", _doctor, "check this machine's GPUs, and print a report for a bug")
    doctor.add_argument("--device", choices=["cuda", "cpu"], help="what to check (cuda)")
    doctor.add_argument(
        "--tensor-parallel-size", dest="ranks", metavar="N", type=_checked(PositiveInt),
        help="how many GPUs to check together (all)",
    )  # fmt: skip

    _add_remote_commands(commands)

    add_bench_command(commands)
    return parser


def _add_remote_commands(commands: Any) -> None:
    def command(parent: Any, name: str, job: str, **defaults: Any) -> Any:
        parser = parent.add_parser(name, help=job, description=job, allow_abbrev=False)
        parser.set_defaults(run=_remote, **defaults)
        parser.add_argument("--url", default=argparse.SUPPRESS, help=url_help)
        parser.add_argument(
            "--api-key", "--admin-key", dest="key", default=argparse.SUPPRESS,
            help="by default POLYRANK_ADMIN_KEY, or POLYRANK_API_KEY",
        )  # fmt: skip
        parser.add_argument(
            "--tenant", default=argparse.SUPPRESS, help="act for it, with the server's admin key"
        )
        return parser

    url = os.environ.get("POLYRANK_URL") or DEFAULT_URL
    url_help = f"the server; by default POLYRANK_URL, or {DEFAULT_URL}"
    status = command(commands, "status", "show a server's replicas", action="status", url=url)
    adapters = command(commands, "adapters", "list and change a server's adapters", url=url)
    actions = adapters.add_subparsers(required=True, metavar="ACTION")
    listing = command(actions, "list", "list the adapters", action="list_adapters")
    add = command(actions, "add", "upload an adapter, or have the server fetch it", action="add")
    remove = command(actions, "remove", "remove an adapter", action="remove")
    pin = command(actions, "pin", "keep an adapter resident", action="pin", pinned=True)
    unpin = command(actions, "unpin", "let an adapter be evicted", action="pin", pinned=False)
    versions = command(actions, "versions", "list an adapter's kept versions", action="versions")
    rollback = command(actions, "rollback", "make a kept version current", action="rollback")
    export = command(actions, "export", "write an adapter's stored files", action="export")
    for parser in add, remove, pin, unpin, versions, rollback, export:
        parser.add_argument("name", metavar="NAME")
    export.add_argument("folder", metavar="DIR", type=Path, help="a new or empty folder")
    rollback.add_argument(
        "digest", metavar="DIGEST", nargs="?", help="by default the version before the current one"
    )
    add.add_argument("source", metavar="SOURCE", help="a folder here or on the server, or a hub id")
    add.add_argument("--replace", action="store_true", help="replace an adapter of that name")
    add.add_argument("--pin", action="store_true", help="keep it resident")
    for parser in status, listing:
        parser.add_argument("--json", dest="as_json", action="store_true", help="print JSON")


def _add_settings(parser: argparse.ArgumentParser) -> None:
    """List the fields of `Settings` in --help, with their docstrings. `read_launch` reads them."""
    for name in (name for name in Settings.model_fields if name != "model"):
        field = Settings.model_fields[name]
        options: dict[str, Any] = {"help": field.description}
        if arguments_of(name) == SWITCH:
            options["action"] = argparse.BooleanOptionalAction
        elif arguments_of(name) == VALUES:
            metavar = "NAME=PATH" if name == "lora_modules" else "NAME"
            options |= {"action": "extend", "nargs": "+", "metavar": metavar}
        elif field.default is not None:
            options["help"] += f" Default: {field.default}."
        parser.add_argument(_flag(name), **options)


def _hyphenated(argument: str) -> str:
    """Turn `--max_model_len` into `--max-model-len`, leaving any `=value` unchanged."""
    return re.sub(r"^--[\w-]+(?==|$)", lambda flag: flag[0].replace("_", "-"), argument)


def _flag(setting: str) -> str:
    return "MODEL" if setting == "model" else "--" + setting.replace("_", "-")
