"""Images as people save them, and bad ones."""

import base64
import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from compile_engine import RequestError
from compile_engine.text.chat.conversation import MAX_IMAGE_BYTES
from compile_engine.text.images import open_image
from tests.zoo.image_models import picture

CLEAN = picture(0)
GRAY = CLEAN.convert("L")


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def turned(kind, **options):
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(CLEAN.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, **options)


def with_a_hole(image, hole):
    image = image.copy()
    image.paste(hole, (0, 0, 20, 20))
    return image


HOLED = with_a_hole(CLEAN, (255, 255, 255))
SIXTEEN = Image.fromarray(np.asarray(GRAY).astype(np.uint16) * 257)
IN_HOLE = np.asarray(with_a_hole(Image.new("1", CLEAN.size), 1))
PALETTE = CLEAN.quantize(255)
BASE64 = base64.b64encode(saved(CLEAN)).decode()
CASES = {
    "png": (saved(CLEAN), CLEAN, 0),
    "jpeg": (saved(CLEAN, "JPEG", quality=98, subsampling=0, progressive=True), CLEAN, 8),
    "cmyk": (saved(CLEAN.convert("CMYK"), "JPEG", quality=98), CLEAN, 8),
    "a phone's mpo": (saved(CLEAN, "MPO", quality=98, subsampling=0, save_all=True, append_images=[HOLED]), CLEAN, 8),
    "webp": (saved(CLEAN, "WEBP", lossless=True), CLEAN, 0),
    "exif jpeg": (turned("JPEG", quality=98, subsampling=0), CLEAN, 8),
    "exif png": (turned("PNG"), CLEAN, 0),
    "exif webp": (turned("WEBP", lossless=True), CLEAN, 0),
    "alpha": (saved(with_a_hole(CLEAN.convert("RGBA"), (0, 0, 0, 0))), HOLED, 0),
    "gray with alpha": (saved(with_a_hole(GRAY.convert("LA"), (0, 0))), with_a_hole(GRAY, 255), 0),
    "palette": (saved(PALETTE), PALETTE, 0),
    "transparent gif": (
        saved(with_a_hole(PALETTE, 255), "GIF", transparency=255),
        with_a_hole(PALETTE.convert("RGB"), "white"),
        0,
    ),
    "animated gif": (saved(PALETTE, "GIF", save_all=True, append_images=[GRAY]), PALETTE, 0),
    "16 bits": (saved(SIXTEEN), GRAY, 0),
    "16 bits with a hole": (
        saved(Image.fromarray(np.where(IN_HOLE, 1, SIXTEEN)), transparency=1),
        with_a_hole(GRAY, 255),
        0,
    ),
    "integers": (GRAY.convert("I"), GRAY, 0),
    "1 bit": (saved(GRAY.convert("1")), GRAY.convert("1"), 0),
    "a wrong media type": (f"data:image/jpeg;base64,{BASE64}", CLEAN, 0),
    "base64 in lines": (f"DATA:image/png;BASE64,{base64.encodebytes(saved(CLEAN)).decode()}", CLEAN, 0),
    "url-safe base64": ("data:;base64," + base64.urlsafe_b64encode(saved(CLEAN)).decode().rstrip("="), CLEAN, 0),
    "an opened file": (Image.open(io.BytesIO(turned("PNG"))), CLEAN, 0),
}


@pytest.mark.parametrize("name", CASES)
def test_as_saved(name):
    given, expected, tolerance = CASES[name]
    actual = open_image(given, "It").decoded()
    assert (
        actual.mode == "RGB"
        and np.abs(np.asarray(actual, int) - np.asarray(expected.convert("RGB"))).max() <= tolerance
    )


def header_only(width, height):
    """It could not be decoded, so a refusal for its size has come before that."""
    header = b"IHDR" + struct.pack(">II", width, height) + bytes([8, 2, 0, 0, 0])
    return saved(CLEAN)[:12] + header + struct.pack(">I", zlib.crc32(header)) + saved(CLEAN)[33:60]


@pytest.mark.parametrize(
    ("images", "reason"),
    [
        ([saved(CLEAN)[:-300]], r"messages\[0\].content\[0\] is damaged"),
        ([saved(CLEAN, "JPEG")[:-100]], "is damaged"),
        ([b""], "no PNG, JPEG, WebP or GIF"),
        ([saved(CLEAN, "TIFF")], "no PNG, JPEG, WebP or GIF"),
        (["data:image/png;base64,A"], "not valid base64"),
        (["data:image/png,abc"], "must have the form"),
        (["https://example.invalid/a.png"], "inline"),
        (["absent.png"], "Cannot read the image 'absent.png'"),
        ([5], "must be a data URL"),
        ([header_only(1001, 1000)], "1,001,000 pixels, more than max_image_pixels"),
        ([header_only(800, 800)] * 2, "max_image_pixels"),
        ([header_only(60000, 60000)], "too many pixels"),
        ([header_only(1, 300)], "at most 200 times"),
        ([b""] * 4, "4 images, more than max_images=3"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_refusals(images, reason, llava):
    with pytest.raises(RequestError, match=reason):
        llava.chat([{"role": "user", "content": [{"type": "image", "image": x} for x in images]}], max_tokens=1)


def test_the_limit_on_bytes():
    with pytest.raises(RequestError, match="more than the limit"):
        open_image(saved(CLEAN) + bytes(MAX_IMAGE_BYTES), "It")


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
def test_a_file_with_changed_bytes_is_decoded_or_refused():
    chance, refused = random.Random(0), 0
    for given in [content for content, *_ in CASES.values() if isinstance(content, bytes)] * 20:
        content = bytearray(given)
        for _ in range(3):
            content[chance.randrange(min(len(content), 200))] = chance.randrange(256)
        try:
            file = open_image(bytes(content), "It")
            assert file.pixels > 10**6 or file.decoded().mode == "RGB"
        except RequestError:
            refused += 1
    assert refused > 100
