"""Unwraps a whole launch command, as it is pasted after `polyrank check`."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import takewhile

from deploy.cli.launch_flags import UsageError

# The words after which a server's own arguments start. An image's entry point is `vllm serve`.
LAUNCHER = re.compile(
    r"(\S*/)?(vllm|sglang|polyrank) serve|sglang\.launch_server|vllm\.entrypoints\.\S*api_server"
    r"|(\S*/)?vllm/vllm-openai\S*"
)
VARIABLE = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
SHELL_OPERATOR = re.compile(r"[&|;]+|[\d&]?>.*")


def split_quoted(words: Sequence[str]) -> list[str]:
    """Split a command that is given as one word, as a shell would. Raises `UsageError`."""
    index = next((i for i, word in enumerate(words) if re.search(r"\S\s+\S", word)), None)
    if index is None or _launcher_end(words[:index]) or os.path.exists(words[index]):
        return list(words)
    text = re.sub(r"(?m)^\s*(#.*|\$ )", "", words[index])  # comments, and a prompt's sign
    text = re.sub(r"\\[ \t]*(\r?\n|$)", " ", text)
    if not (_launcher_end(text.split()) or re.search(r"\s--\w", text)):
        return list(words)
    try:
        return [*words[:index], *shlex.split(text), *words[index + 1 :]]
    except ValueError as error:
        raise UsageError(f"the command cannot be split into words: {error}") from error


def unwrap(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The variables that a command sets, and the server's arguments. Raises `UsageError`."""
    if "vllm-serve" in words[:8] and "trl" in words[: words.index("vllm-serve")]:
        raise UsageError("trl vllm-serve takes merged weights, and only adapters are swapped here")
    start = _launcher_end(words) or len(list(takewhile(_is_upper_variable, words)))
    variables = {match[1]: match[2] for match in map(VARIABLE.fullmatch, words[:start]) if match}
    arguments = takewhile(lambda word: not SHELL_OPERATOR.fullmatch(word), words[start:])
    with environment(variables):
        return variables, list(map(os.path.expandvars, arguments))


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set these variables within the block."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _is_upper_variable(word: str) -> bool:
    """With no launcher after it, a word such as `lr=0.1` is a folder."""
    return (match := VARIABLE.fullmatch(word)) is not None and match[1].isupper()


def _launcher_end(words: Sequence[str]) -> int:
    """The index after the last launcher, or 0 if there is none."""
    ends = (
        end
        for end in range(len(words), 0, -1)
        if any(LAUNCHER.fullmatch(" ".join(words[max(end - n, 0) : end])) for n in (1, 2))
    )
    return next(ends, 0)
