"""Converts an image that a browser cannot show, such as a TIFF, to a small PNG."""

from inferry.core.media import Image
from inferry.core.tensors import Buffer

_MAX_SIZE = (1024, 1024)


def to_png(body: Buffer) -> bytes:
    """The pixels are those that a model gets from `Image.to_pil`."""
    picture = Image(bytes(body)).to_pil()
    picture.thumbnail(_MAX_SIZE)
    return Image.from_pil(picture).data
