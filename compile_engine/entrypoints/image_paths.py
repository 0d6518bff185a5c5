"""In Python and on the command line, an image may be a path. It is read here, so that the engine never opens one."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from compile_engine.errors import RequestError
from compile_engine.text.chat.conversation import MAX_IMAGE_BYTES, has_images, image_source, is_image_part


def read_image(path: str | os.PathLike[str]) -> dict[str, Any]:
    """As a content part."""
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MAX_IMAGE_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise RequestError(f"Cannot read the image {os.fspath(path)[:200]!r}: {reason}.") from None
    return {"type": "image", "image": content}


def with_images_read(messages: Any) -> Any:
    return (
        [_message(message) if has_images([message]) else message for message in messages]
        if has_images(messages)
        else messages
    )


def _message(message: Mapping[str, Any]) -> dict[str, Any]:
    return {**message, "content": [read_image(image_source(x)) if _has_path(x) else x for x in message["content"]]}


def _has_path(part: Any) -> bool:
    """Only in transformers' form of a part. OpenAI's is what a program would pass on from its own clients."""
    if not is_image_part(part) or part["type"] != "image":
        return False
    source = image_source(part)
    return isinstance(source, os.PathLike) or (
        isinstance(source, str) and source[:5].lower() != "data:" and "://" not in source
    )
