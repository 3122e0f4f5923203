"""Adapter validation, shared by `polyrank check`, start-up and loads at run time.

In this module a "table" is an embedding or LM head matrix that is saved in an adapter. PEFT often
saves these unchanged, and such a copy of the base model's rows need not be loaded.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from threading import Lock

from cachetools import LRUCache

from cluster.state.storage import local_copy
from cluster.state.store import DamagedError, Manifest, digest_in
from cluster.text.tokenizer import Tokenizer
from lora.checkpoint.bind.claims import TensorInfo
from lora.checkpoint.digest import digest_of, is_intact
from lora.checkpoint.files import checked_digest, open_tensors
from lora.checkpoint.folder import CONFIG, MODEL_CONFIG, pooler_files, text_files
from lora.checkpoint.mixture import check_plain, mixed_plan
from lora.checkpoint.plan import LoadPlan
from lora.checkpoint.pooler import Pooler
from lora.checkpoint.refusal import RefusedError
from lora.checkpoint.update_values import find_unchanged_tables, tables_digest
from lora.memory.page_plan import HashableHeader, PagePlan, plan_pages
from worker.messages import Capacity
from worker.rank_plan import RankPlan
from worker.weights.checkpoint import Checkpoint

LONGEST_NAME = 256  # characters
CACHED_SHAPES = 64  # the size of the LRU cache of fits, by config and tensor shapes
CACHED_TOKENIZERS = 32  # the size of the LRU cache of adapters' tokenizers


@dataclass(frozen=True)
class AdapterFit:
    """How a valid adapter loads under this service's model and settings."""

    plan: LoadPlan
    pages: int  # arena pages on each rank
    copies: frozenset[str]  # tensor keys of the tables that only repeat the base model's rows
    notices: tuple[str, ...]  # warnings for the user, from the config and the tensors

    @property
    def changes_tables(self) -> bool:
        """Whether the adapter saves a whole table, or rows of one for some tokens."""
        return any(update.table or update.token_rows for update in self.plan.updates.values())


@dataclass(frozen=True)
class ValidationResult:
    """The result of fully validating an adapter, with what is needed to store it."""

    digest: str
    fit: AdapterFit
    manifest: Manifest
    notices: tuple[str, ...]  # the fit's warnings, and those about the tokenizer files


def check_name(name: str, model_name: str) -> None:
    """Raise `RefusedError` if `name` cannot name an adapter of the base model `model_name`."""
    if not (name.strip() and name.isprintable() and len(name) <= LONGEST_NAME):
        raise RefusedError(f"an adapter's name must be 1 to {LONGEST_NAME} printable characters")
    if name == model_name:
        raise RefusedError(f"{name!r} is the base model's name")
    if name.startswith(f"{model_name}:"):
        meant = name.removeprefix(f"{model_name}:")
        raise RefusedError(f"in a request {name!r} means {meant!r}, so it cannot be a name")


def check_room(pages: int, capacity: Capacity | None) -> None:
    """Raise `RefusedError` if an adapter of `pages` leaves no arena page for the KV cache.

    With no `capacity`, the arena's size is unknown and nothing is checked.
    """
    if capacity and pages + capacity.sequence_pages(1) > capacity.pages:
        taken, arena = pages * capacity.page_bytes, capacity.pages * capacity.page_bytes
        raise RefusedError(
            f"it takes {taken:,} bytes on each rank, which leaves no room for KV in an arena "
            f"of {arena:,}; raise --cache-memory"
        )


