"""The interface through which a protocol or a compatibility layer joins a server. `service.PLUGINS` lists them all."""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

from inferry.engine.engine import Engine
from inferry.jobs.manager import JobManager
from inferry.management.models import ModelManager
from inferry.options import ServerOptions
from inferry.routing.routes import Routes
from inferry.telemetry.metrics import VersionMetric
from inferry.telemetry.prediction_log import PredictionLog

_T = TypeVar("_T")
ACROSS_REPLICAS = "which cannot work across replicas, since each request may reach another; use inferry serve"


@dataclasses.dataclass
class ServerContext:
    """The parts of a server that a plug-in may use."""

    engine: Engine
    models: ModelManager
    jobs: JobManager
    options: ServerOptions
    prediction_log: PredictionLog | None = None
    #: A plug-in may append metrics, which `/metrics` then reports for each version.
    version_metrics: list[VersionMetric] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.unread_options = list(self.options.plugin_options)

    def take_options(self, kind: type[_T]) -> _T:
        """Return the entry of `ServerOptions.plugin_options` that has this class, or else that class's defaults."""
        for options in self.unread_options:
            if isinstance(options, kind):
                self.unread_options.remove(options)
                return options
        return kind()


class Plugin:
    """A server creates each plug-in once, before it registers any model. A protocol only overrides `add_routes`."""

    #: The routes that a replica refuses because their state belongs to one server. Each entry is the reason, and a
    #: pattern that matches `METHOD TEMPLATE` or the path of a gRPC method.
    single_server_routes: Sequence[tuple[str, str]] = ()

    def __init__(self, server: ServerContext) -> None:
        self.server = server

    def add_routes(self, routes: Routes) -> None:
        """This is called once for each route table. Ports with different access rules have separate tables."""

    def start(self) -> None:
        """Start background work, before the models load."""

    async def drain(self) -> None:
        """Finish work that needs the ports to be open. A shutdown calls this before it closes them."""

    def close(self) -> None:
        """Release resources, after the engine has closed."""
