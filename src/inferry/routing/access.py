"""Access control. `Routes` checks a request here before any handler runs and before any body is read.

A request from loopback is not always trustworthy, since a web page can make its visitor's browser call a local port.
The `Origin` check stops a direct call, and the `Host` check stops DNS rebinding (a page's name resolving to this host).
"""

import base64
import contextlib
import enum
import functools
import hashlib
import hmac
import ipaddress
import os
import socket
from collections.abc import Iterable, Mapping

from inferry.core.errors import Forbidden, InvalidInput, Unauthenticated, show
from inferry.core.settings import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE, RUNNER_KEY_VARIABLE
from inferry.core.teams import Team
from inferry.routing.cors import CorsOrigins
from inferry.routing.keys_file import KeysFile


class Level(enum.Enum):
    """The key that a route needs."""

    PROBE = enum.auto()
    #: A model's readiness needs no key, unless teams have keys, since it tells whether the model exists.
    MODEL_PROBE = enum.auto()
    #: Any key, including a team's. The route must show a team only its own models. `Routes` checks the `{name}` in a
    #: path, and the handler checks everything else.
    TEAM = enum.auto()
    #: The API key. These routes concern the whole server, and so are closed to teams.
    API = enum.auto()
    #: Loading and unloading need the admin key if there is one. Otherwise they need explicit mode and any API key.
    LOAD = enum.auto()
    #: Changing the log and trace settings needs the admin key if there is one, and otherwise any API key.
    TUNE = enum.auto()
    ADMIN = enum.auto()
    #: A runner sees requests and produces their responses, so it needs the runner key, which grants nothing else.
    RUNNER = enum.auto()


#: The key that these levels need depends on which keys are set.
_DEPENDENT_LEVELS = (Level.LOAD, Level.TUNE)
#: The levels that a team's key is enough for, and that a page from a CORS origin may call.
_TEAM_LEVELS = (Level.TEAM, Level.MODEL_PROBE, Level.PROBE)


class Access:
    """Checks hosts, origins and keys. `address` is the listening address, and `hosts` are allowed names or `*`."""

    def __init__(
        self,
        address: str,
        hosts: Iterable[str] = (),
        environment: Mapping[str, str] = os.environ,
        *,
        explicit: bool = False,
        teams: KeysFile | None = None,
        cors_origins: Iterable[str] = (),
    ) -> None:
        #: Plug-ins add the headers in which their clients send a bare key in place of `Authorization`.
        self.key_headers: list[bytes] = []
        self.cors = CorsOrigins(cors_origins)
        self._explicit, self._teams = explicit, teams
        self._api_key = _read_key(environment, API_KEY_VARIABLE)
        self._admin_key = _read_key(environment, ADMIN_KEY_VARIABLE)
        self._runner_key = _read_key(environment, RUNNER_KEY_VARIABLE)
        if self._runner_key is not None and self._runner_key in (self._api_key, self._admin_key):
            raise InvalidInput(f"{RUNNER_KEY_VARIABLE} must differ from the other keys")
        self._open_levels: tuple[Level, ...] = (Level.PROBE,) if teams else (Level.PROBE, Level.MODEL_PROBE)
        if not self.needs_key:
            self._open_levels = (Level.TEAM, Level.API, *self._open_levels)
        hosts = [hosts] if isinstance(hosts, str) else hosts
        self._allowed_hosts = {_host_name(host.rpartition("://")[2].rstrip("/")) for host in hosts}
        self._own_names = {"localhost", _host_name(socket.gethostname()), _host_name(address)}
        #: A server that is not on loopback is reached by names that it cannot know, such as a cluster's.
        self._allows_any_host = "*" in self._allowed_hosts or not (self._allowed_hosts or is_loopback(address))
        #: Whether only this machine is meant to reach the server.
        self.is_local = is_loopback(address) and not self._allowed_hosts and not self.cors
        self._check_host_cached = functools.lru_cache(maxsize=64)(self._check_host_and_origin)

    @property
    def needs_key(self) -> bool:
        return self._api_key is not None or self._teams is not None

    @property
    def has_keys(self) -> bool:
        return self.needs_key or self.has_admin_key

    @property
    def has_admin_key(self) -> bool:
        return self._admin_key is not None

    def may_hold_key(self, header: bytes) -> bool:
        """Return whether a header may hold one of the server's keys, in which case no model may see it."""
        return self.has_keys and (header == b"authorization" or header in self.key_headers)

    def allows(self, headers: Mapping[bytes, bytes], level: Level) -> bool:
        try:
            self.check(headers, level)
        except (Forbidden, Unauthenticated):
            return False
        return True

    def check(self, headers: Mapping[bytes, bytes], level: Level) -> Team | None:
        """Raise an error unless the request is allowed. Return its team, if it has a team's key."""
        if (origin := headers.get(b"origin")) is not None and self.is_cors_request(headers, level):
            origin = None
        self._check_host_cached(headers.get(b":authority") or headers.get(b"host"), origin)
        if level in self._open_levels:
            return None
        if level in _DEPENDENT_LEVELS and (level := self._resolve_level(level)) in self._open_levels:
            return None
        authorization = headers.get(b"authorization")
        if not authorization and (token := next(filter(None, map(headers.get, self.key_headers)), None)):
            authorization = b"Key " + token
        return self._check_key(authorization, level)

    def is_cors_request(self, headers: Mapping[bytes, bytes], level: Level) -> bool:
        return level in _TEAM_LEVELS and self.cors.allows(headers.get(b"origin"))

    def _resolve_level(self, level: Level) -> Level:
        if level is Level.LOAD and self._admin_key is None and not self._explicit:
            raise Forbidden(
                "explicit model load / unload is not allowed: start the server with --model-control-mode=explicit, "
                f"or with {ADMIN_KEY_VARIABLE} set"
            )
        return Level.API if self._admin_key is None else Level.ADMIN

    def _check_key(self, authorization: bytes | None, level: Level) -> Team | None:
        if level is Level.ADMIN and self._admin_key is None:
            raise Forbidden(f"management is off; start the server with {ADMIN_KEY_VARIABLE} set")
        if level is Level.RUNNER and self._runner_key is None:
            raise Forbidden(f"this server takes no runners; start it with {RUNNER_KEY_VARIABLE} set")
        if not authorization:
            raise Unauthenticated("this server needs a key; send the header 'Authorization: Bearer KEY'")
        given = _digest(_offered_key(authorization))
        if level is Level.RUNNER:
            if not hmac.compare_digest(given, self._runner_key or b""):
                raise Unauthenticated("the key is not the one for runners")
        elif not hmac.compare_digest(given, self._admin_key or b""):
            is_api_key = hmac.compare_digest(given, self._api_key or b"")
            team = None if is_api_key or self._teams is None else self._teams.find(given)
            if not (is_api_key or team):
                raise Unauthenticated("the key is wrong")
            if level is Level.ADMIN:
                raise Forbidden("this needs the admin key")
            if team is not None and level not in _TEAM_LEVELS:
                raise Forbidden("this concerns the whole server, and the key is only for some of its models")
            return team
        return None

    def _check_host_and_origin(self, raw_host: bytes | None, raw_origin: bytes | None) -> None:
        host = (raw_host or b"").decode("latin-1").lower()
        known = self._is_known(_host_name(host))
        if host and not known and not self._allows_any_host:
            raise Forbidden(f"this server does not answer to the name {show(host)}; see --allow-host")
        if raw_origin is None:
            return
        origin = raw_origin.decode("latin-1").lower()
        authority = origin.partition("://")[2]
        # A page that uses DNS rebinding has no key, and so is harmless if a key is required.
        is_same_origin = authority == host and (known or self.needs_key or "*" in self._allowed_hosts)
        if not authority or not (is_same_origin or _host_name(authority) in self._allowed_hosts - {"*"}):
            raise Forbidden(f"a page from {show(origin)} may not call this server; see --cors-origin and --allow-host")

    def _is_known(self, name: str) -> bool:
        """An IP address is always safe, since it cannot be rebound as a DNS name can."""
        is_listed = name in self._own_names or name in self._allowed_hosts
        return is_listed or name.endswith(".localhost") or _address(name) is not None


