"""The compile cache has a folder for each entry, named by a hash of all that shaped it.

Any of it may be deleted at any time.
"""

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
from typing import Any

from filelock import FileLock

from compile_engine.cache.eviction import LABEL, evict, size_limit
from compile_engine.cache.scratch import remove_abandoned, scratch_folder
from compile_engine.errors import CompileEngineError, first_line

BUILDER_THREAD = "cache of compile_engine"
_CHECKSUMS = "checksums.json"
_SOURCE_SUFFIXES = (".py", ".cpp", ".h")
_SPARE_CORES = threading.Semaphore(max((os.cpu_count() or 1) - 1, 1))

Files = dict[str, bytes]  # an entry's content, by each file's path within the entry
Builder = Callable[[Path], None]  # writes an entry's files into an empty folder


def digest(key: Any) -> str:
    """Hashes anything that JSON can hold."""
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]


@functools.cache
def source_digest(*names: str) -> str:
    """Hashes our own source in the named packages and top-level modules, such as "ops" or "config"."""
    contents = [file.read_bytes() for name in names for file in _source_files(name)]
    return hashlib.sha256(b"\0".join(contents)).hexdigest()


def _source_files(name: str) -> list[Path]:
    # A package is found by its name, since an editable install keeps the root folders outside ours.
    spec = find_spec(f"compile_engine.{name}")
    assert spec and spec.origin, f"compile_engine.{name} does not exist"
    origin = Path(spec.origin)
    if spec.submodule_search_locations is None:
        return [origin]
    return [file for file in sorted(origin.parent.rglob("*")) if file.suffix in _SOURCE_SUFFIXES]


@functools.cache
def machine() -> list[str]:
    """Lists what compiled code depends on: the system, the CPU's features and torch's build."""
    import torch

    return [
        platform.system(),
        platform.machine(),
        *platform.libc_ver(),
        _cpu_features(),
        torch.__version__,
        torch.backends.cpu.get_cpu_capability(),
    ]


def _cpu_features() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        for line in cpuinfo.read_text().splitlines():
            if line.startswith(("flags", "Features")):
                return line
    return platform.processor()


