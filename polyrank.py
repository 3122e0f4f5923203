"""Polyrank, a multi-LoRA LLM server. This module is the whole public Python API."""

import os
import sys
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any, Self

__all__ = ["LLM", "Answer", "build_app", "main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `polyrank` command, and return its exit status."""
    _claim_packages()
    from deploy import cli

    return cli.main(argv)


def build_app(args: Mapping[str, Any]) -> Any:
    """The Ray Serve application for these settings, which are named as `polyrank serve`'s flags."""
    _claim_packages()
    from deploy import builder

    return builder.build(args)


@dataclass(frozen=True)
class Answer:
    text: str
    token_ids: list[int]
    logprobs: list[float]  # of each of those tokens
    finish_reason: str
    choice: dict[str, Any]  # all of it, as the HTTP API gives it


class LLM:
    """A model and its adapters on this machine, with no server and no Ray.

    `settings` are named as `polyrank serve`'s flags, and `fields` as the HTTP API's. `adapter` is
    a name, `None` for the base model, or a list with one of those for each prompt. Bad input raises
    `ValueError`, and a missing file `OSError`.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        _claim_packages()
        from deploy.offline import Offline

        self._offline = Offline({"model": os.fspath(model)} | settings)
        self._close = weakref.finalize(self, self._offline.close)

    def generate(
        self,
        prompts: str | Sequence[int] | Sequence[str | Sequence[int]],
        adapter: str | Sequence[str | None] | None = None,
        **fields: Any,
    ) -> list[Answer]:
        """Go on from each text or list of tokens, all at once. Each gets `n` answers, in order."""
        is_one = isinstance(prompts, str) or any(isinstance(token, int) for token in prompts)
        each = [[prompts]] if is_one else [[prompt] for prompt in prompts]
        choices = self._ask("prompt", each, adapter, fields)
        return [_answer(c, c["text"], (c["logprobs"] or {}).get("token_logprobs")) for c in choices]

    def chat(
        self,
        conversations: Sequence[Sequence[Mapping[str, Any]]],
        adapter: str | Sequence[str | None] | None = None,
        **fields: Any,
    ) -> list[Answer]:
        """Answer each list of messages, all at once."""
        answers = []
        for choice in self._ask("messages", conversations, adapter, fields):
            scores = [entry["logprob"] for entry in (choice["logprobs"] or {}).get("content", ())]
            answers.append(_answer(choice, choice["message"]["content"], scores))
        return answers

    def load(self, name: str, source: str | os.PathLike[str]) -> None:
        """Add or replace an adapter, from a folder or a hub id."""
        self._offline.load(name, os.fspath(source))

    def close(self) -> None:
        """End the ranks, and so free their memory."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(
        self,
        key: str,
        values: Sequence[object],
        adapter: str | Sequence[str | None] | None,
        fields: dict[str, Any],
    ) -> list[dict[str, Any]]:
        names = [adapter] * len(values) if isinstance(adapter, str | None) else adapter
        if len(names) != len(values):
            raise ValueError(f"there are {len(names)} adapters for {len(values)} prompts")
        if "model" in fields:
            raise ValueError("name an adapter with `adapter`, and not with `model`")
        pairs = zip(values, names, strict=True)
        return self._offline.answer([fields | {key: value, "model": name} for value, name in pairs])


def _answer(choice: dict[str, Any], text: str | None, logprobs: list[float] | None) -> Answer:
    return Answer(text or "", choice["token_ids"], logprobs or [], choice["finish_reason"], choice)


def _claim_packages() -> None:
    """Import our packages from beside this file. Their names are common, and a user's may lead."""
    for name in ("lora", "worker", "cluster", "deploy"):
        spec = PathFinder.find_spec(name, [str(Path(__file__).absolute().parent)])
        if spec is None or spec.loader is None:
            raise ImportError(f"Polyrank's package {name!r} is missing from beside {__file__}")
        if name not in sys.modules:
            sys.modules[name] = module = module_from_spec(spec)
            spec.loader.exec_module(module)
        elif (found := getattr(sys.modules[name], "__file__", None)) != spec.origin:
            raise ImportError(f"Polyrank needs the module name {name!r}, which {found} has taken")


if __name__ == "__main__":
    sys.exit(main())
