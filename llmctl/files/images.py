"""An image in a message: its bytes, or the user's own file. Pillow is imported only to decode one."""

import base64
import hashlib
import io
import re
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llmctl.core import limits
from llmctl.core.errors import RequestError

if TYPE_CHECKING:
    import PIL.Image

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".heic")
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,", re.IGNORECASE)
_LOW_DETAIL = (512, 512)  # As at OpenAI.


def bad_image(message: str, fix: str | None = None, *, subcode: str | None = None, **details: Any) -> RequestError:
    return RequestError(message, fix, param="messages", code="invalid_image", subcode=subcode, **details)


def names_image(text: Any) -> bool:
    return isinstance(text, str) and len(text) < 1024 and text.strip().lower().endswith(SUFFIXES)


def not_data(param: str) -> RequestError:
    message = "An image must be sent as data, in base64: llmctl fetches no address, and opens no path or stored file."
    return RequestError(message, param=param, code="invalid_image", subcode="image_not_data")


def reads_no_images() -> RequestError:
    message, fix = "This model reads no images.", "`llmctl inspect-adapter` says why."
    return RequestError(message, fix, param="messages", code="images_unsupported", subcode="text_only")


@dataclass(frozen=True, repr=False)
class Image:
    """JSON cannot spell one, so a `path` is never a client's."""

    data: bytes | None = None
    path: Path | None = None  # Read when the bytes are first needed, so that a file's rows need not hold them all.
    address: str | None = None  # Never fetched. A training row that has one still shows its system prompt.
    is_low_detail: bool = False

    @classmethod
    def from_file(cls, path: Path) -> "Image":
        """Read and tried now, so that a fault shows before a model loads."""
        image = cls(path=path).loaded()
        image.decode()
        return image

    @classmethod
    def from_url(cls, url: str) -> "Image":
        if not (start := _DATA_URL.match(url)):
            raise not_data("messages")
        return cls.from_base64(url[start.end() :])

    @classmethod
    def from_base64(cls, text: str) -> "Image":
        cls()._check_size(len(text) * 3 // 4 - 2)
        try:
            return cls(base64.b64decode("".join(text.split()), validate=True))
        except ValueError:
            raise bad_image("An image's data is not valid base64.", subcode="not_base64") from None

    def __repr__(self) -> str:
        return f"Image({self.path or self.address or self.digest})"

    def check(self) -> None:
        """What can be known of its file without reading it."""
        if self.address:
            raise bad_image(f"llmctl does not fetch {self.address:.100}.", "Download the image, and give its path.")
        if self.data is None and self.path:
            try:
                if not self.path.is_file():
                    raise bad_image(
                        f"The image {self.path} {'is not a file' if self.path.exists() else 'does not exist'}."
                    )
                self._check_size(self.path.stat().st_size)
            except OSError as error:
                raise self._unreadable(error) from error

    def read(self) -> bytes:
        self.check()
        if self.data is not None or not self.path:
            return self.data or b""
        try:
            return self.path.read_bytes()
        except OSError as error:
            raise self._unreadable(error) from error

    def loaded(self) -> "Image":
        """One that no later change to the file reaches."""
        return self if self.data is not None else replace(self, data=self.read())

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.read()).hexdigest() + "-low" * self.is_low_detail

    def url(self) -> str:
        """Other servers go by the media type."""
        data = self.read()
        kind = self._open(data).get_format_mimetype()
        return f"data:{'image/jpeg' if kind == 'image/mpo' else kind};base64,{base64.b64encode(data).decode()}"

    def decode(self, *, ignores_exif: bool = False, drops_alpha: bool = False) -> "PIL.Image.Image":
        """Returns it in RGB. By default that is as a viewer shows it: upright, and over white."""
        import PIL.Image
        from PIL import ImageOps

        opened = self._open(self.read())
        try:
            picture = opened if ignores_exif else ImageOps.exif_transpose(opened)
            if picture.mode.startswith("I"):  # Converting would clip its 16 bits.
                picture = picture.convert("I").point(lambda value: value / 257)
            if picture.has_transparency_data and not drops_alpha:
                white = PIL.Image.new("RGBA", picture.size, "white")
                picture = PIL.Image.alpha_composite(white, picture.convert("RGBA"))
            # Pillow warns when a palette with transparency goes straight to RGB.
            picture = (picture.convert("RGBA") if picture.has_transparency_data else picture).convert("RGB")
        except Exception as error:  # Each decoder has its own.
            raise bad_image(f"{self._named} is damaged or cut off.", subcode="damaged_image") from error
        if self.is_low_detail:
            picture.thumbnail(_LOW_DETAIL)
        return picture

    def _open(self, data: bytes) -> "PIL.ImageFile.ImageFile":
        """Reads only the header."""
        import PIL.Image

        most = limits.IMAGE_PIXELS // 1_000_000
        too_large = bad_image(f"{self._named} has over {most} megapixels.", subcode="image_pixels", values=[most])
        try:
            with warnings.catch_warnings(action="ignore"):
                opened = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
        except PIL.Image.DecompressionBombError:
            raise too_large from None
        except Exception as error:
            message = f"{self._named} is not a PNG, JPEG, WebP, GIF, BMP or TIFF picture."
            raise bad_image(message, subcode="not_an_image") from error
        if opened.width * opened.height > limits.IMAGE_PIXELS:
            raise too_large
        return opened

    @property
    def _named(self) -> str:
        return f"The image {self.path}" if self.path else "An image"

    def _check_size(self, size: int) -> None:
        if size > limits.IMAGE_BYTES:
            most = limits.IMAGE_BYTES // limits.MIB
            raise bad_image(f"{self._named} is over {most} MiB.", subcode="image_bytes", values=[most])

    def _unreadable(self, error: OSError) -> RequestError:
        return bad_image(f"Cannot read the image {self.path!s:.200}: {error.strerror}.")
