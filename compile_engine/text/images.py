"""This module turns an image, as people save it, into RGB pixels.

It checks the size before it decodes.
"""

import base64
import binascii
import io
import reprlib
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from compile_engine.errors import RequestError, first_line
from compile_engine.text.chat.conversation import MAX_IMAGE_BYTES

# A processor that scales the short side up would make a thin strip huge.
MAX_ASPECT_RATIO = 200
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


class ImageFile(NamedTuple):
    content: bytes | Image.Image
    pixels: int
    label: str

    def decoded(self) -> Image.Image:
        """Returns the image upright, in 8 bits and on white. An animation gives its first frame."""
        try:
            image = ImageOps.exif_transpose(_opened(self.content, self.label))
            if image.mode.startswith("I;16") or (image.mode == "I" and np.asarray(image).max() > 255):
                image = _in_eight_bits(image)
            if image.has_transparency_data:
                background = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(background, image.convert("RGBA"))
            return image.convert("RGB")
        except Exception as error:  # Pillow's decoders raise many kinds.
            raise RequestError(f"{self.label} is damaged: {first_line(error)}") from None


def open_image(source: Any, label: str) -> ImageFile:
    """Opens a data URL, a file's bytes or a PIL image. It fetches nothing, and opens no path."""
    content = _decode_data_url(source, label) if isinstance(source, str) else source
    if not isinstance(content, bytes | Image.Image):
        raise RequestError(f"{label} must be a data URL, bytes or a PIL image, not {reprlib.repr(source)}.")
    if isinstance(content, bytes) and len(content) > MAX_IMAGE_BYTES:
        raise RequestError(f"{label} has more than the limit of {MAX_IMAGE_BYTES:,} bytes.")
    width, height = _opened(content, label).size
    if min(width, height) == 0 or max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise RequestError(
            f"{label} is {width} x {height}. One side may be at most {MAX_ASPECT_RATIO} times the other."
        )
    return ImageFile(content, pixels=width * height, label=label)


def _decode_data_url(url: str, label: str) -> bytes:
    header, comma, data = url.partition(",")
    if header[:5].lower() != "data:":
        raise RequestError(f"{label} is a URL or a path. Images must be inline, as base64 data URLs: none is fetched.")
    if not comma or not header.lower().endswith(";base64"):
        raise RequestError(f"{label} must have the form data:image/png;base64,DATA.")
    # The data may have line breaks, no padding, or the alphabet for URLs.
    digits = "".join(data.split()).rstrip("=").replace("-", "+").replace("_", "/")
    try:
        return base64.b64decode(digits + "==")
    except (binascii.Error, ValueError):
        raise RequestError(f"{label} is not valid base64.") from None


def _opened(content: bytes | Image.Image, label: str) -> Image.Image:
    """Returns the image, of which only the header has been read."""
    if not isinstance(content, bytes):
        return content
    try:
        return Image.open(io.BytesIO(content), formats=_FORMATS)
    except Image.DecompressionBombError as error:
        raise RequestError(f"{label} has too many pixels: {first_line(error)}") from None
    except (OSError, ValueError, SyntaxError):
        raise RequestError(f"{label} is damaged, or no PNG, JPEG, WebP or GIF file.") from None


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Scales a gray image in 16 bits down to 8, where Pillow would clip it."""
    levels = np.asarray(image)
    is_transparent = levels == image.info.get("transparency", -1)
    levels = np.where(is_transparent, 65535, levels.clip(0, 65535))
    return Image.fromarray((levels / 257).round().astype(np.uint8))
