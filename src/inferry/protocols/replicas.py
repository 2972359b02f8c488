"""Takes out of one replica's routes what holds only for the replica that a request happens to reach."""

import re

from inferry.core.errors import Unsupported
from inferry.engine.intake import ACROSS_REPLICAS
from inferry.protocols.routes import Routes

#: By what each is: the HTTP routes, as a method and a template, and the gRPC methods that it matches.
_WITHHELD = {
    "jobs are kept by one server": r"/jobs|Jobs/",
    "shared memory is registered with one server": r"sharedmemory|SharedMemory",
    "management changes one server": r"/admin/|inferry\.admin|/repository/models/|RepositoryModel",
    "log and trace settings belong to one server": r"^POST .*/(logging|trace/setting)$|(LogSettings|TraceSetting)$",
    "counters belong to one server": r"/metrics$|/stats$|ModelStatistics$",
    "a runner attaches to one server": r"Runner",
}


def withhold(routes: Routes) -> None:
    for reason, pattern in _WITHHELD.items():
        routes.refuse_all(re.compile(pattern), Unsupported(f"{reason}, {ACROSS_REPLICAS}"))
