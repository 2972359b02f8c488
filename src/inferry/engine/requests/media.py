"""Decodes and downloads a request's media before it is queued, so that no worker waits for a download."""

import asyncio
import binascii
import re
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias
from urllib.parse import unquote_to_bytes

from msgspec.structs import replace

from inferry.core.errors import BadRow, Error, InvalidInput, show
from inferry.core.request import Request
from inferry.core.signature import Signature
from inferry.core.tensors import RawTensor
from inferry.core.values import from_base64
from inferry.engine.requests.validation import RequestInfo, RequestValidator

#: Takes the number of a request's URLs, and returns a context manager that provides the download function.
Fetcher: TypeAlias = Callable[[int], AbstractContextManager[Callable[[str], Awaitable[bytes]]]]

_URL = re.compile(rb"\s*[a-zA-Z][a-zA-Z0-9+.-]{0,15}://")
_DATA_URI = re.compile(rb"\s*data:([^,]{0,256}),", re.IGNORECASE)
_BASE64 = re.compile(rb"[\w+/=\s-]+")


def decode(inputs: Mapping[str, RawTensor], names: Sequence[str]) -> tuple[dict[str, RawTensor], list[tuple[str, int]]]:
    """Return the inputs with base64 and data URIs decoded, and the input name and row of each remaining URL."""
    decoded, urls = dict(inputs), []
    for name in filter(inputs.__contains__, names):
        tensor = inputs[name]
        files = list(tensor.data)
        for row, value in enumerate(files):
            if _URL.match(value):
                urls.append((name, row))
            else:
                try:
                    files[row] = _decode(value)
                except binascii.Error:
                    expected = "expected a file's bytes, base64, a data URI or a URL"
                    raise BadRow(f"input {show(name)}: {expected}, got {show(value)}", row, len(files)) from None
        decoded[name] = RawTensor("BYTES", tensor.shape, files, "bytes", tensor.missing)
    return decoded, urls


def validate_and_decode(
    signature: Signature, request: Request
) -> tuple[dict[str, RawTensor], RequestInfo, list[tuple[str, int]]]:
    """Validate and decode a request in one function, which a helper process can run."""
    validator = RequestValidator(signature)
    inputs, info = validator.validate(request)
    decoded, urls = decode(inputs, validator.media)
    return decoded, info, urls


async def download(inputs: dict[str, RawTensor], urls: list[tuple[str, int]], fetcher: Fetcher) -> None:
    """Replace each URL in the result of `decode` with its file. The first failure cancels the other downloads."""

    async def download_one(name: str, row: int) -> None:
        files = inputs[name].data
        try:
            files[row] = await fetch(files[row].strip().decode(errors="replace"))
        except InvalidInput as error:
            raise BadRow(f"input {show(name)}: {error}", row, len(files)) from None
        except Error as error:
            raise type(error)(f"input {show(name)}, row {row}: {error}") from None

    for name in {name for name, _ in urls}:
        inputs[name] = replace(inputs[name], data=list(inputs[name].data))
    with fetcher(len(urls)) as fetch:
        await all_or_none(download_one(name, row) for name, row in urls)


async def all_or_none(downloads: Iterable[Coroutine[Any, Any, None]]) -> None:
    tasks = list(map(asyncio.create_task, downloads))
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _decode(value: bytes) -> bytes:
    if uri := _DATA_URI.match(value):
        value = value[uri.end() :]
        value = unquote_to_bytes(value) if b"%" in value else value
        if not uri[1].lower().endswith(b";base64"):
            return value
    elif not _BASE64.fullmatch(value, 0, 1024) or re.match(rb"P[1-6]\s", value):  # Only PPM can look like base64.
        return value
    return from_base64(value.rstrip(b"= \t\r\n"))