class AdapterValidator:
    """Validates adapters against one base model. Thread-safe; its methods block on file I/O.

    An invalid adapter raises `RefusedError`. Most adapters share a few shapes and tokenizers, so
    both are cached.
    """

    def __init__(
        self, rank_plan: RankPlan, tokenizer: Tokenizer | None, model_names: Iterable[str] = ()
    ) -> None:
        """`model_names` are the base model's names, besides the path or hub id in `rank_plan`.

        `tokenizer` is the base model's. Without it, adapters' tokenizer files are not checked.
        """
        self._rank_plan, self._tokenizer = rank_plan, tokenizer
        self._model_names = [*model_names, rank_plan.config.model]
        self._fit, self._base = lru_cache(CACHED_SHAPES)(self._bind), cache(self._open_base)
        self._tokenizers: LRUCache[str, Tokenizer] = LRUCache(CACHED_TOKENIZERS)
        self._lock = Lock()

    def validate_shapes(self, folder: Path, capacity: Capacity | None) -> AdapterFit:
        """A quick check of the config and the tensors' shapes, which reads no tensor values.

        Without values it is unknown which saved tables only repeat the base model's. The returned
        page count assumes that none do, and the check against `capacity` assumes that all do.
        """
        header = tuple(open_tensors(folder).header.items())
        config = (folder / CONFIG).read_bytes()
        fit = self._fit(config, header, None)
        tables = frozenset(update.table for update in fit.plan.updates.values() if update.table)
        check_room((self._fit(config, header, tables) if tables else fit).pages, capacity)
        return fit

    def validate(self, folder: Path, capacity: Capacity | None) -> ValidationResult:
        """The full check, which also reads the tensors' values and computes the digest."""
        header, config = open_tensors(folder).header, (folder / CONFIG).read_bytes()
        fit = self._fit(config, tuple(header.items()), None)
        if fit.changes_tables:
            copies = self._find_unchanged_tables(folder, fit.plan)
            fit = self._fit(config, tuple(header.items()), copies)
        check_room(fit.pages, capacity)
        digest, files = checked_digest(folder), text_files(folder)
        manifest = Manifest(
            tensors=dict(header),
            copies=fit.copies,
            text_files=[str(file.relative_to(folder)) for file in files],
            text_digest=digest_of(files) if files else "",
            tables_digest=self._base()[1] if fit.changes_tables else "",
            config_digest=hashlib.sha256(config).hexdigest(),
            pooler_files=[str(file.relative_to(folder)) for file in pooler_files(folder)],
        )
        return ValidationResult(digest, fit, manifest, self.notices(folder, fit))

    def fit_stored(self, config: bytes, manifest: Manifest, location: str) -> AdapterFit:
        """The fit of the stored adapter at `location`, from its config and manifest.

        A fit is computed again and never stored, because it depends on the flags and the release.
        Raises `DamagedError` if the files have to be read and do not match their digest.
        """
        header = tuple((key, TensorInfo(*info)) for key, info in manifest.tensors.items())
        fit = self._fit(config, header, None)
        if not fit.changes_tables:
            return fit
        if manifest.tables_digest == self._base()[1]:
            return self._fit(config, header, manifest.copies)
        # The manifest's `copies` were not found against this model's tables, so find them again.
        # Models that share a state dir are only known to agree in a sample of their weights.
        with local_copy(location) as folder:
            if not is_intact(Path(folder), digest_in(location.rpartition("/")[2])):
                raise DamagedError(location)
            return self._fit(config, header, self._find_unchanged_tables(Path(folder), fit.plan))

    def mixed_pages(self, named: list[tuple[str, LoadPlan]]) -> int:
        """The pages of a mixture of these named plans. Refuses a part that cannot be mixed."""
        for name, plan in named:
            check_plain(name, plan, self._rank_plan.spec.lora_targets)
        return PagePlan(mixed_plan([plan for _, plan in named]), self._rank_plan.layout).pages

    def notices(self, folder: Path, fit: AdapterFit) -> tuple[str, ...]:
        """All warnings about an adapter. Refuses it if its other files are unusable."""
        if pooler_files(folder):
            Pooler().with_files(folder)
        if self._tokenizer is None:
            return fit.notices
        digest = digest_of(files) if (files := text_files(folder)) else ""
        tokenizer = self.known_tokenizer(digest) or self._load_tokenizer(digest, folder)
        notices = [*fit.notices, *tokenizer.notices, *self._token_notices(tokenizer, fit.plan)]
        may_differ = fit.plan.task == "classify" and not (folder / MODEL_CONFIG).is_file()
        if may_differ and tokenizer.pads_with_eos not in (None, self._rank_plan.spec.pad_token_id):
            notices.append(
                "its tokenizer pads with EOS, and the model's config does not; if its trainer "
                f"scored the token before a final EOS, add a {MODEL_CONFIG} with that pad_token_id"
            )
        return tuple(notices)

    def known_tokenizer(self, text_digest: str) -> Tokenizer | None:
        """A cached tokenizer or `None`, with no I/O. An empty digest gives the base model's."""
        with self._lock:
            return self._tokenizers.get(text_digest) if text_digest else self._tokenizer

    def tokenizer(self, text_digest: str, location: str, names: list[str]) -> Tokenizer:
        """The tokenizer of the stored adapter at `location`, whose tokenizer files are `names`.

        Raises `DamagedError` if those files do not match `text_digest`.
        """
        if tokenizer := self.known_tokenizer(text_digest):
            return tokenizer
        with local_copy(location, names) as folder:
            if digest_of(text_files(Path(folder))) != text_digest:
                raise DamagedError(location)
            return self._load_tokenizer(text_digest, Path(folder))

    def _load_tokenizer(self, text_digest: str, folder: Path) -> Tokenizer:
        assert self._tokenizer is not None
        tokenizer = self._tokenizer.for_adapter(folder)
        with self._lock:
            self._tokenizers[text_digest] = tokenizer
        return tokenizer

    def _token_notices(self, tokenizer: Tokenizer, plan: LoadPlan) -> Iterator[str]:
        """Warn if the tokenizer and the weights disagree about added tokens."""
        if rowless := [text for text, token in tokenizer.added.items() if token >= plan.vocabulary]:
            yield (
                f"its tokenizer adds {rowless[0]!r:.80}, but its weights have no row for that "
                "token, so a prompt that holds it is refused; if it was trained, save the adapter "
                "with save_embedding_layers=True"
            )
        is_resized = plan.vocabulary != self._rank_plan.spec.vocabulary.width
        trained = (token for update in plan.updates.values() for token in update.tokens)
        highest = max([*trained, plan.vocabulary - 1 if is_resized else 0])
        if highest >= tokenizer.size and not tokenizer.added:
            yield (
                f"its weights have rows for tokens up to {highest}, but its tokenizer files are "
                "missing or add none, so those tokens decode to nothing; load the whole folder"
            )

    def _bind(
        self, config: bytes, header: HashableHeader, copies: frozenset[str] | None
    ) -> AdapterFit:
        """Compute a fit from the config and the tensors' shapes. `_fit` is the cached form."""
        page_plan, notices = plan_pages(config, header, copies, self._rank_plan.layout), []
        plan, named = page_plan.plan, page_plan.plan.base_model
        if named and _short_name(named) not in map(_short_name, self._model_names):
            notices.append(
                f"it names {named!r:.200} as its base, and this model is "
                f"{self._model_names[0]!r}; on other weights it will answer differently"
            )
        return AdapterFit(plan, page_plan.pages, copies or frozenset(), (*notices, *plan.notices))

    def _find_unchanged_tables(self, folder: Path, plan: LoadPlan) -> frozenset[str]:
        lora_targets = self._rank_plan.spec.lora_targets
        try:
            return find_unchanged_tables(plan, open_tensors(folder), lora_targets, self._base()[0])
        except ValueError as error:  # such as a base file that was overwritten
            raise RefusedError(str(error)) from error

    def _open_base(self) -> tuple[Checkpoint, str]:
        """Open the base model's embedding and head, and hash them. `_base` caches this."""
        lora_targets = self._rank_plan.spec.lora_targets
        prefixes = lora_targets.embedding, lora_targets.head
        base = Checkpoint(self._rank_plan.config.model, self._rank_plan.spec, prefixes)
        return base, tables_digest(lora_targets, base)


def _short_name(model: str) -> str:
    """A model's name without its owner, folder or revision, which vary with where it came from."""
    path = re.sub(r"[/\\]snapshots[/\\]\w+|@\w+$", "", model.rstrip("/\\"))
    return re.split(r"[/\\]|--", path)[-1].casefold()
