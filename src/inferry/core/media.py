"""Images, audio and video, as a model receives them and as a client may send them."""

import dataclasses
import io
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeAlias

import numpy as np

from inferry.core.errors import InvalidInput, Unsupported, show
from inferry.core.install_advice import how_to_install
from inferry.core.tensors import Array

if TYPE_CHECKING:
    import PIL.Image

MediaKind: TypeAlias = Literal["image", "audio", "video"]

#: An image of this size takes about 200 MB once decoded, however small its file is.
MAX_PIXELS = 64_000_000
#: Pillow supports many more formats, including PostScript, for which it runs another program.
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_CONTAINERS = rb"OggS|\x1aE\xdf\xa3|....(?:ftyp|moov|mdat|wide|free|styp)|0&\xb2u"


@dataclasses.dataclass(frozen=True, repr=False)
class Media:
    """The base of `Image`, `Audio` and `Video`. `data` holds the file's bytes, still encoded."""

    data: bytes

    kind: ClassVar[MediaKind]
    _magic: ClassVar[re.Pattern[bytes]]
    _expected: ClassVar[str]

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes):
            raise TypeError(f"{type(self).__name__} takes a file's bytes, not {type(self.data).__name__}")

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file, without decoding it."""
        return cls(Path(path).read_bytes())

    def __repr__(self) -> str:
        return f"<inferry.{type(self).__name__} of {len(self.data)} bytes>"

    def _check(self) -> None:
        """Reject data whose first bytes do not match this kind of file. Decoding is left to the model."""
        if not self._magic.match(self.data):
            raise InvalidInput(f"expected {self._expected}, got {show(self.data, 30)}")


class Image(Media):
    """An image file. `to_pil` and `to_numpy` decode it, and need the `media` extra."""

    kind = "image"
    _magic = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|GIF8|BM|II[*+]\0|MM\0[*+]|....ftyp|P[1-6]\s", re.DOTALL)
    _expected = "an image (JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or PPM)"

    @classmethod
    def from_pil(cls, image: "PIL.Image.Image", format: str | None = None) -> Self:
        """Encode an image. The default format is PNG, or TIFF for a mode whose values PNG cannot hold."""
        file = io.BytesIO()
        image.save(file, format or ("TIFF" if image.mode in ("F", "I", "I;16L") else "PNG"))
        return cls(file.getvalue())

    def to_pil(self, mode: str | None = "RGB") -> "PIL.Image.Image":
        """Decode the image and turn it upright, as its EXIF data says. `None` keeps the file's own mode.

        For an 8-bit mode, unsigned 16-bit values and floats from 0 to 1 are scaled, and other wide values raise
        `InvalidInput` because their scale is unknown. The modes "F", "I" and "I;16" keep the values unscaled.
        """
        image = self._open()
        from inferry.core import pixels

        pixels.decode(image)
        return pixels.convert(image, mode)

    def to_numpy(self, mode: str | None = "RGB") -> Array:
        """Like `to_pil`, but return an array: (height, width, 3) of uint8 for RGB. `None` keeps the file's values."""
        image = self._open()
        from inferry.core import pixels

        pixels.decode(image)
        return pixels.samples(image) if mode is None else np.array(pixels.convert(image, mode))

    def _check(self) -> None:
        super()._check()
        try:
            self._open()
        except Unsupported:  # Without Pillow, the model must have its own decoder.
            return

    def _open(self) -> "PIL.Image.Image":
        """Open the image, reading only its header."""
        pillow = _pillow()
        pillow.init()
        formats = [name for name in _IMAGE_FORMATS if name in pillow.OPEN]
        try:
            image: PIL.Image.Image = pillow.open(io.BytesIO(self.data), formats=formats)
        except (pillow.DecompressionBombError, pillow.DecompressionBombWarning):
            raise InvalidInput(f"expected an image of at most {MAX_PIXELS} pixels, got a far larger one") from None
        except Exception:
            raise InvalidInput(f"expected {self._expected}, got {show(self.data, 30)}") from None
        if image.width * image.height > MAX_PIXELS:
            raise InvalidInput(f"expected an image of at most {MAX_PIXELS} pixels, got {image.width}x{image.height}")
        return image


class Audio(Media):
    """An audio file."""

    kind = "audio"
    _magic = re.compile(
        rb"(?:RIF[FX]|RF64)....WAVE|fLaC|ID3|\xff[\xe0-\xff]|FORM....AIF|#!AMR|caff|\.snd|" + _CONTAINERS, re.DOTALL
    )
    _expected = "an audio file (WAV, FLAC, MP3, AAC, Ogg, MP4, WebM, AIFF, AMR, CAF, AU or WMA)"


class Video(Media):
    """A video file."""

    kind = "video"
    _magic = re.compile(rb"RIFF....AVI |FLV\x01|GIF8|\0\0\x01[\xba\xb3]|G.{187}G|" + _CONTAINERS, re.DOTALL)
    _expected = "a video file (MP4, QuickTime, WebM, Matroska, AVI, MPEG, Ogg, FLV, WMV or GIF)"


MEDIA: dict[str, type[Media]] = {kind.kind: kind for kind in (Image, Audio, Video)}


def to_file_bytes(value: Any) -> Any:
    """Return the bytes of a `Media`, a path, an open file or a Pillow image. Return any other value unchanged."""
    if isinstance(value, Media):
        return value.data
    if isinstance(value, os.PathLike):
        return Path(value).read_bytes()
    if hasattr(value, "read"):
        return value.read()
    if hasattr(value, "getbands"):
        return Image.from_pil(value if value.mode not in ("CMYK", "YCbCr", "HSV") else value.convert("RGB")).data
    return value


def _pillow() -> Any:
    try:
        import PIL.Image
    except ImportError:
        raise Unsupported(f"decoding an image needs Pillow; {how_to_install('PIL', 'media')}") from None
    return PIL.Image
