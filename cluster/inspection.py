"""The verdict on an adapter folder, the same at start-up and while serving."""

from pathlib import Path
from typing import Any

from cluster.tokenizer import Tokenizer
from lora.files import checked_digest, read_json, read_plan
from lora.packing import count_pages
from lora.refusal import RefusedError
from worker.blueprint import Blueprint
from worker.messages import Adapter, Capacity

LONGEST_NAME = 256


def check_name(name: str, model_name: str) -> None:
    if not (name.strip() and name.isprintable() and len(name) <= LONGEST_NAME):
        raise RefusedError(f"an adapter's name must be 1 to {LONGEST_NAME} printable characters")
    if name == model_name:
        raise RefusedError(f"{name!r} is the base model's name")


def inspect(folder: Path, blueprint: Blueprint, capacity: Capacity | None) -> Adapter:
    """Bind an adapter, see that it fits, and check its values. No base weight is read."""
    pages = count_pages(read_plan(folder, blueprint.layout.projections), blueprint.layout)
    if capacity and pages >= capacity.pages:
        raise RefusedError(
            f"it takes {pages * capacity.page_bytes:,} bytes on each rank, which leaves no room "
            f"for KV in an arena of {capacity.pages * capacity.page_bytes:,}; raise --cache-memory"
        )
    return Adapter(checked_digest(folder), str(folder), pages)


def check_text_files(folder: Path, tokenizer: Tokenizer) -> None:
    """Trainers save a tokenizer beside the adapter. Only a copy of the base's adds nothing."""

    def fields(name: str) -> dict[str, Any]:
        found = read_json(folder / name) if (folder / name).is_file() else {}
        return found if isinstance(found, dict) else {}

    added = fields("added_tokens.json")
    added |= {
        token["content"]: token["id"] for token in fields("tokenizer.json").get("added_tokens", ())
    }
    if new := [text for text, token in added.items() if tokenizer.vocabulary.get(text) != token]:
        raise RefusedError(f"its tokenizer adds {new[0]!r}, and added tokens are not supported")

    template = fields("tokenizer_config.json").get("chat_template")
    if (file := folder / "chat_template.jinja").is_file():
        template = file.read_text("utf-8-sig", "replace")
    if tokenizer.would_ignore(template):
        raise RefusedError(
            "its chat template differs from the base model's, and one template for each adapter is "
            "not supported; start the server with --chat-template, or remove it from the folder"
        )
