"""Holds an image in a message, as its bytes or as the user's own file. Pillow is imported only to decode one."""

import base64
import hashlib
import io
import re
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from llmctl.core import limits
from llmctl.core.errors import RequestError

if TYPE_CHECKING:
    import PIL.Image

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".heic")
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,", re.IGNORECASE)
_LOW_DETAIL = (512, 512)  # An image sent with "detail": "low" is shrunk to fit this, as at OpenAI.
_LONGEST_PATH = 1024
_SIXTEEN_TO_EIGHT_BITS = 257  # 65535 / 255.
_MODES_THAT_SCALE_DIFFERENTLY = ("1", "P", "LA", "RGBA", "CMYK")  # Than the same picture in RGB would.
_ORIENTATION = 0x0112  # The EXIF tag.
_SIDEWAYS = (5, 6, 7, 8)  # The orientations that swap a photo's width and height.
_PNG_METADATA = (b"eXIf", b"exif", b"XML:com.adobe.xmp")  # A PNG with none of these names has no orientation.


class Size(NamedTuple):
    """A picture's size, in the order that Pillow takes."""

    width: int
    height: int

    @property
    def pixels(self) -> int:
        return self.width * self.height


def in_rgb(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    """Returns a picture in RGB, with any transparency dropped."""
    if picture.mode == "RGB":
        return picture
    # Pillow warns when a palette with transparency goes straight to RGB.
    return (picture.convert("RGBA") if picture.has_transparency_data else picture).convert("RGB")


def bad_image(message: str, fix: str | None = None, *, subcode: str | None = None, **details: Any) -> RequestError:
    """Returns the error for a request whose image cannot be used."""
    return RequestError(message, fix, param="messages", code="invalid_image", subcode=subcode, **details)


def names_image(text: Any) -> bool:
    """Returns whether a value looks like the path of an image file, going by its suffix."""
    return isinstance(text, str) and len(text) < _LONGEST_PATH and text.strip().lower().endswith(SUFFIXES)


def not_data(param: str) -> RequestError:
    """Returns the error for an image that a client gave by address, path or file id in the field `param`."""
    message = "An image must be sent as data, in base64: llmctl fetches no address, and opens no path or stored file."
    return RequestError(message, param=param, code="invalid_image", subcode="image_not_data")


def reads_no_images() -> RequestError:
    """Returns the error for a request that sends an image to a model which reads only text."""
    message = "This model reads no images."
    fix = "`llmctl inspect-adapter` says why."
    return RequestError(message, fix, param="messages", code="images_unsupported", subcode="text_only")


@dataclass(frozen=True, repr=False)
class Image:
    """An image in a message: its bytes, a file that holds them, or an address that is never fetched.

    No JSON value becomes an Image by itself, so a `path` is always the user's own, and never a client's.
    """

    data: bytes | None = None
    path: Path | None = None  # Read when the bytes are first needed, so that a file's rows need not hold them all.
    address: str | None = None  # Never fetched. A training row that has one still shows its system prompt.
    is_low_detail: bool = False

    @classmethod
    def from_file(cls, path: Path) -> "Image":
        """Returns the image in a file, which is read and decoded now so that a fault shows before a model loads."""
        image = cls(path=path).loaded()
        image.decode()
        return image

    @classmethod
    def from_url(cls, url: str) -> "Image":
        """Returns the image in a base64 `data:` URL. Raises RequestError for any other URL."""
        if not (start := _DATA_URL.match(url)):
            raise not_data("messages")
        return cls.from_base64(url[start.end() :])

    @classmethod
    def from_base64(cls, text: str) -> "Image":
        """Returns the image that base64 text holds. Raises RequestError if the text is invalid or too long."""
        decoded_size = len(text) * 3 // 4 - 2  # Up to two of the bytes are padding.
        cls()._check_size(decoded_size)
        try:
            return cls(base64.b64decode("".join(text.split()), validate=True))
        except ValueError:
            raise bad_image("An image's data is not valid base64.", subcode="not_base64") from None

    def __repr__(self) -> str:
        return f"Image({self.path or self.address or self.digest})"

    def check(self) -> None:
        """Raises RequestError for what shows without reading the image: an address, or a missing or oversized file."""
        if self.address:
            raise bad_image(f"llmctl does not fetch {self.address:.100}.", "Download the image, and give its path.")
        if self.data is None and self.path:
            try:
                if not self.path.is_file():
                    fault = "is not a file" if self.path.exists() else "does not exist"
                    raise bad_image(f"The image {self.path} {fault}.")
                self._check_size(self.path.stat().st_size)
            except OSError as error:
                raise self._unreadable_error(error) from error

    def read(self) -> bytes:
        """Returns the image's bytes, still encoded, from memory or from its file."""
        self.check()
        if self.data is not None or not self.path:
            return self.data or b""
        try:
            return self.path.read_bytes()
        except OSError as error:
            raise self._unreadable_error(error) from error

    def loaded(self) -> "Image":
        """Returns the image with its bytes in memory, so that no later change to its file reaches it."""
        return self if self.data is not None else replace(self, data=self.read())

    @cached_property
    def digest(self) -> str:
        """Returns a hash of the image's bytes, marked if the image is to be read in low detail."""
        digest = hashlib.sha256(self.read()).hexdigest()
        return f"{digest}-low" if self.is_low_detail else digest

    def url(self) -> str:
        """Returns the image as a `data:` URL with its true media type, which other servers go by."""
        data = self.read()
        media_type = self._open(data).get_format_mimetype()
        if media_type == "image/mpo":  # Pillow's name for a camera's JPEG that holds several frames.
            media_type = "image/jpeg"
        return f"data:{media_type};base64,{base64.b64encode(data).decode()}"

    def size(self, *, ignores_exif: bool = False) -> Size:
        """Returns the size that `decode` gives, from the file's header."""
        import PIL.Image

        data = self.read()
        opened = self._open(data)
        size = Size(*opened.size)
        try:
            if not ignores_exif and _is_stored_sideways(opened, data):
                size = Size(size.height, size.width)
        except Exception as error:
            raise self._damaged_error() from error
        if self.is_low_detail:
            blank = PIL.Image.new("1", size, None)  # With no colour, its memory is never written.
            blank.thumbnail(_LOW_DETAIL)
            size = Size(*blank.size)
        return size

    def decode(
        self, *, ignores_exif: bool = False, drops_alpha: bool = False, keeps_mode: bool = False
    ) -> "PIL.Image.Image":
        """Returns the image's pixels. By default they are as a viewer shows them: upright, over white, and in RGB."""
        import PIL.Image
        from PIL import ImageOps

        opened = self._open(self.read())
        try:
            opened.load()
            if not ignores_exif:
                ImageOps.exif_transpose(opened, in_place=True)
            picture: PIL.Image.Image = opened
            if picture.mode.startswith("I"):  # Converting would clip its 16 bits.
                picture = picture.convert("I").point(lambda value: value / _SIXTEEN_TO_EIGHT_BITS)
            if picture.has_transparency_data and not drops_alpha:
                white = PIL.Image.new("RGBA", picture.size, "white")
                picture = PIL.Image.alpha_composite(white, picture.convert("RGBA"))
            if not keeps_mode or picture.mode not in _MODES_THAT_SCALE_DIFFERENTLY:
                picture = in_rgb(picture)
        except Exception as error:  # Each decoder raises errors of its own.
            raise self._damaged_error() from error
        if self.is_low_detail:
            picture.thumbnail(_LOW_DETAIL)
        return picture

    def _open(self, data: bytes) -> "PIL.ImageFile.ImageFile":
        """Opens encoded bytes with Pillow, reading only the header. Refuses an unknown format, or too many pixels."""
        import PIL.Image

        megapixels = limits.IMAGE_PIXELS // 1_000_000
        too_large = bad_image(
            f"{self._subject} has over {megapixels} megapixels.", subcode="image_pixels", values=[megapixels]
        )
        try:
            with warnings.catch_warnings(action="ignore"):
                opened = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
        except PIL.Image.DecompressionBombError:
            raise too_large from None
        except Exception as error:
            message = f"{self._subject} is not a PNG, JPEG, WebP, GIF, BMP or TIFF picture."
            raise bad_image(message, subcode="not_an_image") from error
        if opened.width * opened.height > limits.IMAGE_PIXELS:
            raise too_large
        return opened

    @property
    def _subject(self) -> str:
        """Returns the words with which an error's sentence names this image."""
        return f"The image {self.path}" if self.path else "An image"

    def _check_size(self, size: int) -> None:
        """Raises RequestError if an image of this many bytes is over the limit."""
        if size > limits.IMAGE_BYTES:
            mebibytes = limits.IMAGE_BYTES // limits.MIB
            raise bad_image(f"{self._subject} is over {mebibytes} MiB.", subcode="image_bytes", values=[mebibytes])

    def _damaged_error(self) -> RequestError:
        return bad_image(f"{self._subject} is damaged or cut off.", subcode="damaged_image")

    def _unreadable_error(self, error: OSError) -> RequestError:
        return bad_image(f"Cannot read the image {self.path!s:.200}: {error.strerror}.")


def _is_stored_sideways(opened: "PIL.ImageFile.ImageFile", data: bytes) -> bool:
    """Returns whether turning an opened image upright will swap the width and the height that Pillow gives for it."""
    if opened.format == "TIFF":  # Pillow turns these itself, and gives the upright size from the start.
        return False
    # A PNG's metadata may follow its pixels, so Pillow decodes them all to look for it.
    if opened.format == "PNG" and not any(name in data for name in _PNG_METADATA):
        return False
    return opened.getexif().get(_ORIENTATION) in _SIDEWAYS