class Cache:
    """A cache reads and writes the entries.

    Whatever state its folder is in, a caller gets the entry that it asks for.

    Each `load` has a cache object of its own, and so gives each warning once.
    """

    def __init__(self) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "compile_engine"
        shared_folder = Path(os.environ.get("COMPILE_ENGINE_CACHE") or default)
        self.root = shared_folder.expanduser().absolute() / f"user-{os.getuid()}"
        self._limit_bytes = size_limit()
        self._warned_of: set[str] = set()

    def folder(self, kind: str, key: Any) -> Path:
        return self.root / f"{kind}-{digest(key)}"

    def has(self, kind: str, key: Any) -> bool:
        return self.trusted(self.folder(kind, key)) is not None

    def trusted(self, path: Path) -> Path | None:
        """Returns `path` if it is there and nobody else could have written it, or else None."""
        with suppress(OSError):
            self._check_root()
            if path.exists():
                return path
        return None

    @property
    def is_writable(self) -> bool:
        try:
            return os.access(self._writable_root(), os.W_OK)
        except OSError:
            return False

    @contextmanager
    def entry(self, kind: str, key: Any, build: Builder) -> Iterator[Path]:
        """Yields a checked copy of the entry, which `build` fills on a miss.

        It is a copy because libraries get mapped from it: if someone later damaged the file, the
        process would crash.
        """
        folder = self.folder(kind, key)
        files = self._read_checked(folder)
        if files is None:
            # Of two processes that miss at once, the second waits and then hits.
            with self.lock(folder):
                files = self._read_checked(folder, warns=True)
                if files is None:
                    files = self._build(build)
                    self._store(folder, files)
        self.touch(folder)
        with ExitStack() as stack:
            yield self._copy(files, folder, stack)

    def fill_soon(self, kind: str, key: Any, build: Builder) -> None:
        """Builds a missing entry in another thread. Such threads take turns, and leave one core to the caller.

        If that fails, `entry` tries again and raises the error.
        """

        def fill() -> None:
            with _SPARE_CORES, suppress(Exception), self.entry(kind, key, build):
                pass

        if not self.has(kind, key) and self.is_writable:
            threading.Thread(target=fill, name=BUILDER_THREAD).start()

    def read(self, kind: str, key: Any) -> Files | None:
        """Returns the entry's files, or None on a miss."""
        folder = self.folder(kind, key)
        files = self._read_checked(folder)
        if files:
            self.touch(folder)
        return files

    def write(self, kind: str, key: Any, files: Files) -> None:
        """Stores an entry, in the place of any earlier one."""
        self._store(self.folder(kind, key), _with_checksums(files))

    @contextmanager
    def replacing(self, kind: str, key: Any, label: str, nbytes: int) -> Iterator[Path]:
        """Yields the folder for a large entry, which must check itself.

        Raises OSError if there is no room for it.
        """
        free_bytes = shutil.disk_usage(self._writable_root()).free
        if nbytes > min(self._limit_bytes, free_bytes // 2):
            raise OSError(errno.ENOSPC, "it would pass the cache's limit, or take half of the disk's free space")
        with self._new_entry(self.folder(kind, key)) as fresh:
            (fresh / LABEL).write_bytes(os.fsencode(label))
            yield fresh

    @contextmanager
    def lock(self, folder: Path) -> Iterator[None]:
        """Keeps other processes from building the same entry meanwhile."""
        with ExitStack() as stack:
            with suppress(OSError):  # then nothing can be stored either
                self._writable_root()
                stack.enter_context(FileLock(f"{folder}.lock"))
            yield

    def touch(self, folder: Path) -> None:
        """Notes a use of the entry. Eviction goes by the folder's time."""
        with suppress(OSError):
            os.utime(folder)

    def remove_stale_scratch(self) -> None:
        """Removes the scratch folders of processes that were killed."""
        for parent in (self.root, *_temporary_folders()):
            remove_abandoned(parent)

    def _check_root(self) -> None:
        """Makes sure that no other user can write to the root, since code is loaded from it."""
        status = self.root.stat()
        if status.st_uid not in (os.getuid(), 0):  # a cache that was built into an image is often root's
            raise PermissionError(errno.EACCES, "it is another user's")
        others_may_write = status.st_mode & 0o022
        if others_may_write and not os.statvfs(self.root).f_flag & os.ST_RDONLY:
            self.root.chmod(status.st_mode & 0o700)

    def _writable_root(self) -> Path:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._check_root()
        return self.root

    def _read_checked(self, folder: Path, warns: bool = False) -> Files | None:
        """Returns None if the entry is missing or damaged."""
        try:
            self._check_root()
            files = _files_in(folder)
        except OSError:  # which says nothing about the entry
            return None
        with suppress(KeyError, ValueError):
            if json.loads(files[_CHECKSUMS]) == _checksums(files):
                return files
        if warns and os.path.lexists(folder):
            self._warn_once("damaged", f"The compile cache at {self.root} is damaged, and is being rebuilt.")
        return None

    def _build(self, build: Builder) -> Files:
        """Builds in the cache, or in the temporary folder if the cache is full, read-only or emptied meanwhile."""
        problems = []
        for find_parent in (self._writable_root, tempfile.gettempdir):
            try:
                with scratch_folder(Path(find_parent())) as folder:
                    build(folder)
                    files = _files_in(folder)
                return _with_checksums(files)
            except OSError as error:
                problems.append(first_line(error))
        raise CompileEngineError(
            f"Cannot compile in the cache at {self.root}, or in the temporary folder: {problems[0]}. "
            "Free some space, or set COMPILE_ENGINE_CACHE to another folder."
        )

    def _store(self, folder: Path, files: Files) -> None:
        try:
            with self._new_entry(folder) as fresh:
                _write(files, fresh)
        except OSError as error:
            problem = f"Cannot use the compile cache at {self.root.parent} for new entries ({error.strerror})"
            self._warn_once("unwritable", f"{problem}, so the next start will compile again.")

    @contextmanager
    def _new_entry(self, folder: Path) -> Iterator[Path]:
        """Yields a folder that then becomes `folder`.

        An old entry goes only when its replacement is complete.
        """
        with scratch_folder(self._writable_root()) as scratch:
            fresh = scratch / "fresh"
            fresh.mkdir()
            yield fresh
            with suppress(FileNotFoundError):
                folder.rename(scratch / "old")
            try:
                fresh.rename(folder)
            except OSError as error:
                if error.errno != errno.ENOTEMPTY:  # which means that another process has just stored the entry
                    raise
        evict(self.root, self._limit_bytes, spared=folder)

    def _copy(self, files: Files, folder: Path, stack: ExitStack) -> Path:
        """Returns a copy of the entry that lasts as long as `stack`, or with no room anywhere, the entry itself."""
        for parent in (*_temporary_folders(), self.root):  # the cache comes last, since it may be emptied at any time
            with suppress(OSError), ExitStack() as attempt:
                if _forbids_libraries(parent):
                    continue
                copy = attempt.enter_context(scratch_folder(parent)) / "copy"
                _write(files, copy)
                stack.push(attempt.pop_all())
                return copy
        if self._read_checked(folder) != files:
            raise CompileEngineError(f"There is no room in the compile cache at {self.root}, or the temporary folder.")
        return folder

    def _warn_once(self, problem: str, message: str) -> None:
        if problem not in self._warned_of:
            self._warned_of.add(problem)
            warnings.warn(message, stacklevel=2)


def _temporary_folders() -> list[Path]:
    """Lists the system's temporary folder, or nothing if tempfile can write nowhere."""
    try:
        return [Path(tempfile.gettempdir())]
    except OSError:
        return []


def _forbids_libraries(folder: Path) -> bool:
    return bool(os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0))


def _files_in(folder: Path) -> Files:
    paths = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def _write(files: Files, folder: Path) -> None:
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def _checksums(files: Files) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items() if name != _CHECKSUMS}


def _with_checksums(files: Files) -> Files:
    return files | {_CHECKSUMS: json.dumps(_checksums(files)).encode()}
