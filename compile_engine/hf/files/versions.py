"""This module pins a folder, a file or a Hub id to one version, so that all that is read from it belongs together.

Links and Hub revisions are resolved once. A file that is replaced in place cannot be pinned, so
each has a stamp, which is compared again after the read.
"""

import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePath
from typing import NamedTuple, Protocol, Self, TypeVar

from compile_engine.errors import CompileEngineError
from compile_engine.hf.files.hub import PinnedHubId, pin_hub_id, revision_of
from compile_engine.hf.files.listing import is_inside, settings_files, weight_files
from compile_engine.quant.gguf_file import split_names

_RETRIES = 2


class FilesChangedError(CompileEngineError):
    """Files changed while they were being read, so what was read may be of two versions."""


class FilesTouchedError(FilesChangedError):
    """Sizes and mtimes are as they were.

    A chmod, a chown or a new hard link does that, but so may a rewrite.
    """


class FileStamp(NamedTuple):
    """A FileStamp tells, without a read, whether a file is still the same.

    A rewrite can keep all but the ctime.
    """

    path: str  # It has no links in it.
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, path: str) -> "FileStamp":
        status = os.stat(path)
        return cls(
            path=path,
            inode=status.st_ino,
            size=status.st_size,
            mtime_ns=status.st_mtime_ns,
            ctime_ns=status.st_ctime_ns,
        )


@dataclass(frozen=True)
class FileVersions:
    """A FileVersions record holds one version of a folder, a file or a Hub repository."""

    name: str = field(compare=False)  # This is what the user typed.
    origin: str = field(compare=False)  # This is `name` as an absolute path, with its links.
    # This is the folder, the file or a PinnedHubId. In a path, only the files may still be links.
    location: str
    # The keys are names within the folder. On the Hub, only what has been downloaded has a stamp.
    stamps: Mapping[str, FileStamp] = field(default_factory=dict)
    commit: str | None = None  # Only a Hub repository has one.
    is_folder: bool = False
    with_weights: bool = True
    # These are the paths that the links led to at the last stamping.
    link_targets: Mapping[str, str] = field(default_factory=dict, compare=False)

    @contextmanager
    def opened(self) -> Iterator[str]:
        """Yields a location to read this version from.

        Raises FilesChangedError at the end if it has changed.
        """
        with ExitStack() as stack:
            location = self._readable_location(stack)
            try:
                with calling_it(self.name, location):
                    yield location
            except Exception:
                self.check_unchanged()  # A file that is half written can cause any error.
                raise
        self.check_unchanged()

    def check_unchanged(self) -> None:
        now = self.restamped()
        if self.commit:
            # A download of a further file changes nothing.
            known_stamps = {name: stamp for name, stamp in now.stamps.items() if name in self.stamps}
            now = dataclasses.replace(now, stamps=known_stamps)
        message = f"The files of {self.name} changed while they were being read"
        if modified := self.modified_in(now) or self._partly_repointed(now):
            raise FilesChangedError(f"{message} ({modified[0]}). Try again once they are complete.") from None
        if now != self:
            raise FilesTouchedError(f"{message}. Try again.") from None

    def modified_in(self, later: "FileVersions") -> list[str]:
        """Lists the files that have come or gone, or have another size or mtime.

        Others may have changed too.
        """
        before = {(name, stamp.size, stamp.mtime_ns) for name, stamp in self.stamps.items()}
        after = {(name, stamp.size, stamp.mtime_ns) for name, stamp in later.stamps.items()}
        return sorted({name for name, _, _ in before ^ after})

    def restamped(self) -> Self:
        """Returns the same files as they now are.

        A file that was found through a link stays the one that it was.
        """
        if isinstance(self.location, PinnedHubId):
            return dataclasses.replace(self, stamps=_download_stamps(self.location))
        names = list(self.stamps)
        with suppress(OSError):  # The folder is gone.
            names += self._listing()
        current = _real_paths(self._folder, names)
        pinned = {name: stamp.path for name, stamp in self.stamps.items()}
        targets = {name: path for name, path in current.items() if path != str(self._folder / name)}
        return dataclasses.replace(self, stamps=_stamps(current | pinned), link_targets=targets)

    def on_this_machine(self) -> "FileVersions":
        """Returns the same files for another process.

        Another machine may have its copy behind other links.
        """
        if self.commit or all(os.path.exists(stamp.path) for stamp in self.stamps.values()):
            return self.restamped()
        local_copy = pin_files(self.origin, with_weights=self.with_weights)
        if local_copy is None:
            raise FilesChangedError(f"{self.name} has been removed, or is not on this machine.")
        return dataclasses.replace(local_copy, name=self.name)

    @property
    def _folder(self) -> Path:
        return Path(self.location) if self.is_folder else Path(self.location).parent

    def _listing(self) -> list[str]:
        if not self.is_folder:
            return split_names(Path(self.location).name)
        names = settings_files(self._folder)
        if self.with_weights:
            names += weight_files(self._folder)
        return names

    def _partly_repointed(self, later: "FileVersions") -> list[str]:
        """Lists the links that have moved, unless all have.

        The others may have moved just before they were read.
        """
        targets = self.link_targets
        moved = sorted(name for name in targets if later.link_targets.get(name) != targets[name])
        return moved if len(moved) < len(targets) else []

    def _readable_location(self, stack: ExitStack) -> str:
        if self.commit:
            return self.location
        has_links = any(stamp.path != str(self._folder / name) for name, stamp in self.stamps.items())
        if has_links:
            stand_in = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="compile_engine-files-")))
            self._link_into(stand_in)
            if self.is_folder:
                return str(stand_in)
            return str(stand_in / Path(self.location).name)
        # Warnings quote the location, so it keeps the user's spelling where that has no link in it.
        with suppress(OSError):  # The working folder is gone.
            if os.path.abspath(self.name) == self.location and ".." not in PurePath(self.name).parts:
                return self.name
        return self.location

    def _link_into(self, stand_in: Path) -> None:
        """Fills a folder with links that nobody repoints.

        The Hub's cache and Kubernetes make each file a link.
        """
        for name in filter(is_inside, self.stamps):
            (stand_in / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):  # An index may spell a shard's name in another way.
                (stand_in / name).symlink_to(self.stamps[name].path)
        if self.is_folder:
            with suppress(FileNotFoundError):
                for name in set(os.listdir(self.location)) - set(os.listdir(stand_in)):
                    (stand_in / name).symlink_to(Path(self.location, name))


