"""Polyrank, a multi-LoRA LLM server. This module is the whole public Python API."""

import gc
import os
import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any, Literal, Self

__all__ = ["LLM", "Answer", "build_app", "main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `polyrank` command with `argv` (by default `sys.argv`); return its exit status."""
    _prepare_process()
    from deploy.cli.main import run

    return run(argv)


def build_app(args: Mapping[str, Any]) -> Any:
    """Build the Ray Serve application, for `serve run`, a RayService or your own application.

    Its handle has `chat`, `completions` and `embeddings`, which take and give their routes' bodies,
    and `load` and `unload`.

    The keys of `args` are the names of `polyrank serve`'s flags. The model and the start-up
    adapters are checked here: a bad setting or adapter raises `ValueError`, and a file that cannot
    be read `OSError`.
    """
    _claim_packages()
    from deploy import builder

    return builder.build(args)


@dataclass(frozen=True)
class Answer:
    """One generated sequence, like vLLM's `CompletionOutput`."""

    text: str
    token_ids: list[int]
    logprobs: list[float]  # one for each of `token_ids`
    finish_reason: str
    choice: dict[str, Any]  # the complete choice object, as the HTTP API returns it
    error: str | None = None  # why its prompt was refused, if `on_error` was "return"


class LLM:
    """Offline inference: a model and its adapters on this machine, with no server and no Ray.

    `settings` have the names of `polyrank serve`'s flags. In `generate` and `chat`, `fields` are
    the HTTP API's request fields, such as `max_tokens`, and `adapter` is an adapter's name, `None`
    for the base model, or a list with one of those for each prompt. `per_prompt` has a dict for
    each prompt, whose fields win over `fields`.

    Bad input raises `ValueError`, a missing file `OSError`, and an engine failure `RuntimeError`.
    With `on_error="return"`, a bad prompt gets answers with an `error`, and the others go on.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._engine = _offline_client().EngineProcess({"model": model} | settings)
        self._close = weakref.finalize(self, self._engine.close)

    def generate(
        self,
        prompts: str | Mapping[str, Any] | Iterable[Any],
        adapter: str | Iterable[str | None] | None = None,
        *,
        per_prompt: Iterable[Mapping[str, Any] | None] | None = None,
        on_error: Literal["raise", "return"] = "raise",
        use_tqdm: bool = True,
        **fields: Any,
    ) -> list[Answer]:
        """Complete one prompt or a list of prompts, which run concurrently.

        A prompt is text, a list of token ids, or a dict with `prompt` or `prompt_token_ids`. The
        result is a flat list with `n` answers for each prompt, in the order of the prompts.
        """
        arguments = prompts, adapter, per_prompt, fields, on_error, use_tqdm
        return [_answer(choice) for choice in self._engine.answer("prompt", *arguments)]

    def chat(
        self,
        conversations: Iterable[Any],
        adapter: str | Iterable[str | None] | None = None,
        *,
        per_prompt: Iterable[Mapping[str, Any] | None] | None = None,
        on_error: Literal["raise", "return"] = "raise",
        use_tqdm: bool = True,
        **fields: Any,
    ) -> list[Answer]:
        """Answer one conversation (a list of messages) or a list of them, which run concurrently.

        The result is a flat list with `n` answers for each conversation, in the order given.
        """
        arguments = conversations, adapter, per_prompt, fields, on_error, use_tqdm
        return [_answer(choice) for choice in self._engine.answer("messages", *arguments)]

    def load(self, name: str, source: str | os.PathLike[str]) -> None:
        """Add or replace the adapter called `name`. `source` is a folder or a Hub id."""
        self._engine.load(name, os.fspath(source))

    def close(self) -> None:
        """Stop the engine's processes, which frees their memory. Calling it again does nothing."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _answer(choice: dict[str, Any]) -> Answer:
    if "refusal" in choice:
        return Answer("", [], [], "error", {}, choice["refusal"])
    tokens, logprobs = choice["token_ids"], choice["logprobs"] or {}
    if "message" in choice:
        text = choice["message"]["content"]
        scores = [entry["logprob"] for entry in logprobs.get("content") or ()]
    else:
        text, scores = choice["text"], logprobs.get("token_logprobs") or []
    # With `echo`, the prompt's logprobs come first and must be dropped.
    output_scores = scores[max(len(scores) - len(tokens), 0) :]
    return Answer(text or "", tokens, output_scores, choice["finish_reason"], choice)


def _offline_client() -> Any:
    """Load `LLM`'s client by its path, and claim no name that the caller's modules may need."""
    path = Path(__file__).absolute().parent / "deploy" / "offline" / "client.py"
    spec = spec_from_file_location("polyrank._client", path)
    assert spec is not None
    assert spec.loader is not None
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


def _prepare_process() -> None:
    """Set up a process that only runs Polyrank. Ray calls this, by name, as each worker starts."""
    _claim_packages()
    # At Python's default of 700, a quarter of the time of importing torch and transformers goes to
    # the garbage collector.
    gc.set_threshold(10_000)


def _claim_packages() -> None:
    """Import Polyrank's four packages from the folder of this file, ignoring `sys.path`.

    Their names are common words, so a user's `worker.py` or `deploy.py` could shadow them. Raises
    `ImportError` if a package is missing, or if another module of that name is already imported.
    """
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
