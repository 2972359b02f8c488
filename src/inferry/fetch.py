"""Downloads the files that requests name by URL, from the hosts that the operator allows.

A URL lets a caller choose where the server connects. So each host is checked, that of each redirect too, and the
connection goes to the very address that was checked: a name cannot resolve one way for the check and another after.
"""

import asyncio
import contextlib
import functools
import ipaddress
import re
import ssl
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from urllib.parse import SplitResult, quote, urljoin, urlsplit

from inferry.client.connection import Address, connect, resolve
from inferry.client.http_response import ResponseParser
from inferry.core.about import __version__
from inferry.core.errors import Forbidden, Interrupted, InvalidInput, TooLarge, Unavailable, show

TIMEOUT_S = 30.0
MAX_REDIRECTS = 5
MAX_URLS = 256
#: Downloads at one time: of one request, and of all.
_AT_ONCE = (16, 512)
#: The files being downloaded may add up to this many of the largest request.
_LARGEST_AT_ONCE = 4
#: IPv6 ranges that lead to an IPv4 address held in their last 32 bits.
_TRANSLATED = [ipaddress.ip_network(network) for network in ("64:ff9b::/96", "::/96", "::ffff:0:0/96")]
#: `is_global` also holds for what lies outside this, such as the old site-local range.
_PUBLIC_IPV6 = ipaddress.ip_network("2000::/3")

Resolver = Callable[[str, int], Awaitable[list[Address]]]


class UrlFetcher:
    """An `engine.media.Fetcher`.

    Each of `hosts` is a name, `*.domain` or an address, with a port or without; or `*`, for any public address.
    The files of one request may add up to `max_bytes`.
    """

    def __init__(
        self, hosts: Iterable[str], max_bytes: int, *, resolver: Resolver = resolve, timeout_s: float = TIMEOUT_S
    ) -> None:
        self._rules = [_rule(host) for host in ([hosts] if isinstance(hosts, str) else hosts)]
        self._max_bytes = max_bytes
        self._resolver = resolver
        self._timeout_s = timeout_s
        self._running = 0
        self._held = 0

    @contextlib.contextmanager
    def __call__(self, count: int) -> Iterator[Callable[[str], Awaitable[bytes]]]:
        if count > MAX_URLS:
            raise TooLarge(f"expected at most {MAX_URLS} URLs in a request, got {count}")
        turns, received = asyncio.Semaphore(_AT_ONCE[0]), 0
        deadline = time.monotonic() + self._timeout_s

        def account(size: int) -> None:
            nonlocal received
            received += size
            self._held += size
            if received > self._max_bytes:
                raise TooLarge(f"the request's downloads are over {self._max_bytes} bytes (--max-request-mb)")
            if self._held > _LARGEST_AT_ONCE * self._max_bytes:
                raise Unavailable("the server is downloading too many large files at once")

        async def fetch(url: str) -> bytes:
            try:
                async with asyncio.timeout(deadline - time.monotonic()), turns:
                    return await self._download(url, account)
            except TimeoutError:
                raise InvalidInput(f"{_shown(url)} was not downloaded within {self._timeout_s:g} s") from None

        try:
            yield fetch
        finally:
            self._held -= received

    async def _download(self, url: str, account: Callable[[int], None]) -> bytes:
        if self._running >= _AT_ONCE[1]:
            raise Unavailable("the server is downloading too many files at once")
        self._running += 1
        try:
            for _ in range(MAX_REDIRECTS + 1):
                response = await self._get(url, account)
                if response.status == 200:
                    return b"".join(response.chunks)
                if response.status not in (301, 302, 303, 307, 308) or b"location" not in response.headers:
                    raise InvalidInput(f"{_shown(url)} answered with status {response.status}")
                url = urljoin(url, response.headers[b"location"].decode(errors="replace"))
            raise InvalidInput(f"{_shown(url)} was reached by over {MAX_REDIRECTS} redirects")
        except (OSError, ValueError, Interrupted) as error:
            raise InvalidInput(f"cannot download {_shown(url)}: {getattr(error, 'strerror', '') or error}") from None
        finally:
            self._running -= 1

    async def _get(self, url: str, account: Callable[[int], None]) -> ResponseParser:
        """The response, with its body only if that is the file."""
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise InvalidInput(f"expected an http or https URL, got {_shown(url)}")
        if "@" in parts.netloc:
            raise InvalidInput("expected a URL with no user name or password in it")
        host = _host(parts.hostname)
        addresses = await self._allowed_addresses(host, parts.port or (443 if parts.scheme == "https" else 80))
        connection = await connect(addresses, host, _tls() if parts.scheme == "https" else None, None, blocking=False)
        with contextlib.closing(connection):
            await connection.send([_request(parts, host)], None)
            response, counted = ResponseParser(), 0
            while not response.complete and response.status in (0, 200):
                response.feed(await connection.receive(None))
                if response.status == 200 and int(response.headers.get(b"content-length", 0)) > self._max_bytes:
                    raise TooLarge(f"{_shown(url)} is over the limit of {self._max_bytes} bytes (--max-request-mb)")
                account(sum(map(len, response.chunks[counted:])))
                counted = len(response.chunks)
            return response

    async def _allowed_addresses(self, host: str, port: int) -> list[Address]:
        rules = [name for name, wanted in self._rules if wanted in (None, port)]
        named = any(name == host or (name.startswith("*.") and host.endswith(name[1:])) for name in rules)
        if not named and "*" not in rules:
            raise Forbidden(f"this server may not download from {show(host)}, port {port}; see --allow-url-host")
        allowed = []
        for family, address in await self._resolver(host, port):
            ip = _destination(address[0])
            public = ip.is_global and not ip.is_multicast and (ip.version == 4 or ip in _PUBLIC_IPV6)
            # A name may lead to a private address, but only a rule that spells it out to a cloud's own services.
            if public or (named and (not ip.is_link_local or str(ip) in rules)):
                allowed.append((family, address))
        if not allowed:
            raise Forbidden(f"{show(host)} is not at a public address; see --allow-url-host")
        return allowed


