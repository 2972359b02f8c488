"""The lookups that Clarifai's SDK makes before it calls a model. Any user, app or deployment id is accepted."""

from collections.abc import Awaitable, Callable
from operator import itemgetter
from typing import Any

from inferry.compat.clarifai.codec import codes, service, signatures, statuses
from inferry.core.errors import NotFound, show
from inferry.core.media import MEDIA
from inferry.engine.snapshot import EngineSnapshot, VersionSnapshot

_INPUT_KINDS = ("text", *MEDIA)
_PER_PAGE = 128


async def respond(
    name: str, request: Any, snapshot: Callable[[], EngineSnapshot], find: Callable[..., Awaitable[VersionSnapshot]]
) -> Any:
    """`find` returns the version that the request names."""
    owner = {"user_id": request.user_app_id.user_id, "app_id": request.user_app_id.app_id}
    match name:
        case "GetModel":
            # The SDK asks this when it creates its object. Only its later calls wait for a model that is loading.
            model = await find(must_be_ready=not request.model_id)
            response = service.SingleModelResponse(model=_model(model, request.version_id, owner))
        case "GetModelVersion":
            model = await find(must_be_ready=True)
            assert model.description is not None
            methods = map(signatures.to_clarifai, model.description.signatures.values())
            version = {"id": model.spec.version, "status": {"code": codes.MODEL_TRAINED}, "method_signatures": methods}
            response = service.SingleModelVersionResponse(model_version=version | owner)
        case "ListModels":
            size = request.per_page or _PER_PAGE
            page = _all_models(snapshot(), owner)[(max(request.page, 1) - 1) * size :][:size]
            response = service.MultiModelResponse(models=page)
        case "GetModelType":
            if (input_kind := request.model_type_id.removesuffix("-to-any")) not in _INPUT_KINDS:
                raise NotFound(f"there is no model type {show(request.model_type_id)}")
            model_type = {"id": request.model_type_id, "input_fields": [input_kind]}
            response = service.SingleModelTypeResponse(model_type=model_type)
        case "GetUser":
            user_id = "inferry" if owner["user_id"] in ("", "me") else owner["user_id"]
            response = service.SingleUserResponse(user={"id": user_id})
        case "GetDeployment":
            deployment = {"id": request.deployment_id, "user_id": owner["user_id"]}
            response = service.SingleDeploymentResponse(deployment=deployment)
        case _:
            response = service.SingleNodepoolResponse(nodepool={"id": request.nodepool_id})
    statuses.succeed(response.status)
    return response


def _all_models(snapshot: EngineSnapshot, owner: dict[str, str]) -> list[dict[str, Any]]:
    """Of a model that a request would load, only the name is known."""
    serving = [model.latest for model in snapshot.served_models if model.latest is not None]
    unloaded = [{"id": name, "name": name, **owner} for name in snapshot.unloaded_names]
    return sorted([*(_model(each, each.spec.version, owner) for each in serving), *unloaded], key=itemgetter("id"))


def _model(model: VersionSnapshot, version: str, owner: dict[str, str]) -> dict[str, Any]:
    """Describe a model. A version is named only on request, so that a client is not tied to one that a swap unloads."""
    signature = model.description.main if model.description else None
    inputs = signature.all_inputs if signature else ()
    input_kind = next((field.kind for field in inputs if field.kind in _INPUT_KINDS), "text")
    fields = {"id": model.spec.name, "name": model.spec.name, "model_type_id": f"{input_kind}-to-any", **owner}
    fields["description"] = signature.description if signature else ""
    return fields | ({"model_version": {"id": version}} if version else {})
