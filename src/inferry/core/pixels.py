"""Decodes a Pillow image and converts its mode without losing the values of its pixels.

Pillow's own `convert` clips 16-bit, 32-bit and floating-point samples to the range from 0 to 255. Here they are scaled
where their range is known, and refused where it is not. Pillow is optional, so import this module only to decode.
"""

from typing import Any

import numpy as np
import PIL.Image
from PIL import ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, PLANAR_CONFIGURATION, SAMPLEFORMAT

from inferry.core.errors import InvalidInput
from inferry.core.tensors import Array

#: Pillow's modes with more than 8 bits per sample, and the dtype of each.
_WIDE_MODES = {"F": "=f4", "I": "=i4", "I;16": "<u2", "I;16L": "<u2", "I;16B": ">u2", "I;16N": "=u2"}
_NATIVE_RAW_MODES = {"F;32BF": "F;32NF", "I;32BS": "I;32NS", "I;16BS": "I;16NS"}
#: These are values of the TIFF tags SampleFormat, PhotometricInterpretation and PlanarConfiguration.
_UNSIGNED, _SIGNED = 1, 2
_WHITE_IS_ZERO = 0
_SEPARATE_PLANES = 2
_REMEDY = (
    "send an image of unsigned 8-bit or 16-bit values, or of floats from 0 to 1; "
    'a model can read the unscaled values with to_numpy(None) or to_pil("F")'
)


def decode(image: PIL.Image.Image) -> None:
    """Load the pixels of an image that has just been opened, and turn it upright."""
    try:
        if image.format == "TIFF":
            _correct_raw_modes(image)
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
    except Exception as error:  # Pillow's decoders raise exceptions of many types.
        raise InvalidInput(f"the image cannot be decoded: {error}") from None


def samples(image: PIL.Image.Image) -> Array:
    """Return the values in the file. Pillow reads unsigned 32-bit TIFFs as signed, and signed 8-bit as unsigned."""
    values = np.array(image)
    sample_format = _tag(image, SAMPLEFORMAT, _UNSIGNED)
    if image.format == "TIFF" and (image.mode, sample_format) == ("I", _UNSIGNED):
        return values.view(np.uint32)
    if (image.mode, sample_format) == ("L", _SIGNED):
        return values.view(np.int8)
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def convert(image: PIL.Image.Image, mode: str | None) -> PIL.Image.Image:
    """Scale the samples for a mode of 8 bits or fewer, and keep their values for a wider mode or for `None`."""
    is_signed = _tag(image, SAMPLEFORMAT, _UNSIGNED) == _SIGNED
    if image.mode in _WIDE_MODES or is_signed:
        mode = mode or ("I" if is_signed else image.mode)
        if mode in _WIDE_MODES:
            return _with_same_values(image, mode)
        image = _scaled_to_eight_bits(image)
    return image if mode in (None, image.mode) else image.convert(mode)


def _with_same_values(image: PIL.Image.Image, mode: str) -> PIL.Image.Image:
    values = samples(image)
    with np.errstate(invalid="ignore"):
        converted = values.astype(_WIDE_MODES[mode], copy=False)
    if mode != "F" and not np.array_equal(converted, values):
        raise InvalidInput(f"the image has {_describe(values)}, which mode {mode!r} cannot hold; {_REMEDY}")
    if mode == image.mode:
        return image
    return PIL.Image.frombytes(mode, image.size, converted.tobytes())


def _scaled_to_eight_bits(image: PIL.Image.Image) -> PIL.Image.Image:
    values = samples(image)
    # Pillow scales a PGM file of more than 8 bits to 16 bits, and gives it mode I.
    if values.dtype == np.uint16 or (image.mode, image.format) == ("I", "PPM"):
        scaled = values >> (_tag(image, BITSPERSAMPLE, 16) - 8)
    # Resampling can leave a float just outside its range, so half of an 8-bit step is allowed at each end.
    elif image.mode == "F" and values.min() > -0.5 / 255 and values.max() < 255.49 / 255:
        scaled = np.rint(values * 255)
    else:
        raise InvalidInput(f"the image has {_describe(values)}, so its scale from black to white is unknown; {_REMEDY}")
    grey = scaled.astype(np.uint8)
    if _tag(image, PHOTOMETRIC_INTERPRETATION, -1) == _WHITE_IS_ZERO:  # Pillow inverts only up to 8 bits.
        grey = 255 - grey
    if (transparent := image.info.get("transparency")) is not None:
        return PIL.Image.fromarray(np.dstack([grey, (values != transparent) * np.uint8(255)]))
    return PIL.Image.fromarray(grey)


def _describe(values: Array) -> str:
    if np.isnan(lowest := values.min()):
        return f"{values.dtype} values that include NaN"
    return f"{values.dtype} values from {lowest!s} to {values.max()!s}"


def _tag(image: PIL.Image.Image, number: int, default: int) -> int:
    """Return a TIFF tag's value for the first channel, or the default if the image has no such tag."""
    value = getattr(image, "tag_v2", {}).get(number, default)
    return int(value[0] if isinstance(value, tuple) else value)


def _correct_raw_modes(image: Any) -> None:
    """Correct the two layouts of wide TIFF samples that Pillow would decode as noise."""
    has_wide_planes = _tag(image, PLANAR_CONFIGURATION, 1) == _SEPARATE_PLANES and _tag(image, BITSPERSAMPLE, 8) == 16
    for index, tile in enumerate(image.tile):
        raw_mode, *others = tile.args
        if tile.codec_name == "libtiff":  # libtiff has already put the samples in the machine's byte order.
            raw_mode = _NATIVE_RAW_MODES.get(raw_mode, raw_mode)
        elif has_wide_planes and len(raw_mode) == 1:  # Pillow names only the channel, which implies 8 bits.
            raw_mode += ";16B" if image.tag_v2.prefix == b"MM" else ";16L"
        image.tile[index] = tile._replace(args=(raw_mode, *others))
