"""Finding the files that make up a PEFT adapter in a folder."""

import json
import re
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from lora.checkpoint.refusal import RefusedError
from lora.layout import SCORE, Task

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PICKLED_WEIGHTS = "adapter_model.bin"
INDEX = ".index.json"  # The suffix of the file that lists a sharded checkpoint's files
# In order of preference.
WEIGHT_FILES = WEIGHTS, PICKLED_WEIGHTS, WEIGHTS + INDEX, PICKLED_WEIGHTS + INDEX
SHARD = re.compile(r"\w[\w.-]{0,99}-\d{1,9}-of-\d{1,9}\.(safetensors|bin)")
NAMED_TEMPLATES = "additional_chat_templates"
# Optional tokenizer, chat template and generation files. An adapter's digest hashes them in this
# order, so add new names at the end.
TEXT_FILES = (
    "added_tokens.json", "chat_template.jinja", "chat_template.json", "generation_config.json",
    "merges.txt", "special_tokens_map.json", "tokenizer.json", "tokenizer.model",
    "tokenizer_config.json", "vocab.json", f"{NAMED_TEMPLATES}/default.jinja",
    f"{NAMED_TEMPLATES}/tool_use.jinja",
)  # fmt: skip
# The files that `pooler.py` reads.
POOLER_FILES = MODEL_CONFIG, MODULES, POOLING_CONFIG = (
    "config.json", "modules.json", "1_Pooling/config.json",
)  # fmt: skip
# By PEFT's `task_type`.
POOLING_TASKS: dict[str, Task] = {
    "SEQ_CLS": "classify", "TOKEN_CLS": "token_classify", "FEATURE_EXTRACTION": "embed",
}  # fmt: skip
HEAD_NAMES = SCORE, "classifier"
KNOWN_FILES = CONFIG, *WEIGHT_FILES, *TEXT_FILES, *POOLER_FILES


def adapter_files(folder: Path) -> list[Path]:
    """Return an adapter's config, weights, tokenizer and pooler files, in the order of its digest.

    Raises `FileNotFoundError` if there is no such folder, and `RefusedError` if the config or the
    weights are missing.
    """
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no adapter folder at {folder}")
    if not (folder / CONFIG).is_file():
        raise RefusedError(f"{folder} has no {CONFIG}{checkpoint_hint(folder)}")
    return [folder / CONFIG, *weight_files(folder), *text_files(folder), *pooler_files(folder)]


def weight_files(folder: Path) -> list[Path]:
    """Return the one weights file, or an index and then its shards. Raises `RefusedError`."""
    first = next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), None)
    if first is None:
        raise RefusedError(f"{folder} has no {WEIGHTS}")
    shards = [folder / name for name in shard_names(first)]
    if missing := [shard.name for shard in shards if not shard.is_file()]:
        raise RefusedError(f"{first.name} lists {missing[0]}, which is missing")
    return [first, *shards]


def text_files(folder: Path) -> list[Path]:
    return [folder / name for name in TEXT_FILES if (folder / name).is_file()]


def pooler_files(folder: Path) -> list[Path]:
    """Return those of `POOLER_FILES` that are part of the adapter.

    For one that generates they have no effect, and must not change its digest.
    """
    if not (found := [folder / name for name in POOLER_FILES if (folder / name).is_file()]):
        return []
    try:
        config = json.loads((folder / CONFIG).read_bytes())
        if config.get("task_type") is not None:
            return found if config["task_type"] in POOLING_TASKS else []
        saves_head = not set(config.get("modules_to_save") or ()).isdisjoint(HEAD_NAMES)
        return found if saves_head or folder / MODULES in found else []
    except (ValueError, AttributeError, TypeError, RecursionError):  # validation names the fault
        return []


def shard_names(weights: Path) -> list[str]:
    """Return the sorted file names that an index lists, or `[]` if `weights` is not an index.

    Raises `RefusedError` if the index is malformed or a name does not match `SHARD`.
    """
    if not weights.name.endswith(INDEX):
        return []
    try:
        names = sorted(set(json.loads(weights.read_bytes())["weight_map"].values()))
        if not (names and all(map(SHARD.fullmatch, names))):
            raise ValueError("shards must be named as adapter_model-00001-of-00002.safetensors is")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise RefusedError(f"{weights.name} is not an index of shards: {error!s:.200}") from error
    return names


def checkpoints(run: Path) -> list[str]:
    """Return the names of the adapter folders in a trainer's output folder, by their steps."""
    return sorted((path.parent.name for path in run.glob(f"*/{CONFIG}")), key=_by_step)


def checkpoint_hint(run: Path) -> str:
    """Suggest a checkpoint, for a user who passed a trainer's output folder as an adapter.

    Returns text to append to an error message, or "" if no subfolder holds an adapter.
    """
    if not (names := checkpoints(run)):
        return ""
    found = f"; name one of the {len(names)} adapter folders in it"
    for state in run / "trainer_state.json", run / names[-1] / "trainer_state.json":
        with suppress(OSError, ValueError, LookupError, TypeError):
            # The path was written on the training machine, so it may use either kind of slash.
            best = PureWindowsPath(json.loads(state.read_bytes())["best_model_checkpoint"]).name
            if best in names:
                return f"{found}, such as {best}, which trainer_state.json records as the best"
    return f"{found}, such as {names[-1]}"


def _by_step(name: str) -> tuple[int, str]:
    step = re.search(r"\d+$", name)
    return int(step[0]) if step else -1, name
