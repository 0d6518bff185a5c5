"""This module reads the small text files beside a model or an adapter, in the encodings that editors save."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


def read_json(file: Path, kind: type = dict) -> Any:
    """Returns a JSON file's content, which must be a `kind`.

    Raises ValueError with the reason if it cannot.
    """
    try:
        content = json.loads(file.read_bytes())  # given bytes, json finds the encoding
    except OSError as error:
        raise ValueError(error.strerror) from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(content, kind):
        expected = "object" if kind is dict else "list"
        raise ValueError(f"it must hold a JSON {expected}")
    return content


def decode_text(raw: bytes, errors: str = "strict") -> str:
    """Decodes UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and turns CRLF into LF."""
    return raw.decode(json.detect_encoding(raw), errors).replace("\r\n", "\n")


@contextmanager
def plain_utf8(location: str) -> Iterator[str]:
    """Yields a location whose text files are UTF-8 without a byte order mark, as transformers and PEFT need them.

    If a folder has others, that is a temporary folder with converted copies of those, and links to
    the rest.
    """
    files = []
    if location and Path(location).is_dir():
        files = list(Path(location).iterdir())
    to_convert = [file for file in files if file.suffix in (".json", ".jinja") and _encoding(file) != "utf-8"]
    if not to_convert:
        yield location
        return
    with tempfile.TemporaryDirectory() as folder:
        for file in files:
            if file in to_convert:
                Path(folder, file.name).write_bytes(decode_text(file.read_bytes(), "replace").encode())
            else:
                Path(folder, file.name).symlink_to(file.absolute())
        yield folder


def _encoding(file: Path) -> str:
    with suppress(OSError), file.open("rb") as stream:  # whoever needs the file reports the error
        return json.detect_encoding(stream.read(4))
    return "utf-8"
