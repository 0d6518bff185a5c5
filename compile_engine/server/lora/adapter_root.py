"""The folder of adapters that a server was given. No name or link leads out of it."""

import os
import re
import reprlib
import shutil
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from compile_engine.errors import AdapterError
from compile_engine.hf.files.versions import FileVersions, pin_files
from compile_engine.lora.files.checkpoint import CONFIG

_UPLOADS = ".uploads"  # each upload has a folder in it, to which its name is a link
_ADAPTER_FILES = (CONFIG, "adapter_model.", "adapters.safetensors")
_SEGMENT = r"\w[\w.+-]{0,99}"


class AdapterRoot:
    def __init__(self, path: Path, serves_all: bool) -> None:
        """Unless it `serves_all`, only uploads are found by name."""
        self.path = path
        self._serves_all = serves_all

    def folder(self, name: str) -> Path | None:
        """With links resolved. A hidden folder has no name, and no folder has two spellings."""
        if any(not part or part.startswith(".") for part in name.split("/")):
            return None
        with suppress(OSError, ValueError):
            folder = Path(os.path.realpath(self.path / name))
            allowed = self.path if self._serves_all else self.path / _UPLOADS
            return folder if folder.is_relative_to(allowed) and folder.is_dir() else None
        return None

    def version(self, name: str) -> FileVersions | None:
        """Returns what differs whenever one of the adapter's files has changed, or None if the name has no adapter.

        A part of an adapter counts as one. A folder that only holds other adapters does not.
        """
        folder = self.folder(name)
        version = pin_files(folder) if folder else None
        if version and any(file.startswith(_ADAPTER_FILES) for file in version.stamps):
            return version
        return None

    def names(self) -> list[str]:
        found = []
        for parent, folders, _ in os.walk(self.path):
            folders[:] = [folder for folder in folders if not folder.startswith(".")]
            found += [Path(parent, folder).relative_to(self.path).as_posix() for folder in folders]
        return sorted(name for name in found if (folder := self.folder(name)) and os.path.isfile(folder / CONFIG))

    def holds(self, folder: Path) -> bool:
        """Whether it, and all below it, resolves inside the root. Raises OSError if it is no folder."""
        pending = [folder]
        seen = {folder}
        while pending and folder.is_relative_to(self.path):
            found = {Path(os.path.realpath(path)) for path in pending.pop().iterdir()} - seen
            if not all(path.is_relative_to(self.path) for path in found):
                return False
            seen |= found
            pending += filter(Path.is_dir, found)
        return not pending

    def check_upload_name(self, name: str) -> None:
        if not re.fullmatch(f"{_SEGMENT}(/{_SEGMENT})?", name, re.ASCII):
            problem = "is letters, digits and any of _.+- with at most one slash, and no part of it begins with a dot"
            raise AdapterError(f"The name of an upload {problem}: {reprlib.repr(name)}.")
        link = self.path / name
        parent = (self.path / name).parent
        is_taken = os.path.lexists(link) and not self._upload_at(link)
        is_plain = parent == self.path or not os.path.lexists(parent) or (parent.is_dir() and not parent.is_symlink())
        if is_taken or not is_plain or (parent != self.path and (parent / CONFIG).exists()):
            raise AdapterError(f"{name!r} is, or is inside, something in the adapter root that was not uploaded as it.")

    def _upload_at(self, link: Path) -> Path | None:
        """The folder of the upload that has this name. A link to another name is not one."""
        target = Path(os.path.normpath(link.parent / link.readlink())) if link.is_symlink() else None
        return target if target and target.parent == self.path / _UPLOADS else None

    def stage(self, files: Mapping[str, BinaryIO]) -> Path:
        """Writes them to a folder that has no name yet."""
        folder = self.path / _UPLOADS / uuid.uuid4().hex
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
        """One rename gives the name to the new folder, so a reader or a crash finds the old files or the new."""
        link = self.path / name
        new = folder.with_suffix(".link")
        old = self._upload_at(link)
        link.parent.mkdir(exist_ok=True)
        new.symlink_to(os.path.relpath(folder, link.parent))
        os.replace(new, link)
        if old:
            self.discard(old)

    def discard(self, folder: Path) -> None:
        if folder.parent == self.path / _UPLOADS:
            shutil.rmtree(folder, ignore_errors=True)
