"""Files of a Hugging Face hub repository, all from one commit."""

import re
from pathlib import Path
from typing import ClassVar

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

COMMIT = re.compile(r"[0-9a-f]{40}")


class HubError(OSError):
    """A hub request failed, so a file was not delivered and it is unknown whether it exists."""


class Snapshot:
    """A folder of a hub repository, pinned to one commit. Its files are downloaded on demand.

    The constructor downloads the file `marker`, which resolves `revision` to a commit. It raises
    `FileNotFoundError` if the repository, the revision or that file does not exist.
    """

    # `--download-dir`, in the process that read the flags. `None` leaves it to `HF_HUB_CACHE`.
    cache_dir: ClassVar[Path | None] = None

    def __init__(self, repository: str, revision: str, marker: str, subfolder: str = "") -> None:
        self.repository, self._revision, self._subfolder = repository, revision, Path(subfolder)
        if (path := self.fetch(marker)) is None:
            raise FileNotFoundError(f"{repository} has no {self._subfolder / marker}")
        self.folder = path.parent
        # The hub cache names each snapshot's folder after its commit.
        self._revision = path.parents[len(self._subfolder.parts)].name

    @property
    def pinned_id(self) -> str:
        return f"{self.repository}@{self._revision}"

    def fetch(self, name: str) -> Path | None:
        """Download a file unless it is cached, and return its path, or `None` if it does not exist.

        Raises `FileNotFoundError` for an unknown repository or revision, and otherwise `HubError`.
        """
        place = self.repository, (self._subfolder / name).as_posix()
        if COMMIT.fullmatch(self._revision):  # a commit never changes, so the cache cannot be stale
            known = try_to_load_from_cache(*place, self.cache_dir, revision=self._revision)
            if known is not None:
                return Path(known) if isinstance(known, str) else None
        try:
            return Path(hf_hub_download(*place, revision=self._revision, cache_dir=self.cache_dir))
        except Exception as error:  # huggingface_hub also raises its HTTP library's errors
            return self._absent_or_raise(place[1], error)

    def _absent_or_raise(self, name: str, error: Exception) -> Path | None:
        """Return `None` if `error` means that the file does not exist, and raise otherwise."""
        unanswered = isinstance(error, LocalEntryNotFoundError)
        cause = (unanswered and error.__cause__) or error
        if isinstance(error, RevisionNotFoundError):
            raise FileNotFoundError(
                f"{self.repository} has no revision {self._revision}"
            ) from error
        if isinstance(error, RepositoryNotFoundError | GatedRepoError):
            raise FileNotFoundError(
                f"the hub has no {self.repository}, or it needs an HF_TOKEN with access"
            ) from error
        # A mirror's 404 may lack the header that tells huggingface_hub what is missing.
        is_404 = isinstance(cause, HfHubHTTPError) and cause.response.status_code == 404
        if is_404 or (unanswered and constants.HF_HUB_OFFLINE):
            return None
        remedy = "; to use only what is cached, set HF_HUB_OFFLINE=1" * unanswered
        raise HubError(
            f"{name} could not be fetched from {self.repository}: {type(cause).__name__}: "
            f"{' '.join(str(cause).split()):.300}{remedy}"
        ) from error
