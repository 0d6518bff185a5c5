"""This module manages the folder of adapters that a server was given. No name or link leads out."""

import os
import re
import reprlib
import shutil
import threading
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

from compile_engine.errors import AdapterError
from compile_engine.hf.files.versions import FileVersions, pin_files
from compile_engine.lora.files.checkpoint import CONFIG

_UPLOADS = ".uploads"  # each upload has a folder in it, to which the upload's name is a link
_ADAPTER_FILE_PREFIXES = (CONFIG, "adapter_model.", "adapters.safetensors")
_NAME_SEGMENT = r"\w[\w.+-]{0,99}"

T = TypeVar("T")


class AdapterRoot:
    def __init__(self, path: Path, serves_all: bool) -> None:
        """Opens the root at `path`. Unless it `serves_all`, only uploads are found by name."""
        self.path = path
        self._uploads = path / _UPLOADS
        self._served_folder = path if serves_all else self._uploads
        # Held while an adapter is read, so that no upload removes its files meanwhile.
        self.replacement_lock = threading.Lock()

    def _inspect(self, name: str, inspect: Callable[[Path], T]) -> T | None:
        """Calls `inspect` on the folder that has this name. Returns None if there is no such folder.

        A hidden folder has no name, and no folder's name has two spellings. If the name is a link
        that moves meanwhile, the folder that it left may be half removed, so this looks again.
        """
        if any(not part or part.startswith(".") for part in name.split("/")):
            return None
        folder = self._resolve(name)
        while folder is not None:
            finding = None
            if folder.is_relative_to(self._served_folder) and os.path.isdir(folder):
                finding = inspect(folder)
            latest = self._resolve(name)
            if latest == folder:
                return finding
            folder = latest
        return None

    def _resolve(self, name: str) -> Path | None:
        with suppress(OSError, ValueError):
            return Path(os.path.realpath(self.path / name))
        return None

    def version(self, name: str) -> FileVersions | None:
        """Returns the version of the adapter's files, or None if the name has no adapter.

        A folder with only some of an adapter's files counts as an adapter. A folder that only holds
        other adapters does not.
        """
        version = self._inspect(name, pin_files)
        if version and any(file.startswith(_ADAPTER_FILE_PREFIXES) for file in version.stamps):
            return version
        return None

    def names(self) -> list[str]:
        names = []
        for parent, subfolders, files in os.walk(self.path):
            # Changing the list in place keeps the walk out of hidden folders.
            subfolders[:] = [subfolder for subfolder in subfolders if not subfolder.startswith(".")]
            # A link whose folder is being replaced may be taken for a file.
            links = [file for file in files if os.path.islink(os.path.join(parent, file))]
            for entry in subfolders + links:
                name = Path(parent, entry).relative_to(self.path).as_posix()
                if self._inspect(name, lambda folder: os.path.isfile(folder / CONFIG)):
                    names.append(name)
        return sorted(names)

    def contains(self, folder: Path) -> bool:
        """Says whether a resolved folder is inside the root, and all below it resolves there too.

        It raises OSError if the path is inside the root and is not a folder.
        """
        if not folder.is_relative_to(self.path):
            return False
        unvisited = [folder]
        seen = {folder}
        while unvisited:
            children = {Path(os.path.realpath(path)) for path in unvisited.pop().iterdir()} - seen
            if not all(path.is_relative_to(self.path) for path in children):
                return False
            seen |= children
            unvisited += [path for path in children if path.is_dir()]
        return True

    def check_upload_name(self, name: str) -> None:
        if not re.fullmatch(f"{_NAME_SEGMENT}(/{_NAME_SEGMENT})?", name, re.ASCII):
            raise AdapterError(
                "The name of an upload is letters, digits and any of _.+- with at most one slash, "
                f"and no part of it begins with a dot: {reprlib.repr(name)}."
            )
        link = self.path / name
        is_taken = os.path.lexists(link) and not self._upload_at(link)
        if is_taken or not self._may_hold_uploads(link.parent):
            raise AdapterError(f"{name!r} is, or is inside, something in the adapter root that was not uploaded as it.")

    def _may_hold_uploads(self, folder: Path) -> bool:
        """Says whether this is the root, a new folder, or a real folder that is not an adapter."""
        if folder == self.path or not os.path.lexists(folder):
            return True
        return folder.is_dir() and not folder.is_symlink() and not (folder / CONFIG).exists()

    def _upload_at(self, link: Path) -> Path | None:
        """Returns the folder of the upload that has this name. A link to another name has none."""
        if not link.is_symlink():
            return None
        target = Path(os.path.normpath(link.parent / link.readlink()))
        return target if target.parent == self._uploads else None

    def stage(self, files: Mapping[str, BinaryIO]) -> Path:
        """Writes an upload's files to a new folder that has no name yet, and returns the folder."""
        folder = self._uploads / uuid.uuid4().hex
        folder.mkdir(parents=True)
        try:
            for name, source in files.items():
                with open(folder / name, "wb") as target:
                    shutil.copyfileobj(source, target)
                    target.flush()
                    os.fsync(target.fileno())
        except BaseException:
            self.discard(folder)
            raise
        return folder

    def publish(self, folder: Path, name: str) -> None:
        """Gives a staged folder its name, and removes the upload that had the name before.

        That takes one rename, so a reader or a restart finds either the old files or the new.
        """
        link = self.path / name
        new_link = folder.with_suffix(".link")
        replaced_folder = self._upload_at(link)
        link.parent.mkdir(exist_ok=True)
        new_link.symlink_to(os.path.relpath(folder, link.parent))
        with self.replacement_lock:
            os.replace(new_link, link)
        if replaced_folder:
            self.discard(replaced_folder)

    def discard(self, folder: Path) -> None:
        if folder.parent == self._uploads:
            shutil.rmtree(folder, ignore_errors=True)
