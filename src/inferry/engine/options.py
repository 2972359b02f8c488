"""The options of an engine, and the hooks through which plug-ins extend it."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

from inferry.core.request_context import RequestContext
from inferry.core.settings import ModelSpec
from inferry.engine.models.model import Model
from inferry.engine.models.version import DRAIN_TIMEOUT_S, ModelVersion
from inferry.engine.pool.worker import Worker
from inferry.engine.requests.admission import AdmissionPolicyFactory
from inferry.engine.scheduling.scheduler import Observer

#: Creates a worker from a spec and a function that returns the context of one of that worker's work items.
WorkerFactory: TypeAlias = Callable[[ModelSpec, Callable[[int], RequestContext | None]], Worker]


@dataclasses.dataclass(frozen=True)
class EngineOptions:
    """The server's options that concern the engine."""

    #: `Readiness` explains the three values.
    strict_readiness: bool | None = None
    drain_timeout_s: float = DRAIN_TIMEOUT_S
    keeps_last_good_copies: bool = True
    #: Whether a nested call loads the model that it calls, if that is not loaded.
    loads_called_models: bool = False
    #: The total size of the requests that helper processes may be decoding at one time.
    offload_bytes: int = 1 << 30
    debug: bool = False
    logs_requests: bool = False
    #: The CPUs that the workers share. `None` means all that the process may use.
    cpus: int | None = None
    #: The most processes that models may share. `None` chooses by the CPUs and the memory.
    shared_workers: int | None = None
    on_demand: bool = False
    #: On demand, the memory of the server and its workers. `None` means a share of what the process may use.
    max_memory_bytes: int | None = None
    #: Whether the error for an unknown model may name a similar one, which a client might have no right to know.
    suggests_names: bool = True
    installs_requirements: bool = False


@dataclasses.dataclass
class EngineExtensions:
    """The hooks that plug-ins and services set before any model is registered."""

    #: By runtime, the factory of a worker that is not a child process.
    worker_factories: dict[str, WorkerFactory] = dataclasses.field(default_factory=dict)
    #: Returns the workers that have newly attached for a remote version.
    find_remote_workers: Callable[[ModelVersion], list[Worker]] = lambda _: []
    #: By repository layout, the policy that replaces the default `AdmissionPolicy`.
    admission_policies: dict[str, AdmissionPolicyFactory] = dataclasses.field(default_factory=dict)
    observers: list[Observer] = dataclasses.field(default_factory=list)
    #: These are called with a model whenever the set of its versions that serve may have changed.
    switch_listeners: list[Callable[[Model], None]] = dataclasses.field(default_factory=list)
