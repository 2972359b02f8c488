"""Downloads the files that requests name by URL, from the hosts that the operator allows.

A URL lets a client choose where the server connects. So every host is checked, including that of each redirect, and
the connection goes to an address that was checked. A name cannot resolve one way for the check and another way later.
aiohttp is imported by the first download, so a server that downloads nothing does not pay for it.
"""

import asyncio
import contextlib
import functools
import importlib
import ipaddress
import os
import re
import socket
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import SplitResult, quote, urljoin, urlsplit

from inferry.core.about import __version__
from inferry.core.errors import Forbidden, InvalidInput, TooLarge, Unavailable, show

if TYPE_CHECKING:
    from aiohttp import ClientResponse

TIMEOUT_S = 30.0
MAX_REDIRECTS = 5
MAX_URLS = 256
CONNECT_TIMEOUT_S = 10
_MAX_DOWNLOADS_PER_REQUEST = 16
_MAX_DOWNLOADS = 512
#: All downloads in progress may hold this many times the limit of one request.
_TOTAL_BYTES_FACTOR = 4
_MAX_HEADERS = 128
_MAX_HEADER_BYTES = 16 << 10
#: These IPv6 ranges lead to the IPv4 address in their last 32 bits.
_TRANSLATED = [ipaddress.ip_network(network) for network in ("64:ff9b::/96", "::/96", "::ffff:0:0/96")]
#: `is_global` is also true of some addresses outside this range, such as the old site-local ones.
_PUBLIC_IPV6 = ipaddress.ip_network("2000::/3")

#: An address family and a socket address, as `getaddrinfo` returns them.
Address = tuple[socket.AddressFamily, Any]
Resolver = Callable[[str, int], Awaitable[list[Address]]]


async def _resolve(host: str, port: int) -> list[Address]:
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return [(entry[0], entry[4]) for entry in found]


class UrlFetcher:
    """Downloads the files of requests. It implements `engine.requests.media.Fetcher`.

    Each of `hosts` is a name, `*.domain`, an address, or `*` for any public address, and may have a port.
    The files of one request may add up to `max_bytes`.
    """

    def __init__(
        self, hosts: Iterable[str], max_bytes: int, *, resolver: Resolver = _resolve, timeout_s: float = TIMEOUT_S
    ) -> None:
        self._rules = [_parse_rule(host) for host in ([hosts] if isinstance(hosts, str) else hosts)]
        self._max_bytes = max_bytes
        self._resolver = resolver
        self._timeout_s = timeout_s
        self._running = 0
        self._held_bytes = 0

    @contextlib.contextmanager
    def __call__(self, count: int) -> Iterator[Callable[[str], Awaitable[bytes]]]:
        if count > MAX_URLS:
            raise TooLarge(f"expected at most {MAX_URLS} URLs in a request, got {count}")
        slots, received = asyncio.Semaphore(_MAX_DOWNLOADS_PER_REQUEST), 0
        deadline = time.monotonic() + self._timeout_s

        def account(size: int) -> None:
            nonlocal received
            received += size
            self._held_bytes += size
            if received > self._max_bytes:
                raise TooLarge(f"the request's downloads are over {self._max_bytes} bytes (--max-request-mb)")
            if self._held_bytes > _TOTAL_BYTES_FACTOR * self._max_bytes:
                raise Unavailable("the server is downloading too many large files at once")

        async def fetch(url: str) -> bytes:
            try:
                async with asyncio.timeout(deadline - time.monotonic()), slots:
                    return await self._download(url, account)
            except TimeoutError:
                raise InvalidInput(f"{_shown(url)} was not downloaded within {self._timeout_s:g} s") from None

        try:
            yield fetch
        finally:
            self._held_bytes -= received

    async def _download(self, url: str, account: Callable[[int], None]) -> bytes:
        if self._running >= _MAX_DOWNLOADS:
            raise Unavailable("the server is downloading too many files at once")
        self._running += 1
        try:
            for _ in range(MAX_REDIRECTS + 1):
                async with await self._checked_get(url) as response:
                    if response.status == 200:
                        return await self._read(url, response, account)
                    if response.status not in (301, 302, 303, 307, 308) or "location" not in response.headers:
                        raise InvalidInput(f"{_shown(url)} answered with status {response.status}")
                    url = urljoin(url, response.headers["location"])
            raise InvalidInput(f"{_shown(url)} was reached by over {MAX_REDIRECTS} redirects")
        except (OSError, ValueError) as error:
            raise InvalidInput(f"cannot download {_shown(url)}: {getattr(error, 'strerror', '') or error}") from None
        finally:
            self._running -= 1

    async def _checked_get(self, url: str) -> contextlib.AbstractAsyncContextManager["ClientResponse"]:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise InvalidInput(f"expected an http or https URL, got {_shown(url)}")
        if "@" in parts.netloc:
            raise InvalidInput("expected a URL with no user name or password in it")
        host = _normalise_host(parts.hostname)
        addresses = await self._allowed_addresses(host, parts.port or (443 if parts.scheme == "https" else 80))
        return _get(addresses, host, parts)

    async def _read(self, url: str, response: "ClientResponse", account: Callable[[int], None]) -> bytes:
        if (response.content_length or 0) > self._max_bytes:
            raise TooLarge(f"{_shown(url)} is over the limit of {self._max_bytes} bytes (--max-request-mb)")
        chunks = []
        async for chunk in response.content.iter_any():
            account(len(chunk))
            chunks.append(chunk)
        return b"".join(chunks)

    async def _allowed_addresses(self, host: str, port: int) -> list[Address]:
        rules = [name for name, wanted in self._rules if wanted in (None, port)]
        named = any(name == host or (name.startswith("*.") and host.endswith(name[1:])) for name in rules)
        if not named and "*" not in rules:
            raise Forbidden(f"this server may not download from {show(host)}, port {port}; see --allow-url-host")
        allowed = []
        for family, address in await self._resolver(host, port):
            ip = _destination(address[0])
            public = ip.is_global and not ip.is_multicast and (ip.version == 4 or ip in _PUBLIC_IPV6)
            # A named host may be private. A link-local address (such as cloud metadata) needs its own rule.
            if public or (named and (not ip.is_link_local or str(ip) in rules)):
                allowed.append((family, address))
        if not allowed:
            raise Forbidden(f"{show(host)} is not at a public address; see --allow-url-host")
        return allowed


