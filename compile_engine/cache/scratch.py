"""Folders to compile in. Each is locked while in use, so that those of a killed process can be told and removed."""

import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "scratch-compile_engine-"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_BUILD_BYTES = 32 << 20  # a compiler that fails deletes what it had written, so the disk is then not quite full


@contextmanager
def scratch_folder(place: Path) -> Iterator[Path]:
    """A compiler's error becomes an OSError if the folder is to blame."""
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=place))
    try:
        with _locked(folder):
            yield folder
    except Exception as error:
        codes = [code for code in _NO_ROOM if os.strerror(code) in str(error)]
        if shutil.disk_usage(folder).free < _BUILD_BYTES and not isinstance(error, OSError):  # raises if it is gone
            codes.append(errno.ENOSPC)
        if codes:
            raise OSError(codes[0], os.strerror(codes[0])) from error
        raise
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned(place: Path) -> None:
    with suppress(OSError):
        for folder in place.glob(f"{_PREFIX}*"):
            with suppress(OSError):
                if folder.lstat().st_uid == os.getuid() and any(folder.iterdir()):  # a new one is not locked yet
                    with _locked(folder, needed=True):
                        shutil.rmtree(folder)


@contextmanager
def _locked(folder: Path, needed: bool = False) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(*() if needed else (OSError,)):  # NFS cannot lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
