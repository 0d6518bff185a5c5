"""Finds a file of a model or an adapter. On the Hub, a file is absent only if the Hub has said so."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import (
    HfApi,
    constants,
    get_cached_repo_tree,
    hf_hub_download,
    is_offline_mode,
    try_to_load_from_cache,
)
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

from compile_engine.errors import HubUnavailableError, first_line


class PinnedHubId(str):
    """A Hub id that carries the revision which it was resolved to, so that all its files come from one commit."""

    revision: Any  # the Hub client's ResolvedRevision

    @property
    def commit(self) -> str:
        return self.revision.resolved

    @property
    def snapshot(self) -> Path:
        """The folder of the commit's files in the Hub's cache."""
        return cached_repository(self.partition(":")[0]) / "snapshots" / self.commit


def pin_hub_id(location: str, revision: str | None) -> PinnedHubId | None:
    """Returns None if the revision cannot be resolved, even from the cache."""
    pinned = PinnedHubId(location)
    repository = location.partition(":")[0]  # without a GGUF file's quantization
    try:
        pinned.revision = HfApi().resolve_revision(repository, revision=revision, local_files_only=is_offline_mode())
    except Exception:  # the Hub's client and its HTTP library raise many kinds, and reading a file will say which
        return None
    return pinned


def revision_of(location: str, revision: str | None = None) -> str | None:
    """Returns the revision that `location` is pinned to, or else the given one."""
    return location.revision if isinstance(location, PinnedHubId) else revision


def cached_repository(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE, "--".join(["models", *repository.split("/")]))


def is_gguf(location: str) -> bool:
    """A file, or `repo:QUANT`. It holds all of its model."""
    is_named = location.endswith(".gguf") or re.fullmatch(r"[\w-][\w.-]*/[\w.-]+:[\w.-]+", location)
    return bool(is_named) and not os.path.isdir(location)


def find_file(location: str, name: str, revision: str | None = None) -> Path | None:
    """In a folder or on the Hub. Raises OSError without such a repository, and HubUnavailableError in an outage."""
    if os.path.isdir(location) or is_gguf(location):
        return Path(location, name) if Path(location, name).is_file() else None
    revision = revision_of(location, revision)
    commit = getattr(revision, "resolved", None)
    try:
        cached = try_to_load_from_cache(location, name, revision=commit or revision)
        if commit and cached is not None:  # a commit never changes
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(location, name, revision=revision))
    except GatedRepoError as error:
        raise HubUnavailableError(f"{location} is gated, so {name} cannot be read: {first_line(error)}") from None
    except (RepositoryNotFoundError, RevisionNotFoundError, HFValidationError) as error:
        raise OSError(f"{location} is neither a folder nor a repository on the Hub: {first_line(error)}") from None
    except Exception as error:  # the Hub's client and its HTTP library raise many kinds
        cause = error.__cause__ or error
        marker = _absence_marker(location, name, commit or revision)
        if 404 in (_status(error), _status(cause)):
            if marker:
                with suppress(OSError):
                    marker.parent.mkdir(parents=True, exist_ok=True)
                    marker.touch()
            return None
        if isinstance(cached, str):
            return Path(cached)
        if cached is not None or (marker and marker.exists()) or _absent_from_copy(location, name, revision):
            return None
        raise HubUnavailableError(
            f"Cannot get {name} of {location} from the Hub, or learn that there is none: {first_line(cause)} "
            "Try again, or set HF_HUB_OFFLINE=1 to take the cached copy as complete."
        ) from None


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _absence_marker(location: str, name: str, revision: str | None) -> Path | None:
    """Mirrors answer 404 without the Hub's headers, and its client then keeps no record. This one is for outages."""
    repository = cached_repository(location)
    with suppress(OSError):
        reference = repository / "refs" / (revision or "main")
        commit = reference.read_text() if reference.is_file() else str(revision)
        if (repository / "snapshots" / commit).is_dir():
            return repository / ".compile_engine_absent" / commit / name
    return None


def _absent_from_copy(location: str, name: str, revision: str | None) -> bool:
    """By the listing that a download of the whole repository leaves. Without one, offline mode vouches for the copy."""
    try:
        return all(file.path != name for file in get_cached_repo_tree(location, revision=revision))
    except Exception:
        return is_offline_mode()


def absolute(location: str) -> str:
    """For another working folder. A Hub id stays as it is."""
    return os.path.abspath(location) if os.path.exists(location) else location
