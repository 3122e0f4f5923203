"""Polyrank, a multi-LoRA LLM server. This module is the whole public Python API."""

import os
import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any, Self

__all__ = ["LLM", "Answer", "build_app", "main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `polyrank` command, and return its exit status."""
    _claim_packages()
    from deploy.cli.main import run

    return run(argv)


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
        from deploy.offline.engine import OfflineEngine

        self._offline = OfflineEngine({"model": os.fspath(model)} | settings)
        self._close = weakref.finalize(self, self._offline.close)

    def generate(
        self,
        prompts: str | Mapping[str, Any] | Iterable[Any],
        adapter: str | Iterable[str | None] | None = None,
        **fields: Any,
    ) -> list[Answer]:
        """Go on from each text or list of tokens, all at once. Each gets `n` answers, in order."""
        from deploy.offline.arguments import completion_bodies

        choices = self._offline.answer(completion_bodies(prompts, adapter, fields))
        return [_answer(c, c["text"], (c["logprobs"] or {}).get("token_logprobs")) for c in choices]

    def chat(
        self,
        conversations: Iterable[Any],
        adapter: str | Iterable[str | None] | None = None,
        **fields: Any,
    ) -> list[Answer]:
        """Answer a list of messages, or each of several such lists, all at once."""
        from deploy.offline.arguments import chat_bodies

        answers = []
        for choice in self._offline.answer(chat_bodies(conversations, adapter, fields)):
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


def _answer(choice: dict[str, Any], text: str | None, logprobs: list[float] | None) -> Answer:
    tokens, scores = choice["token_ids"], logprobs or []
    own_scores = scores[max(len(scores) - len(tokens), 0) :]  # with `echo`, the prompt's come first
    return Answer(text or "", tokens, own_scores, choice["finish_reason"], choice)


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
