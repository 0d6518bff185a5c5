"""From an image as people save it to RGB pixels. Its size is known, and checked, before it is decoded."""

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
        """Upright, in 8 bits and on white. Of an animation, the first frame."""
        try:
            image = ImageOps.exif_transpose(_opened(self.content, self.label))
            if image.mode.startswith("I;16") or (image.mode == "I" and np.asarray(image).max() > 255):
                image = _in_eight_bits(image)
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")
        except Exception as error:  # Pillow's decoders raise many kinds
            raise RequestError(f"{self.label} is damaged: {first_line(error)}") from None


def open_image(given: Any, label: str) -> ImageFile:
    """A data URL, a file's bytes or a PIL image. Nothing is fetched, and no path is opened."""
    content = _from_url(given, label) if isinstance(given, str) else given
    if not isinstance(content, bytes | Image.Image):
        raise RequestError(f"{label} must be a data URL, bytes or a PIL image, not {reprlib.repr(given)}.")
    if isinstance(content, bytes) and len(content) > MAX_IMAGE_BYTES:
        raise RequestError(f"{label} has more than the limit of {MAX_IMAGE_BYTES:,} bytes.")
    width, height = _opened(content, label).size
    if not width * height or max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise RequestError(
            f"{label} is {width} x {height}. One side may be at most {MAX_ASPECT_RATIO} times the other."
        )
    return ImageFile(content, width * height, label)


def _from_url(url: str, label: str) -> bytes:
    header, comma, data = url.partition(",")
    if header[:5].lower() != "data:":
        raise RequestError(f"{label} is a URL or a path. Images must be inline, as base64 data URLs: none is fetched.")
    if not comma or not header.lower().endswith(";base64"):
        raise RequestError(f"{label} must have the form data:image/png;base64,DATA.")
    try:
        return base64.b64decode("".join(data.split()).rstrip("=").replace("-", "+").replace("_", "/") + "==")
    except (binascii.Error, ValueError):
        raise RequestError(f"{label} is not valid base64.") from None


def _opened(content: bytes | Image.Image, label: str) -> Image.Image:
    """Only the header is read."""
    try:
        return Image.open(io.BytesIO(content), formats=_FORMATS) if isinstance(content, bytes) else content
    except Image.DecompressionBombError as error:
        raise RequestError(f"{label} has too many pixels: {first_line(error)}") from None
    except (OSError, ValueError, SyntaxError):
        raise RequestError(f"{label} is damaged, or no PNG, JPEG, WebP or GIF file.") from None


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Of gray in 16 bits, which Pillow would clip."""
    levels = np.asarray(image)
    levels = np.where(levels == image.info.get("transparency", -1), 65535, levels.clip(0, 65535))
    return Image.fromarray((levels / 257).round().astype(np.uint8))
