"""This module reads the images that are given as paths, in Python and on the command line.

So the engine itself never opens a path.
"""

import os
from pathlib import Path
from typing import Any

from compile_engine.errors import RequestError
from compile_engine.text.chat.conversation import MAX_IMAGE_BYTES, has_images, image_source, is_image_part


def read_image(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Returns a message's content part that holds the file's bytes."""
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MAX_IMAGE_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise RequestError(f"Cannot read the image {os.fspath(path)[:200]!r}: {reason}.") from None
    return {"type": "image", "image": content}


def with_images_read(messages: Any) -> Any:
    """Returns a conversation with the bytes of each image in place of its path.

    It has not been checked yet.
    """
    if not has_images(messages):
        return messages
    return [_read_message_images(message) for message in messages]


def _read_message_images(message: Any) -> Any:
    if not has_images([message]):
        return message
    parts = []
    for part in message["content"]:
        if _has_path(part):
            part = read_image(image_source(part))
        parts.append(part)
    return {**message, "content": parts}


def _has_path(part: Any) -> bool:
    """Returns whether a content part names an image file.

    Only transformers' form of a part may do so. OpenAI's form is what a program would pass on from
    its own clients.
    """
    if not is_image_part(part) or part["type"] != "image":
        return False
    source = image_source(part)
    if isinstance(source, str):
        is_url = source[:5].lower() == "data:" or "://" in source
        return not is_url
    return isinstance(source, os.PathLike)
