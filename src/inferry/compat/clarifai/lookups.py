"""The lookups that Clarifai's SDK makes before it calls a model. Any user, app or deployment id is accepted."""

from collections.abc import Callable
from typing import Any

from inferry.compat.clarifai.codec import codes, service, signatures, statuses
from inferry.core.errors import NotFound, show
from inferry.core.media import MEDIA
from inferry.engine.engine import Engine
from inferry.engine.snapshot import VersionSnapshot

_INPUT_KINDS = ("text", *MEDIA)
_PER_PAGE = 128


def respond(name: str, request: Any, engine: Engine, find_ready: Callable[[], VersionSnapshot]) -> Any:
    owner = {"user_id": request.user_app_id.user_id, "app_id": request.user_app_id.app_id}
    match name:
        case "GetModel":
            # The SDK asks this when it creates its object. Only its later calls wait for a model that is loading.
            model = engine.snapshot_version(request.model_id, request.version_id) if request.model_id else find_ready()
            response = service.SingleModelResponse(model=_model(model, request.version_id, owner))
        case "GetModelVersion":
            model = find_ready()
            assert model.description is not None
            methods = map(signatures.to_clarifai, model.description.signatures.values())
            version = {"id": model.spec.version, "status": {"code": codes.MODEL_TRAINED}, "method_signatures": methods}
            response = service.SingleModelVersionResponse(model_version=version | owner)
        case "ListModels":
            size, serving = request.per_page or _PER_PAGE, [model.latest for model in engine.snapshot().served_models]
            page = [each for each in serving if each is not None][(max(request.page, 1) - 1) * size :][:size]
            response = service.MultiModelResponse(models=[_model(each, each.spec.version, owner) for each in page])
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


def _model(model: VersionSnapshot, version: str, owner: dict[str, str]) -> dict[str, Any]:
    """Describe a model. A version is named only on request, so that a client is not tied to one that a swap unloads."""
    signature = model.description.main if model.description else None
    inputs = signature.all_inputs if signature else ()
    input_kind = next((field.kind for field in inputs if field.kind in _INPUT_KINDS), "text")
    fields = {"id": model.spec.name, "name": model.spec.name, "model_type_id": f"{input_kind}-to-any", **owner}
    fields["description"] = signature.description if signature else ""
    return fields | ({"model_version": {"id": version}} if version else {})
