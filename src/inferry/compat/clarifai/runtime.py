"""The runtime for models written on Clarifai's `ModelClass`."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, cast

from inferry.compat.clarifai.codec import codes, service, signatures, statuses
from inferry.compat.clarifai.codec.calls import METHOD_KEY, MethodCodec
from inferry.core.tensors import RawTensor
from inferry.runtimes.base import Outputs, Runtime, Source, Tensors


def load_class(sdk: Any, model_class: Any) -> Runtime:
    sdk._RAISE_EXCEPTIONS = True  # Otherwise the SDK logs a model's exception itself, and returns only its text.
    return ClarifaiRuntime(model_class)


class ClarifaiRuntime(Runtime):
    """Calls a `ModelClass` through the SDK that the model imports, as Clarifai's own runner would."""

    def __init__(self, model_class: Any) -> None:
        self._model = model_class()
        request = service.PostModelOutputsRequest()
        request.inputs.add().data.metadata[METHOD_KEY] = signatures.GET_SIGNATURES
        [listing] = _results(self._model.predict_wrapper(request))
        self.description = signatures.from_json(listing.text.raw, "clarifai")
        self._calls = {name: MethodCodec(signature) for name, signature in self.description.signatures.items()}
        self._model.load_model()

    def run(
        self, method: str, inputs: dict[str, RawTensor], options: dict[str, Any], outputs: Sequence[str], rows: int
    ) -> Outputs:
        calls, request = self._calls[method], service.PostModelOutputsRequest()
        calls.write_arguments(inputs, options, rows, request)
        results = []
        # Given several rows, the SDK would call the model for all of them before it read the first result.
        for row in request.inputs:
            results += _results(self._model.predict_wrapper(service.PostModelOutputsRequest(inputs=[row])))
        return calls.read_results(results)

    def stream(self, method: str, inputs: Tensors, options: dict[str, Any], source: Source) -> Iterator[Tensors]:
        calls = self._calls[method]
        if calls.signature.streamed is None:
            responses = self._model.generate_wrapper(next(calls.requests(inputs, options, [{}])))
        else:
            requests = calls.requests(inputs, options, cast(Iterator[Tensors], source))
            if (first := next(requests, None)) is None:  # The SDK cannot start an empty stream.
                return
            responses = self._model.stream_wrapper(itertools.chain([first], requests))
        with contextlib.closing(responses):
            for response in responses:
                yield calls.read_results(_results(response))


def _results(response: Any) -> list[Any]:
    if response.status.code != codes.SUCCESS:
        raise statuses.to_failure(response.status).exception()
    return [output.data for output in response.outputs]
