"""The compile cache on disk: folders named by a hash of all that shaped them. Any of it may be deleted at any time."""

import errno
import functools
import hashlib
import json
import os
import platform
import shutil
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from filelock import FileLock

from compile_engine.cache.eviction import LABEL, evict, size_limit
from compile_engine.cache.scratch import remove_abandoned, scratch_folder
from compile_engine.errors import CompileEngineError, first_line

BUILDER_THREAD = "cache of compile_engine"
_CHECKSUMS = "checksums.json"
Files = dict[str, bytes]


def digest(key: Any) -> str:
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]


@functools.cache
def source_digest(*folders: str) -> str:
    """A hash of our own source in the packages at `folders`, such as "ops" or "compiler"."""
    # Found by name, since an editable install keeps the root folders outside the package.
    roots = [Path(str(cast(Any, find_spec(f"compile_engine.{name}")).origin)).parent for name in folders]
    files = [path for root in roots for path in sorted(root.rglob("*")) if path.suffix in (".py", ".cpp", ".h")]
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in files)).hexdigest()


@functools.cache
def machine() -> list[str]:
    """What compiled code depends on: the CPU's features and torch's build."""
    import torch

    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    features = next((line for line in lines if line.startswith(("flags", "Features"))), platform.processor())
    capability = torch.backends.cpu.get_cpu_capability()
    return [platform.system(), platform.machine(), *platform.libc_ver(), features, torch.__version__, capability]


