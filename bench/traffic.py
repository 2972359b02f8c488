"""Real traffic, in which every HTTP request has its own id, its own values and the headers that a proxy adds.

A workload adopts it by setting `real_traffic` and giving `REQUESTS` samples.
"""

import functools
import random
import tempfile
import uuid
from pathlib import Path

#: The number of different requests that the load generator cycles through.
REQUESTS = 20_000
#: The script with which wrk sends them.
SCRIPT = Path(__file__).with_name("traffic.lua")


@functools.cache
def proxy_headers(index):
    """Return the headers of the request with this index. Every server gets the same ones."""
    bits = random.Random(index).getrandbits
    return {
        "x-request-id": str(uuid.UUID(int=bits(128), version=4)),
        "traceparent": f"00-{bits(128):032x}-{bits(64):016x}-01",
        "x-forwarded-proto": "https",
        "user-agent": "python-requests/2.32.3",
        "accept": "*/*",
    }


def request_id(index):
    return proxy_headers(index)["x-request-id"]


@functools.cache
def request_file(call, folder):
    """Write the call's requests to a file, each after a line that holds its size, and return the file's path."""
    with tempfile.NamedTemporaryFile(dir=folder, suffix=".requests", delete=False) as file:
        for index in range(len(call.samples)):
            body, headers = call.http_request(index)
            headers = {"Host": "127.0.0.1", **headers, "Content-Length": len(body)}
            lines = [f"POST {call.path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
            request = "\r\n".join([*lines, "", ""]).encode() + body
            file.write(b"%d\n%b" % (len(request), request))
    return file.name
