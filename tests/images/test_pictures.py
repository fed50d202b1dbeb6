"""Ordinary pictures, however they were saved, and the limits."""

import base64
import itertools
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image as Pillow
from PIL import ImageOps

from llmctl import RequestError
from llmctl.core import limits
from llmctl.core.training import Resize
from llmctl.files.images import Image, Size
from llmctl.prompts.resizing import resized, resized_size
from support.errors import raises_code
from support.vision import encoded, picture

RED, BLUE = (200, 30, 30), (30, 30, 200)


def flag():
    """Red above blue, and wider than it is tall."""
    image = Pillow.new("RGB", (48, 32), RED)
    image.paste(BLUE, (0, 16, 48, 32))
    return image


def corners(data):
    image = Image(data).decode()
    assert image.mode == "RGB"
    return image.size, np.array([image.getpixel((4, 4)), image.getpixel((4, image.height - 4))])


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        *((kind, "RGB", {}) for kind in ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")),
        ("JPEG", "CMYK", {}),
        ("JPEG", "RGB", {"progressive": True}),
        ("PNG", "RGBA", {}),
        ("MPO", "RGB", {"save_all": True, "append_images": [picture()]}),
        ("WEBP", "RGB", {"save_all": True, "append_images": [picture(size=(48, 32))]}),
    ],
)
def test_each_format_gives_the_same_colours(kind, mode, options):
    data = encoded(flag().convert(mode), kind, **options)
    size, colours = corners(data)
    assert size == (48, 32) and np.abs(colours - [RED, BLUE]).max() < 12
    assert Image(data).url().startswith(f"data:image/{kind.lower().replace('mpo', 'jpeg')};base64,")


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(("orientation", "turned"), [(3, 180), (6, 90), (8, 270)])
def test_a_phone_photo_is_turned_upright(kind, orientation, turned):
    exif = Pillow.Exif()
    exif[0x112] = orientation
    size, colours = corners(encoded(flag().rotate(turned, expand=True), kind, exif=exif))
    assert size == (48, 32) and np.abs(colours - [RED, BLUE]).max() < 12


def test_transparency_is_white_and_grey_keeps_its_level():
    for image, options, level in [
        (Pillow.new("RGBA", (9, 9), (0, 0, 0, 0)), {}, 255),
        (Pillow.new("LA", (9, 9), (0, 128)), {}, 127),
        (Pillow.new("P", (9, 9), 0), {"transparency": 0}, 255),
        (Pillow.new("L", (9, 9), 90), {}, 90),
        (Pillow.new("1", (9, 9), 1), {}, 255),
        (Pillow.new("I;16", (9, 9), 90 * 257), {}, 90),
    ]:
        assert np.abs(corners(encoded(image, **options))[1] - level).max() <= 1, image.mode


@pytest.mark.parametrize("side", [8100, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    data = bytearray(encoded(flag()))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with raises_code("image_pixels", "65", kind=RequestError):
        Image(bytes(data)).decode()


def test_too_many_bytes_are_refused_unread(tmp_path):
    with (tmp_path / "large.png").open("wb") as file:
        file.truncate(limits.IMAGE_BYTES + 1)
    with raises_code("image_bytes", "large.png", "20 MiB", kind=RequestError):
        Image(path=tmp_path / "large.png").read()
    with raises_code("image_bytes", "20 MiB", kind=RequestError):
        Image.from_base64("!" * 28 * limits.MIB)
    assert len(Image.from_base64(base64.b64encode(bytes(limits.IMAGE_BYTES)).decode()).read()) == limits.IMAGE_BYTES


def test_base64_may_be_wrapped_in_lines():
    data = encoded(flag())
    assert Image.from_url("DATA:image/png;charset=utf-8;base64," + base64.encodebytes(data).decode()).data == data


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
def test_a_damaged_picture_is_read_or_refused(kind):
    rng, whole, refused = random.Random(0), encoded(picture(), kind), 0
    for _ in range(150):
        data = bytearray(whole[: rng.choice([len(whole), rng.randrange(len(whole))])])
        for _ in range(rng.randrange(4) if data else 0):
            data[rng.randrange(min(len(data), rng.choice([64, len(data)])))] = rng.randrange(256)
        try:
            assert Image(bytes(data)).decode().mode == "RGB"
        except RequestError as error:
            refused += error.code == "invalid_image"
    assert 30 < refused < 150


def test_the_trainers_resizing():
    """The sizes are those that each trainer's own code gives."""
    photo = picture(size=(1000, 750))
    assert resized(photo, Resize(max_pixels=768 * 768)).size == (886, 665)
    assert resized(picture(size=(20, 10)), Resize(min_pixels=1024, min_side=28)).size == (45, 28)
    assert resized(photo, Resize(size=(64, 32))).size == (64, 32)
    padded = ImageOps.pad(photo, (64, 64), Pillow.Resampling.BILINEAR, (0, 0, 0))
    assert resized(photo, Resize(size=(64,), filter="bilinear")) == padded
    assert resized(photo, Resize()) is photo


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_the_header_gives_the_size_that_decoding_does(kind):
    rng = random.Random(0)
    for orientation in range(9):
        exif = Pillow.Exif()
        exif[0x112] = orientation
        stored = Pillow.new("RGB", (rng.randrange(1, 900), rng.randrange(1, 900)))
        data = encoded(stored, kind, **{"exif": exif} if orientation else {})
        for ignores_exif, is_low_detail in itertools.product([False, True], repeat=2):
            image = Image(data, is_low_detail=is_low_detail)
            assert image.size(ignores_exif=ignores_exif) == image.decode(ignores_exif=ignores_exif).size


def test_a_resized_size_is_known_without_the_pixels():
    rng = random.Random(0)
    choices = {
        "max_pixels": [None, 900],
        "min_pixels": [None, 400],
        "min_side": [None, 2],
        "max_side": [None, 50],
        "size": [None, None, (9,), (9, 7)],
        "scales_by_height": [False, True],
    }
    for _ in range(500):
        resize = Resize(**{name: rng.choice(values) for name, values in choices.items()})
        size = Size(*(rng.randrange(1, rng.choice([5, 60, 900])) for _ in range(2)))
        assert resized(Pillow.new("L", size), resize).size == resized_size(size, resize), (size, resize)
