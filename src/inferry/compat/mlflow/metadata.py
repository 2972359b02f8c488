"""What the front and a worker need to know about an MLflow model. It travels in `ModelSpec.metadata`."""

from collections.abc import Mapping
from typing import Any

import msgspec

from inferry.compat.mlflow.schema import Input, Param

KEY = "mlflow"
#: The method through which a model that runs on `mlflow.pyfunc` takes a body of `/invocations` as it is.
INVOCATIONS = "invocations"
#: An ONNX classifier has an output with this suffix for each output of scores. It holds the scores by class.
BY_CLASS = ".by_class"


class Metadata(msgspec.Struct, frozen=True):
    """The facts of an `MLmodel` file. The paths are relative to its folder, and are empty if there is no such file."""

    #: This is empty if the model has no signature.
    inputs: tuple[Input, ...] = ()
    params: tuple[Param, ...] = ()
    example: str = ""
    is_from_type_hint: bool = False
    mlflow_version: str = ""
    #: The flavor that one of Inferry's own runtimes serves. It and the next three are empty for `mlflow.pyfunc`.
    flavor: str = ""
    model_class: str = ""
    predict_fn: str = ""
    code: str = ""

    @property
    def has_columns(self) -> bool:
        return bool(self.inputs) and self.inputs[0].tensor is None

    @property
    def has_names(self) -> bool:
        return bool(self.inputs) and self.inputs[0].name is not None


def metadata_in(by_system: Mapping[str, Any]) -> Metadata:
    """Return the entry of a spec's or a description's `metadata`. A model from elsewhere gets the defaults."""
    return msgspec.convert(by_system.get(KEY, {}), Metadata)