class Cache:
    """Each `load` has its own, and so gives each warning once. No state of the folder loses an entry."""

    def __init__(self) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "compile_engine"
        self.root = Path(os.environ.get("COMPILE_ENGINE_CACHE") or home).expanduser().absolute() / f"user-{os.getuid()}"
        self._limit = size_limit()
        self._warned: set[str] = set()

    @contextmanager
    def entry(self, kind: str, key: Any, build: Callable[[Path], None]) -> Iterator[Path]:
        """Yields a checked copy of the entry, which `build` fills on a miss.

        It is a copy because libraries get mapped from it: if someone later damaged the file, the process would crash.
        """
        folder = self.folder(kind, key)
        files = self._read(folder)
        if files is None:
            # Of two processes that miss at once, the second waits and then hits.
            with self.lock(folder):
                files = self._read(folder, warns=True) or self._store(folder, self._build(build))
        self.touch(folder)
        with ExitStack() as stack:
            yield self._copy(files, folder, stack)

    def read(self, kind: str, key: Any) -> Files | None:
        """None on a miss."""
        if files := self._read(folder := self.folder(kind, key)):
            self.touch(folder)
        return files

    def write(self, kind: str, key: Any, files: Files) -> None:
        """Replaces the entry."""
        self._store(self.folder(kind, key), files | {_CHECKSUMS: json.dumps(_checksums(files)).encode()})

    @contextmanager
    def replacing(self, kind: str, key: Any, label: str, size: int) -> Iterator[Path]:
        """Yields the folder of a large entry, which must check itself. Raises OSError if there is no room for it."""
        if size > min(self._limit, shutil.disk_usage(self._writable_root()).free // 2):
            raise OSError(errno.ENOSPC, "it would pass the cache's limit, or take half of the disk's free space")
        with self._new_entry(self.folder(kind, key)) as fresh:
            (fresh / LABEL).write_bytes(os.fsencode(label))
            yield fresh

    def has(self, kind: str, key: Any) -> bool:
        return self.trusted(self.folder(kind, key)) is not None

    def trusted(self, path: Path) -> Path | None:
        """The path, if it is there and nobody else could have written it."""
        with suppress(OSError):
            self._check_root()
            return path if path.exists() else None
        return None

    @property
    def is_writable(self) -> bool:
        with suppress(OSError):
            return os.access(self._writable_root(), os.W_OK)
        return False

    def touch(self, folder: Path) -> None:
        """A folder's time is that of its last use."""
        with suppress(OSError):
            os.utime(folder)

    def fill_soon(self, kind: str, key: Any, build: Callable[[Path], None]) -> None:
        """Builds a missing entry in another thread. If that fails, `entry` tries again and raises the error."""

        def fill() -> None:
            with suppress(Exception), self.entry(kind, key, build):
                pass

        if not self.has(kind, key) and self.is_writable:
            threading.Thread(target=fill, name=BUILDER_THREAD).start()

    def remove_stale_scratch(self) -> None:
        """The scratch folders of processes that were killed."""
        for place in (self.root, *_temporary_folder()):
            remove_abandoned(place)

    def folder(self, kind: str, key: Any) -> Path:
        return self.root / f"{kind}-{digest(key)}"

    def _check_root(self) -> None:
        """Code is loaded from it, so nobody else may write to it. An image's cache is often root's."""
        status = self.root.stat()
        if status.st_uid not in (os.getuid(), 0):
            raise PermissionError(errno.EACCES, "it is another user's")
        if status.st_mode & 0o022 and not os.statvfs(self.root).f_flag & os.ST_RDONLY:
            self.root.chmod(status.st_mode & 0o700)

    def _writable_root(self) -> Path:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._check_root()
        return self.root

    @contextmanager
    def lock(self, folder: Path) -> Iterator[None]:
        """Against other processes that would build the same entry."""
        with ExitStack() as stack:
            with suppress(OSError):  # then nothing can be stored either
                self._writable_root()
                stack.enter_context(FileLock(f"{folder}.lock"))
            yield

    def _read(self, folder: Path, warns: bool = False) -> Files | None:
        try:
            self._check_root()
            files = _files_in(folder)
        except OSError:  # which says nothing about the entry
            return None
        with suppress(KeyError, ValueError):
            if json.loads(files[_CHECKSUMS]) == _checksums(files):
                return files
        if warns and os.path.lexists(folder):
            self._warn("damaged", f"The compile cache at {self.root} is damaged, and is being rebuilt.")
        return None

    def _build(self, build: Callable[[Path], None]) -> Files:
        """In the temporary folder, if the cache is full or read-only, or is emptied meanwhile."""
        cause: BaseException | None = None
        for place in (self._writable_root, tempfile.gettempdir):
            try:
                with scratch_folder(Path(place())) as folder:
                    build(folder)
                    files = _files_in(folder)
                return files | {_CHECKSUMS: json.dumps(_checksums(files)).encode()}
            except OSError as error:
                cause = cause or error
        assert cause
        raise CompileEngineError(
            f"Cannot compile in the cache at {self.root}, or in the temporary folder: {first_line(cause)}. "
            "Free some space, or set COMPILE_ENGINE_CACHE to another folder."
        )

    def _store(self, folder: Path, files: Files) -> Files:
        try:
            with self._new_entry(folder) as fresh:
                _write(files, fresh)
        except OSError as error:
            problem = f"Cannot use the compile cache at {self.root.parent} for new entries ({error.strerror})"
            self._warn("unwritable", f"{problem}, so the next start will compile again.")
        return files

    @contextmanager
    def _new_entry(self, folder: Path) -> Iterator[Path]:
        """An old or damaged entry goes only when its replacement is whole."""
        with scratch_folder(self._writable_root()) as scratch:
            (fresh := scratch / "fresh").mkdir()
            yield fresh
            with suppress(FileNotFoundError):
                folder.rename(scratch / "old")
            try:
                fresh.rename(folder)
            except OSError as error:
                if error.errno != errno.ENOTEMPTY:  # or another process has just stored its own
                    raise
        evict(self.root, self._limit, spared=folder)

    def _copy(self, files: Files, folder: Path, stack: ExitStack) -> Path:
        """Outside the cache if possible, which may be emptied at any time. With no room anywhere, the entry itself."""
        for place in (*_temporary_folder(), self.root):
            with suppress(OSError), ExitStack() as attempt:
                if not os.statvfs(place).f_flag & getattr(os, "ST_NOEXEC", 0):
                    copy = _write(files, attempt.enter_context(scratch_folder(place)) / "copy")
                    stack.push(attempt.pop_all())
                    return copy
        if self._read(folder) != files:
            raise CompileEngineError(f"There is no room in the compile cache at {self.root}, or the temporary folder.")
        return folder

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(message, stacklevel=2)


def _temporary_folder() -> list[Path]:
    """Or none, if tempfile can write nowhere."""
    with suppress(OSError):
        return [Path(tempfile.gettempdir())]
    return []


def _files_in(folder: Path) -> Files:
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def _write(files: Files, folder: Path) -> Path:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def _checksums(files: Files) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items() if name != _CHECKSUMS}
