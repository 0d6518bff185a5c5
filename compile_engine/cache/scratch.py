"""A scratch folder is a place to compile in.

It is locked while in use, so those of a killed process can be told.
"""

import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "scratch-compile_engine-"
_NO_ROOM_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
# A compiler that fails deletes what it had written, so a disk with fewer free bytes than this
# counts as full.
_MIN_FREE_BYTES = 32 << 20


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yields a new folder, and removes it afterwards.

    A compiler's error becomes an OSError if the disk is to blame.
    """
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    try:
        with _opened(folder) as descriptor:
            with suppress(OSError):  # NFS cannot lock a folder
                _lock(descriptor)
            yield folder
    except Exception as error:
        if code := _no_room_errno(error, folder):
            raise OSError(code, os.strerror(code)) from error
        raise
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned(parent: Path) -> None:
    """Removes this user's scratch folders that no process has locked."""
    with suppress(OSError):
        for folder in parent.glob(f"{_PREFIX}*"):
            with suppress(OSError):
                _remove_if_abandoned(folder)


def _remove_if_abandoned(folder: Path) -> None:
    if folder.lstat().st_uid != os.getuid():
        return
    if not any(folder.iterdir()):  # it may be new, and not locked yet
        return
    with _opened(folder) as descriptor:
        _lock(descriptor)
        shutil.rmtree(folder)


def _no_room_errno(error: Exception, folder: Path) -> int | None:
    """Returns the errno that says why `folder` had no room, if that explains `error`."""
    free_bytes = shutil.disk_usage(folder).free  # which raises an OSError if the folder has been removed
    for code in _NO_ROOM_ERRNOS:
        if os.strerror(code) in str(error):
            return code
    if free_bytes < _MIN_FREE_BYTES and not isinstance(error, OSError):
        return errno.ENOSPC
    return None


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _lock(descriptor: int) -> None:
    """Takes a lock that lasts until the descriptor is closed. Raises OSError if another has it."""
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
