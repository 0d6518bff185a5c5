"""This module reads an adapter from one version of its files, which a trainer may be replacing."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from compile_engine.errors import AdapterError
from compile_engine.hf.files.versions import FilesChangedError, FileVersions, pin_files, read_one_version
from compile_engine.hf.pinned_model import is_location

T = TypeVar("T")


def pin_adapter(source: Any) -> FileVersions | None:
    """Returns the versions of the adapter's files, or None if it is in memory or cannot be found."""
    if not is_location(source):
        return None
    location = os.path.expanduser(source)
    may_be_hub_id = location.count("/") == 1
    if may_be_hub_id or os.path.exists(location):
        return pin_files(location)
    return None


def read_adapter(source: Any, read: Callable[[Any], T]) -> T:
    """Calls `read` with a location that has one version of the source's files, or with a source that has no files.

    A caller that has pinned the source itself gets FilesChangedError, and any other an AdapterError.
    """
    if isinstance(source, FileVersions):
        return _read(read, source)
    files = pin_adapter(source)
    if files is None:
        return read(source)
    try:
        return read_one_version(files, partial(_read, read))
    except FilesChangedError as error:
        raise AdapterError(str(error)) from None


def source_name(source: Any) -> str | None:
    """Returns the location as the user typed it, or None if the source is no location."""
    if isinstance(source, FileVersions):
        return source.name
    if is_location(source):
        return os.path.expanduser(source)
    return None


def _read(read: Callable[[Any], T], files: FileVersions) -> T:
    with files.opened() as location:
        return read(location)
