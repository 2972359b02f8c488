"""What a rate does not show of Inferry's streams: whether all get on, and what a reader that stops costs."""

import contextlib
import json
import selectors
import socket
import time

from bench.servers import memory_mb

CLIENTS = 100


def least_share(server, seconds):
    """Of 100 endless streams, the chunks that the slowest got, as a share of the mean."""
    with contextlib.ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        counts = {stack.enter_context(_endless(server, "token")): 0 for _ in range(CLIENTS)}
        for connection in counts:
            selector.register(connection, selectors.EVENT_READ)
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            for key, _ in selector.select(1):
                counts[key.fileobj] += key.fileobj.recv(1 << 20).count(b"data: ")
    return min(counts.values()) / (sum(counts.values()) / len(counts))


def growth_with_a_stopped_reader(server, seconds):
    """Megabytes, from before the stream. Read, this one would carry hundreds of them a second."""
    before = memory_mb(server.pid)
    with _endless(server, "x" * 65536) as connection:
        if b"200 OK" not in connection.recv(1024):
            raise RuntimeError("the stream was refused")
        time.sleep(seconds)
        return memory_mb(server.pid) - before


def _endless(server, chunk):
    body = json.dumps({"prompt": chunk, "count": 2**62})
    connection = socket.create_connection(("127.0.0.1", server.ports["http"]), timeout=30)
    connection.sendall(
        f"POST {server.call.path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
    )
    return connection
