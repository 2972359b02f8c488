"""Implements `--http-restricted-api` and `--grpc-restricted-protocol`: route groups that need a secret header."""

import functools
import hmac
import re
from collections.abc import Iterable, Mapping

from inferry.core.errors import Forbidden, Interrupted, InvalidInput, show, suggest
from inferry.routing.middleware import Middleware, ProtocolName

#: The pattern of each group's route templates and gRPC methods. Inferry's own routes join the closest group.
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
#: The required header's name and value, by group.
Rules = dict[str, tuple[bytes, bytes]]


def read_rules(entries: Iterable[str], prefix: str = "") -> Rules:
    """Each entry is `GROUP,GROUP:KEY=VALUE`."""
    rules: Rules = {}
    for entry in entries:
        if not (match := re.fullmatch(r"([^:]+):([^=]+)=(.+)", entry)):
            raise InvalidInput("a restriction is GROUPS:KEY=VALUE")  # The entry may hold a secret, so omit it.
        for group in match[1].split(","):
            if group not in _GROUPS or group in rules:
                raise InvalidInput(f"each group may be restricted once, got {show(group)}; {suggest(group, _GROUPS)}")
            rules[group] = ((prefix + match[2]).lower().encode(), match[3].encode())
    return rules


class ApiRestrictions(Middleware):
    """Refuses a request to a restricted group of routes unless it has the group's header."""

    def __init__(self, http: Rules, grpc: Rules) -> None:
        self._rules = {"http": http, "grpc": grpc}

    def check(self, protocol: ProtocolName, route: str, headers: Mapping[bytes, bytes]) -> None:
        rule = self._rules[protocol].get(_group(route[:200]))
        if rule is not None and not hmac.compare_digest(headers.get(rule[0], b""), rule[1]):
            if protocol == "http":
                raise Forbidden(f"This API is restricted, expecting header {rule[0].decode()!r}")
            raise Interrupted(f"This protocol is restricted, expecting header {rule[0].decode()!r}")


@functools.lru_cache(maxsize=256)
def _group(name: str) -> str:
    return next(group for group, pattern in _GROUPS.items() if re.search(pattern, name))
