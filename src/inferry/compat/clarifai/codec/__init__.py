"""Codecs for Clarifai's messages, built on Clarifai's own classes. Importing this needs the `clarifai` extra."""

from typing import Any

from inferry.core.errors import Unsupported

try:
    from clarifai_grpc.grpc.api import resources_pb2, service_pb2
    from clarifai_grpc.grpc.api.status import status_code_pb2
except ModuleNotFoundError:
    raise Unsupported("Clarifai's protocol needs one more package; run: pip install 'inferry[clarifai]'") from None

resources: Any = resources_pb2
service: Any = service_pb2
codes: Any = status_code_pb2
