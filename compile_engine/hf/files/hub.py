"""This module finds a file of a model or an adapter.

On the Hub, a file is absent only if the Hub has said so.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub  # which imports its client only when that is used, as no local model needs

from compile_engine.errors import HubUnavailableError, first_line

_REPOSITORY_AND_QUANT = re.compile(r"[\w-][\w.-]*/[\w.-]+:[\w.-]+")


class PinnedHubId(str):
    """A PinnedHubId carries the revision that it was resolved to, so that all its files come from one commit."""

    revision: Any  # This is the Hub client's ResolvedRevision.

    @property
    def repository(self) -> str:
        """This is the id without a GGUF file's quantization."""
        return self.partition(":")[0]

    @property
    def commit(self) -> str:
        return self.revision.resolved

    @property
    def snapshot(self) -> Path:
        """This is the folder of the commit's files in the Hub's cache."""
        return cached_repository(self.repository) / "snapshots" / self.commit


def pin_hub_id(location: str, revision: str | None) -> PinnedHubId | None:
    """Resolves the revision to a commit.

    Returns None if it cannot be resolved, even from the cache.
    """
    pinned = PinnedHubId(location)
    try:
        pinned.revision = huggingface_hub.HfApi().resolve_revision(
            pinned.repository, revision=revision, local_files_only=huggingface_hub.is_offline_mode()
        )
    except Exception:
        # The Hub's client and its HTTP library raise many kinds. Reading a file will say which.
        return None
    return pinned


def revision_of(location: str, revision: str | None = None) -> str | None:
    """Returns the revision that `location` is pinned to, or else the given one."""
    return location.revision if isinstance(location, PinnedHubId) else revision


def cached_repository(repository: str) -> Path:
    return Path(huggingface_hub.constants.HF_HUB_CACHE, "--".join(["models", *repository.split("/")]))


def absolute(location: str) -> str:
    """Returns a location that is valid in another working folder. A Hub id stays as it is."""
    return os.path.abspath(location) if os.path.exists(location) else location


def is_gguf(location: str) -> bool:
    """Tells whether the location is a GGUF file or `repo:QUANT`.

    Such a file holds all of its model.
    """
    names_gguf = location.endswith(".gguf") or _REPOSITORY_AND_QUANT.fullmatch(location) is not None
    return names_gguf and not os.path.isdir(location)


def find_file(location: str, name: str, revision: str | None = None) -> Path | None:
    """Returns a file of a folder or of a Hub repository, or None if it has no such file.

    Raises OSError if there is no such repository, and HubUnavailableError in an outage.
    """
    if os.path.isdir(location) or is_gguf(location):
        file = Path(location, name)
        return file if file.is_file() else None
    return _find_on_hub(location, name, revision_of(location, revision))


def _find_on_hub(location: str, name: str, revision: str | None) -> Path | None:
    from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

    commit = getattr(revision, "resolved", None)
    try:
        # This is the file's path, or an object that stands for its known absence, or None.
        cached = huggingface_hub.try_to_load_from_cache(location, name, revision=commit or revision)
        if commit and cached is not None:  # A commit never changes.
            return Path(cached) if isinstance(cached, str) else None
        return Path(huggingface_hub.hf_hub_download(location, name, revision=revision))
    except GatedRepoError as error:
        raise HubUnavailableError(f"{location} is gated, so {name} cannot be read: {first_line(error)}") from None
    except (RepositoryNotFoundError, RevisionNotFoundError, HFValidationError) as error:
        raise OSError(f"{location} is neither a folder nor a repository on the Hub: {first_line(error)}") from None
    except Exception as error:  # The Hub's client and its HTTP library raise many kinds.
        cause = error.__cause__ or error
        marker = _absence_marker(location, name, commit or revision)
        if 404 in (_http_status(error), _http_status(cause)):
            if marker:
                _record_absence(marker)
            return None

        # The Hub is unavailable, so only what is known from earlier counts.
        if isinstance(cached, str):
            return Path(cached)
        was_absent = cached is not None or (marker is not None and marker.exists())
        if was_absent or _is_absent_from_cached_copy(location, name, revision):
            return None
        raise HubUnavailableError(
            f"Cannot get {name} of {location} from the Hub, or learn that there is none: {first_line(cause)} "
            "Try again, or set HF_HUB_OFFLINE=1 to take the cached copy as complete."
        ) from None


def _http_status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _absence_marker(location: str, name: str, revision: str | None) -> Path | None:
    """Returns the path of our own record that a commit lacks a file, or None if the commit is not cached.

    Mirrors answer 404 without the Hub's headers, and its client then keeps no record.
    Ours is for outages.
    """
    repository = cached_repository(location)
    with suppress(OSError):
        reference = repository / "refs" / (revision or "main")
        commit = reference.read_text() if reference.is_file() else str(revision)
        if (repository / "snapshots" / commit).is_dir():
            return repository / ".compile_engine_absent" / commit / name
    return None


def _record_absence(marker: Path) -> None:
    with suppress(OSError):
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def _is_absent_from_cached_copy(location: str, name: str, revision: str | None) -> bool:
    """Goes by the listing that a download of the whole repository leaves.

    Without a listing, offline mode vouches that the copy is complete.
    """
    try:
        return all(file.path != name for file in huggingface_hub.get_cached_repo_tree(location, revision=revision))
    except Exception:
        return huggingface_hub.is_offline_mode()
