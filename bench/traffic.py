"""Real traffic, in which every request has its own id, its own values and the headers that a proxy adds."""

import functools
import random
import uuid
from typing import NamedTuple

#: The number of different requests that a load generator cycles through.
REQUESTS = 20_000


class Request(NamedTuple):
    headers: dict[str, str]
    body: bytes
    #: The end of the body, if that is a large tensor. It is a view, so that requests can share memory.
    tensor: bytes | memoryview = b""


@functools.cache
def trace_headers(index):
    """Return the headers that differ for each request. Every server gets the same ones for an index."""
    bits = random.Random(index).getrandbits
    return {
        "x-request-id": str(uuid.UUID(int=bits(128), version=4)),
        "traceparent": f"00-{bits(128):032x}-{bits(64):016x}-01",
    }


def proxy_headers(index):
    common = {"x-forwarded-proto": "https", "user-agent": "python-requests/2.32.3", "accept": "*/*"}
    return trace_headers(index) | common


def request_id(index):
    return trace_headers(index)["x-request-id"]


def http_bytes(path, request):
    """Return the request as HTTP/1.1, up to its tensor."""
    headers = {"Host": "127.0.0.1", **request.headers, "Content-Length": len(request.body) + len(request.tensor)}
    lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode() + request.body
