"""Lets a function keep what it had as a FastAPI route: `Query` and `Field` defaults, aliases and dependencies."""

import contextlib
import inspect
import io
import json
import sys
import typing
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from inferry.authoring.constraints import is_pydantic_field
from inferry.authoring.hints import Hint, HintError, is_instance_of, unwrap
from inferry.authoring.pydantic_hints import has_pydantic_type
from inferry.core.errors import Error, InvalidInput, ModelError
from inferry.core.media import Image
from inferry.core.signature import Field

_NO_REQUEST = "a model does not see the HTTP request; make it an ordinary parameter"
_DUMP_DEFAULTS = {"include": None, "exclude": None, "by_alias": True}
_DUMP_DEFAULTS |= {"exclude_unset": False, "exclude_defaults": False, "exclude_none": False}
_REQUEST_TYPES = ("Request", "Response", "BackgroundTasks", "WebSocket", "HTTPConnection")


class Arguments:
    """Turns each parameter into a plain one, and later supplies whatever that has left out."""

    def __init__(self) -> None:
        #: By the name that clients use, the name of the parameter.
        self._names: dict[str, str] = {}
        #: By parameter, the function that gives its value if a call has none.
        self._suppliers: dict[str, Callable[[], Any]] = {}

    def plain(self, parameter: inspect.Parameter, hint: Hint | None) -> tuple[inspect.Parameter, Hint | None] | None:
        """Return the parameter as clients see it, or `None` if they do not give it."""
        name, default = parameter.name, parameter.default
        declared = [default, *(hint.markers if hint else ())]
        if (dependency := _dependency_in(declared, hint)) is not None:
            self._suppliers[name] = _supplier(dependency)
            return None
        if any(is_instance_of(each, "fastapi.params", "Header", "Cookie") for each in declared):
            raise HintError(_NO_REQUEST)
        if (
            hint
            and getattr(hint.type, "__name__", "") in _REQUEST_TYPES
            and _package_of(hint.type) in ("starlette", "fastapi")
        ):
            raise HintError(_NO_REQUEST)
        if is_pydantic_field(default):
            hint = Hint(str) if hint is None and default.is_required() else hint
            parameter = parameter.replace(default=parameter.empty)
            if not default.is_required():
                self._suppliers[name] = lambda: default.get_default(call_default_factory=True)
                parameter = parameter.replace(default=self._suppliers[name]())
            hint = hint or Hint(type(parameter.default))
            hint = hint._replace(markers=(*hint.markers, default))
        for field in filter(is_pydantic_field, declared):
            alias = field.validation_alias or field.alias
            if alias is not None and not isinstance(alias, str):
                raise HintError("a parameter's alias must be one name")
            if alias and alias != name:
                self._names[alias] = name
        return parameter, hint

    def public_name(self, parameter: str) -> str:
        return next((alias for alias, name in self._names.items() if name == parameter), parameter)

    def adapt(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that takes the parameters under their public names."""
        if not self._names and not self._suppliers:
            return function

        def call(**given: Any) -> Any:
            arguments = {self._names.get(name, name): value for name, value in given.items()}
            supplied = {name: supply() for name, supply in self._suppliers.items() if name not in arguments}
            return function(**arguments, **supplied)

        return call


def result_of(function: Callable[..., Any], declared: Any) -> tuple[Hint | None, dict[str, Any]]:
    """Return the hint of a function's result, and pydantic's options for serialising it.

    If an app or a router of the function's module has a route for it, the route's `response_model` arguments apply.
    """
    hint = None if declared is None else unwrap(declared)
    if hint is not None and hint.is_class("starlette.responses", "Response"):
        hint = None
    if (route := _route_of(function)) is None:
        return hint, {}
    if route.response_model is None:
        return (None if hint is not None and has_pydantic_type(hint) else hint), {}
    options = {name: getattr(route, f"response_model_{name}") for name in _DUMP_DEFAULTS}
    return unwrap(route.response_model), {name: each for name, each in options.items() if each != _DUMP_DEFAULTS[name]}


def with_body_marked(function: Callable[..., Any], fields: tuple[Field, ...]) -> tuple[Field, ...]:
    """Mark a route's only input if it is the whole body, and is a dict. A dict may have any key, even its own name."""
    if len(fields) != 1 or (route := _route_of(function)) is None:
        return fields
    is_body = any(each is route.body_field for each in route.dependant.body_params)
    schema = fields[0].schema or {}
    is_dict = schema.get("type") == "object" and "properties" not in schema
    return (replace(fields[0], is_whole_row=is_body and is_dict),)


def content_of(response: Any) -> Any:
    """Return the content of a Starlette `Response`, or raise the error that its status stands for."""
    if not hasattr(response, "body"):
        raise ModelError(f"the model returned a {type(response).__name__}; to stream, write generate and yield")
    body, media_type = bytes(response.body), response.media_type or ""
    if response.status_code >= 300:
        raise (InvalidInput if 400 <= response.status_code < 500 else ModelError)(body.decode(errors="replace"))
    if media_type == "application/json":
        return json.loads(body)
    return body.decode(response.charset) if media_type.startswith("text/") else body


def to_upload(kind: Any, name: str, data: bytes) -> Any:
    """Return an `UploadFile`. The client's name and type for the file are not kept, so an image's type is read."""
    content_type = None
    with contextlib.suppress(Error):
        content_type = f"image/{Image(data)._open().format}".lower()
    headers = sys.modules["starlette.datastructures"].Headers(
        {"content-type": content_type or "application/octet-stream"}
    )
    return kind(io.BytesIO(data), size=len(data), filename=name, headers=headers)


def _route_of(function: Callable[..., Any]) -> Any:
    """Return the function's route in an app or a router of its module, or `None`."""
    values = getattr(function, "__globals__", {}).values() if "fastapi" in sys.modules else ()
    routers = [each for each in values if is_instance_of(each, "fastapi", "FastAPI", "APIRouter")]
    routes = (route for router in routers for route in router.routes)
    return next((route for route in routes if getattr(route, "endpoint", None) is function), None)


def _dependency_in(declared: list[Any], hint: Hint | None) -> Any:
    """Return what a `Depends` among the values calls. By default, that is the parameter's own class."""
    found = (each for each in declared if is_instance_of(each, "fastapi.params", "Depends"))
    return next((each.dependency or (hint and hint.type) for each in found), None)


def _supplier(dependency: Any) -> Callable[[], Any]:
    """Return a function that calls the dependency with its own dependencies, which must be all that it takes."""
    label = getattr(dependency, "__name__", type(dependency).__name__)
    body = inspect.unwrap(dependency if inspect.isroutine(inspect.unwrap(dependency)) else type(dependency).__call__)
    if any(
        test(body) for test in (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    ):
        raise HintError(f"its dependency {label} is async or yields; only a plain function can be a dependency")
    suppliers = {}
    hints = typing.get_type_hints(
        inspect.getattr_static(dependency, "__init__") if isinstance(dependency, type) else body, include_extras=True
    )
    for name, parameter in inspect.signature(dependency).parameters.items():
        hint = unwrap(hints[name]) if name in hints else None
        if (inner := _dependency_in([parameter.default, *(hint.markers if hint else ())], hint)) is None:
            raise HintError(f"its dependency {label} takes {name!r} from the request; make that a parameter instead")
        suppliers[name] = _supplier(inner)
    return lambda: dependency(**{name: supply() for name, supply in suppliers.items()})


def _package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]
