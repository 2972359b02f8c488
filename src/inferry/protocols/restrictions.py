"""Triton's own limits on callers: a protocol that is turned off, and groups of calls that need a header."""

import dataclasses
import functools
import hmac
import re
from collections.abc import Iterable, Mapping

from inferry.core.errors import Forbidden, Interrupted, InvalidInput, show, suggest

#: By group: what its routes' templates and its gRPC methods match. Our own routes go with their likes.
_GROUPS = {
    "health": r"/health/|/ready$|^/$|Live$|Ready$|grpc\.health",
    "model-repository": r"/repository/|/Repository|^/admin/|inferry\.admin",
    "shared-memory": r"sharedmemory|SharedMemory",
    "statistics": r"/stats$|Statistics$|^/metrics$",
    "model-config": r"/config$|ModelConfig$",
    "trace": r"/trace/|TraceSetting$",
    "logging": r"/logging$|LogSettings$",
    "metadata": r"^/v2$|^/v[12]/models(/\{name\}(/versions/\{version\})?)?$|Metadata$|grpc\.reflection",
    "inference": r"",
}
#: The header and its value, by group.
Rules = dict[str, tuple[bytes, bytes]]


def read_rules(entries: Iterable[str], prefix: str = "") -> Rules:
    """Each entry is `GROUP,GROUP:KEY=VALUE`."""
    rules: Rules = {}
    for entry in entries:
        if not (match := re.fullmatch(r"([^:]+):([^=]+)=(.+)", entry)):
            raise InvalidInput("a restriction is GROUPS:KEY=VALUE")  # Unquoted: it may hold a secret.
        for group in match[1].split(","):
            if group not in _GROUPS or group in rules:
                raise InvalidInput(f"each group may be restricted once, got {show(group)}; {suggest(group, _GROUPS)}")
            rules[group] = ((prefix + match[2]).lower().encode(), match[3].encode())
    return rules


@dataclasses.dataclass(frozen=True)
class Gate:
    """A port may speak both protocols, so it goes by the protocol of the call. gRPC-Web counts as both."""

    http: Rules
    grpc: Rules
    allows_http: bool = True
    allows_grpc: bool = True

    def only(self, protocol: str) -> "Gate":
        return dataclasses.replace(self, allows_http=protocol == "http", allows_grpc=protocol == "grpc")

    def check_http(self, template: str, headers: Mapping[bytes, bytes]) -> None:
        if not self.allows_http:
            raise Forbidden("this port takes only gRPC")
        if (key := _lacking(self.http, template, headers)) is not None:
            raise Forbidden(f"This API is restricted, expecting header {key!r}")

    def check_grpc(self, path: str, headers: Mapping[bytes, bytes], *, web: bool) -> None:
        if web:
            self.check_http(path, headers)
        elif not self.allows_grpc:
            raise Forbidden("this port takes only HTTP")
        if (key := _lacking(self.grpc, path, headers)) is not None:
            raise Interrupted(f"This protocol is restricted, expecting header {key!r}")


def _lacking(rules: Rules, name: str, headers: Mapping[bytes, bytes]) -> str | None:
    if not rules or (rule := rules.get(_group(name[:200]))) is None:
        return None
    return None if hmac.compare_digest(headers.get(rule[0], b""), rule[1]) else rule[0].decode()


@functools.lru_cache(maxsize=256)
def _group(name: str) -> str:
    return next(group for group, pattern in _GROUPS.items() if re.search(pattern, name))