def _rule(text: str) -> tuple[str, int | None]:
    try:
        parts = urlsplit("//" + (f"[{text}]" if text.count(":") > 1 and "[" not in text else text))
        if (name := parts.hostname) and not (parts.path or parts.query or parts.fragment or "@" in parts.netloc):
            domain = name.removeprefix("*.")
            return name if name == "*" else name.removesuffix(domain) + _host(domain), parts.port
    except ValueError:
        pass
    raise InvalidInput(f"--allow-url-host: expected HOST, HOST:PORT, *.DOMAIN or *, got {show(text)}")


def _host(text: str) -> str:
    """Resolvers read more than names: to glibc `*` is this machine, and a NUL, a space or a `%` may end an address."""
    if re.fullmatch(r"[0-9a-f.]*:[0-9a-f.:]+", text):
        return str(ipaddress.IPv6Address(text))
    host = text.encode("idna").decode().removesuffix(".")
    if not re.fullmatch(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*", host):
        raise ValueError("its host is neither a name nor an address")
    return host


def _destination(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    ip = ipaddress.ip_address(text)
    if isinstance(ip, ipaddress.IPv4Address) or ip.is_loopback:
        return ip
    if any(ip in network for network in _TRANSLATED):
        return ipaddress.IPv4Address(int(ip) & 0xFFFFFFFF)
    return ip.sixtofour or ip


def _request(parts: SplitResult, host: str) -> bytes:
    """Nothing of the caller's own request goes into it."""
    target = quote((parts.path or "/") + (f"?{parts.query}" if parts.query else ""), "%/?:@!$&'()*+,;=[]")
    authority = (f"[{host}]" if ":" in host else host) + (f":{parts.port}" if parts.port else "")
    headers = f"host: {authority}\r\nuser-agent: inferry/{__version__}\r\naccept-encoding: identity\r\naccept: */*"
    return f"GET {target} HTTP/1.1\r\n{headers}\r\nconnection: close\r\n\r\n".encode()


def _shown(url: str) -> str:
    """A query often holds a signature, which does not belong in a message."""
    return show(url.partition("?")[0], 200)


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()