def pin_files(
    location: str | os.PathLike[str], revision: str | None = None, *, with_weights: bool = True
) -> FileVersions | None:
    """Pins a folder, a file or a Hub id.

    Returns None if it cannot be found, which reading it then explains.
    """
    name = os.path.expanduser(location)
    if os.path.isdir(name) and os.access(name, os.R_OK):
        folder = FileVersions(
            name=name,
            origin=str(Path(name).absolute()),
            location=os.path.realpath(name),
            is_folder=True,
            with_weights=with_weights,
        )
        return folder.restamped()
    if os.path.isfile(name):
        file = FileVersions(
            name=name,
            origin=str(Path(name).absolute()),
            location=str(_follow_file_link(Path(name))),
        )
        return file.restamped()
    if os.path.exists(name) or name.startswith((".", os.sep)) or name.endswith(".gguf"):
        return None
    pinned = pin_hub_id(name, revision_of(name, revision))
    if pinned is None:
        return None
    return FileVersions(name=name, origin=name, location=pinned, commit=pinned.commit).restamped()


class _Restampable(Protocol):
    def restamped(self) -> Self: ...


Pinned = TypeVar("Pinned", bound=_Restampable)
T = TypeVar("T")


def read_one_version(pinned: Pinned, read: Callable[[Pinned], T]) -> T:
    """Calls `read`, and again if files were only touched meanwhile.

    That is right after a chmod and after a rewrite.
    """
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


def _follow_file_link(path: Path) -> Path:
    """Follows a link to a GGUF file, whose other parts lie beside the target.

    A Hub's blob has only its link's name.
    """
    link = Path(os.path.realpath(path.parent), path.name)
    target = Path(os.path.realpath(link))
    parts = split_names(target.name)
    if target.suffix != link.suffix or len(parts) < len(split_names(link.name)):
        return link
    has_all_parts = all(os.path.exists(target.with_name(part)) for part in parts)
    return target if has_all_parts else link


def _real_paths(folder: Path, names: list[str]) -> dict[str, str]:
    """Resolves as realpath does, but reads each link once.

    So the files behind one link are all of one target.
    """

    @cache
    def resolve(path: Path) -> Path:
        if path == path.parent:
            return path
        parent = resolve(path.parent)
        if path.name == "..":
            return parent.parent
        if parent != path.parent:
            return resolve(parent / path.name)
        try:
            target = path.readlink()
        except OSError:  # It is no link.
            return path
        return resolve(parent / target)

    paths = {}
    for name in names:
        with suppress(RecursionError):  # Its links form a loop.
            paths[name] = str(resolve(folder / name))
    return paths


def _stamps(paths: Mapping[str, str]) -> dict[str, FileStamp]:
    stamps = {}
    for name, path in paths.items():
        with suppress(OSError):  # It is gone.
            stamps[name] = FileStamp.of(path)
    return stamps


def _download_stamps(pinned: PinnedHubId) -> dict[str, FileStamp]:
    """Stamps the files of a commit that are in the Hub's cache.

    The commit names their content.
    So these stamps leave out what changes when a container's image is unpacked.
    """
    files = filter(os.path.isfile, pinned.snapshot.rglob("*"))
    paths = {str(file.relative_to(pinned.snapshot)): str(file) for file in files}
    stamps = {}
    for name, stamp in _stamps(paths).items():
        mtime_s = stamp.mtime_ns // 10**9
        stamps[name] = FileStamp(path="", inode=0, size=stamp.size, mtime_ns=mtime_s * 10**9, ctime_ns=0)
    return stamps
