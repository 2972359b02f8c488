"""A model's `/metadata`, and `model_version_status` in its status. `protocols.v1` has the forms of `:predict`."""

from typing import Any

from inferry.core.signature import Description, Field, Signature
from inferry.engine.engine import Engine
from inferry.engine.models.version_state import VersionState
from inferry.net.exchange import Exchange
from inferry.protocols.plugin import Plugin
from inferry.routing.access import Level
from inferry.routing.middleware import Middleware
from inferry.routing.routes import Routes, respond_json
from inferry.wire.instances import DEFAULT_SIGNATURE
from inferry.wire.metadata import of_tensor

#: The other datatypes have the same names in TensorFlow.
_DTYPES = {"FP16": "HALF", "BF16": "BFLOAT16", "FP32": "FLOAT", "FP64": "DOUBLE", "BYTES": "STRING"}
_STATES = {VersionState.READY: "AVAILABLE", VersionState.LOADING: "LOADING", VersionState.STOPPING: "UNLOADING"}


class TensorFlowServingPlugin(Plugin):
    """Serves `GET /v1/models/NAME[/versions/VERSION]/metadata`, and extends the status of a model."""

    def add_routes(self, routes: Routes) -> None:
        engine = self.server.engine

        async def metadata(exchange: Exchange, name: str, version: str = "") -> None:
            await engine.ensure_loaded(name)
            info = engine.describe(name, version)
            spec = {"name": name, "signature_name": "", "version": info.version}
            definitions = {"signature_def": {"signature_def": _signature_defs(info.description)}}
            respond_json(exchange, {"model_spec": spec, "metadata": definitions})

        routes.add("GET", "/v1/models/{name}/metadata", metadata, Level.TEAM)
        routes.add("GET", "/v1/models/{name}/versions/{version}/metadata", metadata, Level.TEAM)
        routes.add_middleware(_VersionStatuses(engine))


class _VersionStatuses(Middleware):
    """Lists the state of each version, highest first."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def edit_status(self, fields: dict[str, Any], name: str, version: str) -> None:
        statuses: dict[str, dict[str, Any]] = {}
        if (model := self._engine.snapshot_model(name)) is not None:
            for each in (*model.serving, *model.loading):
                if version in ("", each.spec.version, each.spec.version_label):
                    state = _STATES.get(each.state, "END")
                    statuses.setdefault(
                        each.spec.version, _status(state, each.unready_reason if state == "END" else "")
                    )
        if not statuses:  # The model has failed to load, or a request would load it.
            reason = "" if fields["ready"] else (model and model.unready_reason) or "it is not loaded"
            number = version or next(iter(model.attempted if model else ()), "1")
            statuses[number] = _status("END" if reason else "AVAILABLE", reason)
        ordered = sorted(statuses, key=lambda number: (len(number), number), reverse=True)
        fields["model_version_status"] = [{"version": number, **statuses[number]} for number in ordered]


def _status(state: str, error: str) -> dict[str, Any]:
    return {"state": state, "status": {"error_code": "UNAVAILABLE" if error else "OK", "error_message": error}}


def _signature_defs(description: Description) -> dict[str, Any]:
    """The main method is the default signature. A method that streams cannot be called through `:predict`."""
    return {
        DEFAULT_SIGNATURE if signature is description.main else name: _signature_def(signature)
        for name, signature in description.signatures.items()
        if signature.method == "predict"
    }


def _signature_def(signature: Signature) -> dict[str, Any]:
    return {
        "inputs": {field.name: _tensor_info(field) for field in signature.inputs if not field.unused},
        "outputs": {field.name: _tensor_info(field) for field in signature.outputs if not field.optional},
        "method_name": "tensorflow/serving/predict",
    }


def _tensor_info(field: Field) -> dict[str, Any]:
    datatype = of_tensor(field)["datatype"]
    sizes = [{"size": str(size), "name": ""} for size in field.shape or ()]
    shape = {"dim": sizes, "unknown_rank": field.shape is None}
    return {"dtype": f"DT_{_DTYPES.get(datatype, datatype)}", "tensor_shape": shape, "name": f"{field.name}:0"}
