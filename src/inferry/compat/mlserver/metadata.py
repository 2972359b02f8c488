"""What the front and a worker need to know about an MLServer model, and the messages between them."""

from collections.abc import Mapping
from typing import Any

import msgspec

from inferry.compat.mlserver.settings import TensorMetadata

KEY = "mlserver"
#: The key of a custom class's `[settings]` that lists further folders for `sys.path`.
IMPORT_PATHS = "import_paths"
#: The option that holds a `RequestDetails`. It is bytes, which no client can send, so its headers can be trusted.
REQUEST_DETAILS = "inferry_mlserver_request"
#: The output that holds a `ResponseDetails` in each row. It is returned only to a request with that option.
RESPONSE_DETAILS = "inferry_mlserver_response"


class Metadata(msgspec.Struct, frozen=True):
    """The facts of a `model-settings.json`. They travel in `ModelSpec.metadata`, which clients can read."""

    #: The library of a built-in runtime, such as `sklearn`. It is empty for a custom class.
    library: str = ""
    predict_fn: str = "predict"
    version: str = ""
    platform: str = ""
    content_type: str | None = None
    inputs: tuple[TensorMetadata, ...] = ()
    outputs: tuple[TensorMetadata, ...] = ()


class RequestDetails(msgspec.Struct):
    """The parts of an `InferenceRequest` that Inferry's requests do not take to a model."""

    id: str = ""
    parameters: dict[str, Any] = {}
    #: The parameters of each input that has any, and of each requested output.
    inputs: dict[str, dict[str, Any]] = {}
    outputs: dict[str, dict[str, Any]] = {}


class ResponseDetails(msgspec.Struct):
    """The parameters of an `InferenceResponse` and of its outputs."""

    parameters: dict[str, Any]
    outputs: dict[str, dict[str, Any]]


def metadata_in(by_system: Mapping[str, Any]) -> Metadata | None:
    return msgspec.convert(by_system[KEY], Metadata) if KEY in by_system else None