class _CheckedAddresses:
    """An aiohttp resolver that returns only the addresses that passed the check."""

    def __init__(self, addresses: list[Address]) -> None:
        self._addresses = addresses

    async def resolve(self, host: str, port: int, family: int) -> list[dict[str, Any]]:
        return [
            {"hostname": host, "host": address[0], "port": address[1], "family": kind, "proto": 0, "flags": 0}
            for kind, address in self._addresses
        ]


@contextlib.asynccontextmanager
async def _get(addresses: list[Address], host: str, parts: SplitResult) -> AsyncIterator["ClientResponse"]:
    """Send one GET to the first of `addresses` that accepts it, and raise `OSError` if that fails.

    No cookie or header of the client is sent. No proxy is used, no redirect is followed and nothing is decompressed.
    """
    await asyncio.to_thread(importlib.import_module, "aiohttp")  # The first import would stall the event loop.
    import aiohttp
    import yarl

    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    target = quote(target, "%/?:@!$&'()*+,;=[]", errors="surrogateescape")
    # aiohttp skips its resolver for a host that looks like an IP address, so the URL has a placeholder for the host.
    url = yarl.URL(f"{parts.scheme}://checked.invalid{target}", encoded=True)
    authority = (f"[{host}]" if ":" in host else host) + (f":{parts.port}" if parts.port else "")
    resolver, tls = cast(Any, _CheckedAddresses(addresses)), _tls() if parts.scheme == "https" else True
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(resolver=resolver, force_close=True, happy_eyeballs_delay=None),
        headers={"host": authority, "user-agent": f"inferry/{__version__}", "accept-encoding": "identity"},
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S),
        cookie_jar=aiohttp.DummyCookieJar(),
        trust_env=False,
        auto_decompress=False,
        max_headers=_MAX_HEADERS,
        max_field_size=_MAX_HEADER_BYTES,
    )
    try:
        async with session, session.get(url, allow_redirects=False, ssl=tls, server_hostname=host) as response:
            yield response
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
        raise OSError(failure_reason(error)) from None


def failure_reason(error: Exception) -> str:
    """Say why an aiohttp request failed. aiohttp's own messages may hold the URL's query or a private address."""
    import aiohttp

    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return f"no answer in {CONNECT_TIMEOUT_S} s"
    if isinstance(error, aiohttp.ClientPayloadError | aiohttp.ServerDisconnectedError):
        return "the connection closed before the answer was whole"
    if isinstance(error, aiohttp.ClientResponseError | aiohttp.http.HttpProcessingError):
        return "the answer is not HTTP/1.1, or its headers are over the size limit"
    cause = error.__cause__ or error
    if isinstance(cause, ssl.SSLError | socket.gaierror):
        return cause.strerror or str(cause)
    return os.strerror(cause.errno) if isinstance(cause, OSError) and cause.errno else "the connection failed"


def _parse_rule(text: str) -> tuple[str, int | None]:
    try:
        parts = urlsplit("//" + (f"[{text}]" if text.count(":") > 1 and "[" not in text else text))
        if (name := parts.hostname) and not (parts.path or parts.query or parts.fragment or "@" in parts.netloc):
            domain = name.removeprefix("*.")
            return name if name == "*" else name.removesuffix(domain) + _normalise_host(domain), parts.port
    except ValueError:
        pass
    raise InvalidInput(f"--allow-url-host: expected HOST, HOST:PORT, *.DOMAIN or *, got {show(text)}")


def _normalise_host(text: str) -> str:
    """Normalise a host, and reject all else: glibc reads `*` as this machine, and may stop at a NUL, space or `%`."""
    if re.fullmatch(r"[0-9a-f.]*:[0-9a-f.:]+", text):
        return str(ipaddress.IPv6Address(text))
    host = text.encode("idna").decode().removesuffix(".")
    if not re.fullmatch(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*", host):
        raise ValueError("its host is neither a name nor an address")
    return host


def _destination(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Return the address that a connection really reaches: an IPv6 address may embed an IPv4 address."""
    ip = ipaddress.ip_address(text)
    if isinstance(ip, ipaddress.IPv4Address) or ip.is_loopback:
        return ip
    if any(ip in network for network in _TRANSLATED):
        return ipaddress.IPv4Address(int(ip) & 0xFFFFFFFF)
    return ip.sixtofour or ip


def _shown(url: str) -> str:
    """Quote a URL for a message. The query is left out, because it often holds a signature."""
    return show(url.partition("?")[0], 200)


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()
