"""Reads the flags of a launch command, in every syntax that vLLM and SGLang accept.

argparse cannot do this: it has no dotted keys, and lets a list swallow the model.
"""

import os
import re
from collections import deque
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from cluster.logs import logger
from deploy.config.compat_flags import FLAGS
from deploy.config.config_file import read_config
from deploy.config.flag_rules import OPTIONAL, SWITCH, VALUES
from deploy.config.honoured_flags import SHORT_FLAGS
from deploy.config.settings import Settings, arguments_of

NAMES = sorted({*Settings.model_fields, *FLAGS})
NAMES += [f"no_{name}" for name in NAMES if arguments_of(name) == SWITCH]
SECRET_FLAGS = "api_key", "admin_key", "admin_api_key", "hf_token", "ssl_keyfile_password"


class UsageError(Exception):
    """The words cannot be read as flags and their values."""


class Flag(NamedTuple):
    """One word that starts with a dash."""

    name: str  # in full, with underscores
    path: str  # what follows a dot, with that dot
    value: str | None  # what follows an equals sign


def is_flag(word: str) -> bool:
    """A negative number is a value, and so is text with spaces that starts with a dash."""
    return re.match(r"--?[A-Za-z][\w.+-]*(=|$)", word) is not None


def read_flag(word: str) -> Flag:
    """Raises `UsageError` unless the word is a known flag, or a prefix that stands for one."""
    head, equals, value = re.sub(r"^-O(?=\w)", "-O=", word).partition("=")
    spelled, dot, path = head.partition(".")
    name = spelled.removeprefix("--").replace("-", "_")
    if not spelled.startswith("--"):
        name = SHORT_FLAGS.get(spelled[1:], name)
    # A prefix may also match the flags that extend its own: --api-k matches --api-key-file too.
    matches = sorted((full for full in NAMES if full.startswith(name)), key=len)
    if not matches:
        near = get_close_matches(name.lstrip("_"), NAMES, n=1)
        hint = "".join(f"; {_spelled(full)} is" for full in near)
        raise UsageError(f"{spelled} is not a flag of Polyrank, vLLM or SGLang{hint}")
    if not all(full.startswith(matches[0]) for full in matches):
        raise UsageError(f"{spelled} could be {', '.join(map(_spelled, matches[:8]))}")
    return Flag(matches[0], dot + path, value if equals else None)


def read_launch(words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The arguments for `Settings`, and the words after the model that belong to no flag.

    Raises `UsageError`.
    """
    flags: dict[str, Any] = {}
    positionals, left = list[str](), deque(words)
    while left:
        if (word := left.popleft()) == "--":
            positionals += left
            break
        if not is_flag(word):
            positionals += [word] * bool(word.strip())  # a space after a backslash leaves a blank
            continue
        flag = read_flag(word)
        name, value = flag.name, _value(flag, left)
        if name.startswith("no_"):
            name, value = name.removeprefix("no_"), not value
        extends = isinstance(value, list) and name != "api_key"
        flags[name + flag.path] = flags.get(name, []) + value if extends else value
    if not flags.keys() & {"model", "model_path"}:
        if positionals:
            flags["model"] = positionals.pop(0)
        elif len(flags.get("api_key", ())) == 2:  # `--api-key KEY MODEL`
            flags["model"] = flags["api_key"].pop()
        elif not _has_model_elsewhere(flags):
            _take_model_from_list(flags)
    if "api_key" in flags:
        flags["api_key"], *others = flags["api_key"]
        if others:
            raise UsageError("--api-key takes one key; put several in --api-key-file")
    return flags, positionals


def _value(flag: Flag, left: deque[str]) -> Any:
    """Take the flag's arguments from the front of `left`."""
    takes = VALUES if flag.name == "api_key" else arguments_of(flag.name.removeprefix("no_"))
    if flag.path and takes in (SWITCH, VALUES):
        raise UsageError(f"{_spelled(flag.name)} takes no JSON, so it has no {flag.path[1:]}")
    if takes == SWITCH:  # older releases of vLLM take a value after some switches
        has_word = flag.value is None and left and left[0].lower() in ("true", "false")
        text = left.popleft() if has_word else "true" if flag.value is None else flag.value
        if text.lower() not in ("true", "false"):
            raise UsageError(f"{_spelled(flag.name)} takes true, false or no value")
        return text.lower() == "true"
    values = [] if flag.value is None else [flag.value]
    while flag.value is None and left and not (is_flag(left[0]) or left[0] == "--"):
        values.append(left.popleft())
        if takes != VALUES:
            break
    if takes == OPTIONAL and not values:
        return True
    if not values:
        raise UsageError(f"{_spelled(flag.name)} needs a value")
    return values if takes == VALUES else values[0]


def _has_model_elsewhere(flags: dict[str, Any]) -> bool:
    config = flags.get("config") or os.environ.get("POLYRANK_CONFIG")
    in_file = read_config(Path(config)) if config else {}
    has_key = any(re.fullmatch("-*model([-_]path)?", key) for key in in_file)
    return has_key or bool(os.environ.get("POLYRANK_MODEL"))


def _take_model_from_list(flags: dict[str, Any]) -> None:
    """In `--lora-modules a=b MODEL`, the list has taken the model as its last word."""
    lists = [
        name
        for name, value in flags.items()
        if isinstance(value, list) and name != "api_key"
        if len(value) > 1 and not re.search("[={]", value[-1])
    ]
    if len(lists) > 1:
        names = " or ".join(map(_spelled, lists))
        raise UsageError(f"MODEL cannot be told from the values of {names}; put it first")
    for name in lists:
        flags["model"] = flags[name].pop()
        logger.info("The last word after %s is taken as MODEL", _spelled(name))


def _spelled(name: str) -> str:
    return "--" + name.replace("_", "-")
