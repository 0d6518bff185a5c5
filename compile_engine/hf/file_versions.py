"""Pins a folder, a file or a Hub id to one version, so that all that is read from it belongs together.

Links and Hub revisions are resolved once. A file that is replaced in place cannot be pinned, so each has a stamp, which
is compared again after the read.
"""

import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import NamedTuple, Protocol, Self, TypeVar

from compile_engine.errors import CompileEngineError
from compile_engine.hf.file_listing import is_inside, settings_files, weight_files
from compile_engine.hf.hub import PinnedHubId, pin_hub_id, revision_of
from compile_engine.quant.gguf_file import split_names

_RETRIES = 2


class FilesChangedError(CompileEngineError):
    """Files changed while they were being read, so what was read may be of two versions."""


class FilesTouchedError(FilesChangedError):
    """Sizes and mtimes are as they were. A chmod, a chown or a new hard link does that, but so may a rewrite."""


class FileStamp(NamedTuple):
    """Tells, without reading it, whether a file is still the same. A rewrite can keep all of this but the ctime."""

    path: str  # without links
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, path: str) -> "FileStamp":
        status = os.stat(path)
        return cls(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@dataclass(frozen=True)
class FileVersions:
    """One version of a folder, a file or a Hub repository."""

    name: str = field(compare=False)  # as the user typed it
    origin: str = field(compare=False)  # the same as an absolute path, with its links
    location: str  # the folder, the file or a PinnedHubId. Of a path, only the files may still be links
    stamps: Mapping[str, FileStamp]  # by the name within the folder. On the Hub, of what has been downloaded
    commit: str | None = None  # on the Hub
    is_folder: bool = False
    with_weights: bool = True

    @contextmanager
    def opened(self) -> Iterator[str]:
        """Yields a location to read this version from. Raises FilesChangedError at the end if it has changed."""
        with ExitStack() as stack:
            location = self._readable_location(stack)
            try:
                with calling_it(self.name, location):
                    yield location
            except Exception:
                self.check_unchanged()  # a file that is half written can cause any error
                raise
        self.check_unchanged()

    def check_unchanged(self) -> None:
        now = self.restamped()
        if self.commit:  # a download changes nothing
            now = dataclasses.replace(now, stamps={name: now.stamps[name] for name in now.stamps.keys() & self.stamps})
        if now == self:
            return
        message = f"The files of {self.name} changed while they were being read"
        if modified := self.modified_in(now):
            raise FilesChangedError(f"{message} ({modified[0]}). Try again once they are complete.") from None
        raise FilesTouchedError(f"{message}. Try again.") from None

    def modified_in(self, later: "FileVersions") -> list[str]:
        """Lists the files that have come or gone, or have another size or mtime. Others may have changed too."""
        before = {(name, stamp.size, stamp.mtime_ns) for name, stamp in self.stamps.items()}
        after = {(name, stamp.size, stamp.mtime_ns) for name, stamp in later.stamps.items()}
        return sorted({name for name, _, _ in before ^ after})

    def restamped(self) -> Self:
        """Returns the same files as they now are. No link that was resolved is followed again."""
        if isinstance(self.location, PinnedHubId):
            return dataclasses.replace(self, stamps=_downloaded(self.location))
        paths = {name: stamp.path for name, stamp in self.stamps.items()}
        if self.is_folder:
            with suppress(OSError):
                paths = _real_paths(Path(self.location), _listing(Path(self.location), self.with_weights)) | paths
        return dataclasses.replace(self, stamps=_stamps(paths))

    def on_this_machine(self) -> "FileVersions":
        """Returns the same files for another process. Another machine may have its copy behind other links."""
        if self.commit or all(os.path.exists(stamp.path) for stamp in self.stamps.values()):
            return self.restamped()
        found = pin_files(self.origin, with_weights=self.with_weights)
        if found is None:
            raise FilesChangedError(f"{self.name} has been removed, or is not on this machine.")
        return dataclasses.replace(found, name=self.name)

    def _readable_location(self, stack: ExitStack) -> str:
        if self.commit:
            return self.location
        folder = Path(self.location) if self.is_folder else Path(self.location).parent
        if any(stamp.path != str(folder / name) for name, stamp in self.stamps.items()):
            stand_in = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="compile_engine-files-")))
            self._link_into(stand_in)
            return str(stand_in if self.is_folder else stand_in / Path(self.location).name)
        # Warnings quote the location, so it keeps the user's spelling where that has no link in it.
        with suppress(OSError):  # the working folder is gone
            if os.path.abspath(self.name) == self.location and ".." not in PurePath(self.name).parts:
                return self.name
        return self.location

    def _link_into(self, stand_in: Path) -> None:
        """Fills a folder with links that nobody repoints. The Hub's cache and Kubernetes make each file a link."""
        for name in filter(is_inside, self.stamps):
            (stand_in / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):  # an index may spell a shard's name in another way
                (stand_in / name).symlink_to(self.stamps[name].path)
        if self.is_folder:
            with suppress(FileNotFoundError):
                for name in set(os.listdir(self.location)) - set(os.listdir(stand_in)):
                    (stand_in / name).symlink_to(Path(self.location, name))


