"""Connects Triton's features to a server. The layout and the runtimes are listed in their own registries."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from inferry.compat.triton import metrics
from inferry.compat.triton.admission import TritonAdmissionPolicy
from inferry.compat.triton.ensemble import EnsembleWorker
from inferry.compat.triton.layout import TritonLayout
from inferry.compat.triton.middleware import HeaderFilter, TritonMiddleware
from inferry.compat.triton.model_control import ModelControl
from inferry.compat.triton.response_cache import ResponseCache
from inferry.compat.triton.restrictions import ApiRestrictions
from inferry.compat.triton.routes import reports, repository, settings
from inferry.compat.triton.shared_memory import Regions
from inferry.compat.triton.tracer import Tracer
from inferry.core.settings import ModelSpec
from inferry.core.signature import Description
from inferry.engine.scheduling.scheduler import Scheduler
from inferry.protocols.plugin import Plugin, ServerContext
from inferry.routing.middleware import ProtocolName
from inferry.routing.routes import Routes


@dataclasses.dataclass(frozen=True)
class TritonOptions:
    """The values of those Triton flags that only this plug-in reads."""

    restrictions: ApiRestrictions | None = None
    forwarded_headers: Mapping[ProtocolName, HeaderFilter] = dataclasses.field(default_factory=dict)
    allows_shared_memory: bool = False
    cache_bytes: int = 0
    trace_file: str = ""
    trace_settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)


class TritonPlugin(Plugin):
    """Adds Triton's routes, middleware, schedulers, ensembles, traces and metrics."""

    single_server_routes = (
        ("shared memory is registered with one server", r"sharedmemory|SharedMemory"),
        ("management changes one server", r"/repository/models/|RepositoryModel"),
        (
            "log and trace settings belong to one server",
            r"^POST .*/(logging|trace/setting)$|(LogSettings|TraceSetting)$",
        ),
        ("counters belong to one server", r"/stats$|ModelStatistics$"),
    )

    def __init__(self, server: ServerContext) -> None:
        super().__init__(server)
        engine = server.engine
        options = self._options = server.take_options(TritonOptions)
        self._tracer = Tracer(options.trace_file, options.trace_settings)
        self._cache = ResponseCache(options.cache_bytes) if options.cache_bytes else None
        self._regions = Regions(allowed=options.allows_shared_memory)
        self._control = ModelControl(engine)
        engine.extensions.observers.append(self._tracer.on_ended)
        engine.extensions.worker_factories["ensemble"] = functools.partial(EnsembleWorker, engine)
        engine.extensions.admission_policies[TritonLayout.name] = self._create_admission_policy
        if server.options.load_models is not None:
            engine.nested_calls.control = self._control
        server.version_metrics += metrics.METRICS + (metrics.CACHE_METRICS if self._cache else [])

    def add_routes(self, routes: Routes) -> None:
        engine, options = self.server.engine, self._options
        if options.restrictions is not None:
            routes.add_middleware(options.restrictions)
        limit = routes.limits.max_request_bytes
        routes.add_middleware(
            TritonMiddleware(
                self._regions, options.forwarded_headers, engine.arena.allocate, limit, access=routes.access
            )
        )
        reports.register(routes, engine)
        settings.register(routes, engine, self._tracer, self._regions)
        repository.register(routes, engine, self.server.models, self._control)

    def close(self) -> None:
        self._tracer.close()

    def _create_admission_policy(
        self, spec: ModelSpec, description: Description, scheduler: Scheduler
    ) -> TritonAdmissionPolicy:
        wants_cache = (description.config or {}).get("response_cache", {}).get("enable")
        if wants_cache and self._cache is None:
            self.server.engine.warn_once(spec.name, "response_cache has no effect without --cache-config")
        cache = self._cache if wants_cache else None
        return TritonAdmissionPolicy(spec, description, scheduler, cache, self.server.options.is_replica)