def require_authentication(host: str, port_name: str, *, mutual_tls: bool) -> None:
    """Refuse to open a port that other machines can reach, unless its clients need the API key or a certificate.

    The admin key and the runner key do not count, since neither protects inference.
    """
    if not (is_loopback(host) or mutual_tls or _read_key(os.environ, API_KEY_VARIABLE)):
        raise InvalidInput(
            f"the {port_name} port on {show(host)} would be open to anyone who can reach it. Set {API_KEY_VARIABLE}, "
            "or give --keys-file, or require client certificates with --tls-client-ca, or pass --allow-anonymous "
            "(allow_anonymous=True in Python)"
        )


def is_loopback(host: str) -> bool:
    address = _address(host)
    return _host_name(host) == "localhost" if address is None else address.is_loopback


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _host_name(authority: str) -> str:
    """Return the host's name without a port, brackets or a final dot."""
    name, colon, port = authority.rpartition(":")
    if not colon or not port.isdecimal() or _address(authority) is not None:
        name = authority
    return name.strip("[]").removesuffix(".").lower()


def _read_key(environment: Mapping[str, str], variable: str) -> bytes | None:
    if variable not in environment:
        return None
    key = environment[variable].strip()  # A key that was read from a file often ends in a line break.
    if not key:  # A secret has probably failed to arrive, and that must not leave the server open.
        raise InvalidInput(f"{variable} is set but empty; give it a key, or unset it")
    if not (key.isascii() and key.isprintable()):
        raise InvalidInput(f"{variable} must be printable ASCII, since gRPC's headers carry nothing else")
    return _digest(key.encode())


def _offered_key(authorization: bytes) -> bytes:
    scheme, _, value = authorization.strip().partition(b" ")
    if scheme.lower() in (b"bearer", b"key"):
        return value.strip()
    if scheme.lower() == b"basic":
        with contextlib.suppress(ValueError):
            return base64.b64decode(value.strip(), validate=True).partition(b":")[2]
    raise Unauthenticated("expected 'Authorization: Bearer KEY', 'Key KEY', or the key as a Basic password")


def _digest(key: bytes) -> bytes:
    """Keys are compared by digest, so that timing does not reveal even their length."""
    return hashlib.sha256(key).digest()
