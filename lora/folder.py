"""Which files of a folder make up a PEFT adapter."""

from pathlib import Path

from lora.refusal import RefusedError

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PICKLED_WEIGHTS = "adapter_model.bin"
TEXT_FILES = (
    "added_tokens.json", "chat_template.jinja", "chat_template.json", "generation_config.json",
    "merges.txt", "special_tokens_map.json", "tokenizer.json", "tokenizer.model",
    "tokenizer_config.json", "vocab.json",
)  # fmt: skip
KNOWN_FILES = CONFIG, WEIGHTS, PICKLED_WEIGHTS, *TEXT_FILES


def adapter_files(folder: Path) -> list[Path]:
    """The files that define the adapter in a folder: its config, its weights, and any tokenizer."""
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no adapter folder at {folder}")
    if not (folder / CONFIG).is_file():
        inside = sorted(path.parent.name for path in folder.glob(f"*/{CONFIG}"))
        hint = f"; name one of the folders in it, such as {inside[-1]}" if inside else ""
        raise RefusedError(f"{folder} has no {CONFIG}{hint}")
    weights = [path for path in (folder / WEIGHTS, folder / PICKLED_WEIGHTS) if path.is_file()]
    if not weights:
        raise RefusedError(f"{folder} has no {WEIGHTS}")
    text = [folder / name for name in TEXT_FILES if (folder / name).is_file()]
    return [folder / CONFIG, weights[0], *text]
