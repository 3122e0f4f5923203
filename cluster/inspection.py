"""The verdict on an adapter: the same for `check`, at start-up and while serving."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from threading import Lock

from cachetools import LRUCache

from cluster.state.storage import local_copy
from cluster.state.store import Manifest
from cluster.tokenizer import Tokenizer
from lora.bind import TensorInfo, bind
from lora.config import AdapterConfig
from lora.files import checked_digest, digest_of, open_tensors
from lora.folder import CONFIG, adapter_files
from lora.lowering import find_copies
from lora.mixture import check_plain, mixed_plan
from lora.placement import Placement
from lora.plan import LoadPlan
from lora.refusal import RefusedError
from worker.blueprint import Blueprint
from worker.checkpoint import Checkpoint
from worker.messages import Capacity

LONGEST_NAME = 256
REMEMBERED_SHAPES = 64
REMEMBERED_TOKENIZERS = 32

Header = tuple[tuple[str, TensorInfo], ...]


@dataclass(frozen=True)
class Fit:
    plan: LoadPlan
    pages: int  # on each rank


@dataclass(frozen=True)
class Verdict:
    digest: str
    fit: Fit
    manifest: Manifest


def check_name(name: str, model_name: str) -> None:
    if not (name.strip() and name.isprintable() and len(name) <= LONGEST_NAME):
        raise RefusedError(f"an adapter's name must be 1 to {LONGEST_NAME} printable characters")
    if name == model_name:
        raise RefusedError(f"{name!r} is the base model's name")


def check_room(pages: int, capacity: Capacity | None) -> None:
    if capacity and pages + capacity.state_pages >= capacity.pages:
        taken, arena = pages * capacity.page_bytes, capacity.pages * capacity.page_bytes
        raise RefusedError(
            f"it takes {taken:,} bytes on each rank, which leaves no room for KV in an arena "
            f"of {arena:,}; raise --cache-memory"
        )


class Inspector:
    """Most adapters of a catalogue share a few shapes and tokenizers, so both are remembered."""

    def __init__(self, blueprint: Blueprint, tokenizer: Tokenizer | None) -> None:
        self._blueprint, self._tokenizer = blueprint, tokenizer
        self._fit = lru_cache(REMEMBERED_SHAPES)(self._bind)
        self._tokenizers: LRUCache[str, Tokenizer] = LRUCache(REMEMBERED_TOKENIZERS)
        self._lock = Lock()

    def glance(self, folder: Path, capacity: Capacity | None) -> Fit:
        """Judge by the config and the tensors' shapes, with no value of adapter or base read.

        That cannot tell which saved tables only repeat the base model's. So it counts their pages
        as if none did, and judges the fit as if all did.
        """
        header = tuple(open_tensors(folder).header.items())
        config = (folder / CONFIG).read_bytes()
        fit = self._fit(config, header, None)
        tables = frozenset(terms.table for terms in fit.plan.terms.values() if terms.table)
        check_room((self._fit(config, header, tables) if tables else fit).pages, capacity)
        return fit

    def judge(self, folder: Path, capacity: Capacity | None) -> Verdict:
        tensors, config = open_tensors(folder), (folder / CONFIG).read_bytes()
        header, copies = tuple(tensors.header.items()), frozenset[str]()
        fit = self._fit(config, header, None)
        if any(terms.table or terms.token_rows for terms in fit.plan.terms.values()):
            copies = find_copies(fit.plan, tensors, self._blueprint.spec.surface, self._base)
            fit = self._fit(config, header, copies)
        check_room(fit.pages, capacity)
        digest, text = checked_digest(folder), adapter_files(folder)[2:]
        manifest = Manifest(
            tensors=dict(header),
            copies=copies,
            text_files=[file.name for file in text],
            text_digest=self.check_text(folder, fit.plan),
        )
        return Verdict(digest, fit, manifest)

    def recall(self, config: bytes, manifest: Manifest) -> Fit:
        """A stored adapter's fit. It is not stored, since it depends on the flags and release."""
        header = tuple((key, TensorInfo(*info)) for key, info in manifest.tensors.items())
        return self._fit(config, header, manifest.copies)

    def mixed_pages(self, named: list[tuple[str, LoadPlan]]) -> int:
        for name, plan in named:
            check_plain(name, plan, self._blueprint.spec.surface)
        return Placement(mixed_plan([plan for _, plan in named]), self._blueprint.layout).pages

    def check_text(self, folder: Path, plan: LoadPlan) -> str:
        """The digest of an adapter's tokenizer files, if it has any, once they are found sound."""
        if not (files := adapter_files(folder)[2:]) or self._tokenizer is None:
            return ""
        digest = digest_of(files)
        added = self.tokenizer(digest, str(folder), [file.name for file in files]).added
        if beyond := [text for text, token in added.items() if token >= plan.vocabulary]:
            raise RefusedError(
                f"its tokenizer adds {beyond[0]!r}, but its weights have no row for that token; "
                "save the adapter with save_embedding_layers=True"
            )
        return digest

    def known_tokenizer(self, text_digest: str) -> Tokenizer | None:
        with self._lock:
            return self._tokenizers.get(text_digest) if text_digest else self._tokenizer

    def tokenizer(self, text_digest: str, location: str, names: list[str]) -> Tokenizer:
        if own := self.known_tokenizer(text_digest):
            return own
        assert self._tokenizer is not None
        with local_copy(location, names) as folder:
            own = self._tokenizer.for_adapter(Path(folder))
        with self._lock:
            self._tokenizers[text_digest] = own
        return own

    def _bind(self, config: bytes, header: Header, copies: frozenset[str] | None) -> Fit:
        surface = self._blueprint.spec.surface
        plan = bind(surface, AdapterConfig.read(config), dict(header), copies)
        return Fit(plan, Placement(plan, self._blueprint.layout).pages)

    @cached_property
    def _base(self) -> Checkpoint:
        surface = self._blueprint.spec.surface
        return Checkpoint(self._blueprint.config.model, surface, (surface.embedding, surface.head))