def pin_files(
    location: str | os.PathLike[str], revision: str | None = None, *, with_weights: bool = True
) -> FileVersions | None:
    """Pins a folder, a file or a Hub id. Returns None if it cannot be found, which reading it then explains."""
    name = os.path.expanduser(location)
    with suppress(OSError, ValueError):
        origin = str(Path(name).absolute()) if os.path.exists(name) else name
        if os.path.isdir(name):
            folder = Path(os.path.realpath(name))
            stamps = _stamps(_real_paths(folder, _listing(folder, with_weights)))
            return FileVersions(name, origin, str(folder), stamps, is_folder=True, with_weights=with_weights)
        if os.path.isfile(name):
            file = _named_file(Path(name))
            stamps = _stamps(_real_paths(file.parent, split_names(file.name)))
            return FileVersions(name, origin, str(file), stamps)
        if (
            not name.startswith((".", os.sep))
            and not name.endswith(".gguf")
            and (pinned := pin_hub_id(name, revision_of(name, revision)))
        ):
            return FileVersions(name, origin, pinned, _downloaded(pinned), pinned.commit)
    return None


class _Restampable(Protocol):
    def restamped(self) -> Self: ...


Pinned = TypeVar("Pinned", bound=_Restampable)
T = TypeVar("T")


def read_one_version(pinned: Pinned, read: Callable[[Pinned], T]) -> T:
    """Calls `read`, and again if files were only touched meanwhile. That is right after a chmod and after a rewrite."""
    for _ in range(_RETRIES):
        with suppress(FilesTouchedError):
            return read(pinned)
        pinned = pinned.restamped()
    return read(pinned)


@contextmanager
def calling_it(name: str, location: str) -> Iterator[None]:
    """Makes the errors of its body say `name`, which the user knows, in place of `location`."""
    try:
        yield
    except CompileEngineError as error:
        if location and location != name:
            error.args = (str(error).replace(location, name),)
        raise


def _listing(folder: Path, with_weights: bool) -> list[str]:
    return settings_files(folder) + (weight_files(folder) if with_weights else [])


def _named_file(path: Path) -> Path:
    """Follows a link to a GGUF file, whose other parts lie beside the target. A Hub's blob has only its link's name."""
    link = Path(os.path.realpath(path.parent), path.name)
    target = Path(os.path.realpath(link))
    parts = split_names(target.name)
    if target.suffix != link.suffix or len(parts) < len(split_names(link.name)):
        return link
    return target if all(target.with_name(part).exists() for part in parts) else link


def _real_paths(folder: Path, names: list[str]) -> dict[str, str]:
    return {name: os.path.realpath(folder / name) for name in names}


def _stamps(paths: Mapping[str, str]) -> dict[str, FileStamp]:
    stamps = {}
    for name, path in paths.items():
        with suppress(OSError):  # it is gone
            stamps[name] = FileStamp.of(path)
    return stamps


def _downloaded(pinned: PinnedHubId) -> dict[str, FileStamp]:
    """The commit names the content. So these stamps leave out what changes when a container's image is unpacked."""
    files = {str(file.relative_to(pinned.snapshot)): str(file) for file in pinned.snapshot.rglob("*") if file.is_file()}
    stamps = _stamps(files)
    return {name: FileStamp("", 0, stamp.size, stamp.mtime_ns // 10**9 * 10**9, 0) for name, stamp in stamps.items()}
