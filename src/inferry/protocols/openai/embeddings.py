"""`POST /v1/embeddings`."""

import base64
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np

from inferry.core.binding import bind
from inferry.core.errors import ModelError
from inferry.core.request import Request, Response
from inferry.core.signature import Description, Signature
from inferry.core.tensors import FLOATS, Array, RawTensor, numbers
from inferry.protocols.openai.errors import BadParameter
from inferry.protocols.openai.fitting import find_method, is_text, main_output, requested_outputs, required_inputs
from inferry.protocols.openai.parameters import Parameters

MAX_INPUTS = 2048
#: A model may declare an output of this name, with the number of tokens in each row.
TOKEN_COUNT = "token_count"


class Format(NamedTuple):
    """How a client wants its vectors."""

    is_base64: bool
    dimensions: int | None


def to_request(parameters: Parameters, description: Description) -> tuple[Request, Format]:
    signature = find_method(description, ["predict"], _fits, "takes one text and returns a vector")
    if isinstance(given := parameters.peek("input"), list) and given and isinstance(given[0], int | list):
        advice = "in LangChain, set check_embedding_ctx_length=False"
        raise BadParameter("input", f"expected text, got token ids, which belong to another tokenizer; {advice}")
    texts = parameters.take("input", str | Annotated[list[str], msgspec.Meta(min_length=1, max_length=MAX_INPUTS)])
    is_base64 = parameters.take("encoding_format", Literal["float", "base64"], "float") == "base64"
    dimensions = parameters.take("dimensions", Annotated[int, msgspec.Meta(ge=1)], None)
    inputs = bind(signature, {required_inputs(signature)[0].name: [texts] if isinstance(texts, str) else texts})
    request = Request(inputs, parameters.as_options(signature), requested_outputs(signature, [TOKEN_COUNT]))
    return request, Format(is_base64, dimensions)


def encode(response: Response, wanted: Format) -> bytes:
    vectors = _vectors(next(iter(response.outputs.values())))
    if wanted.dimensions is not None:
        vectors = _shortened(vectors, wanted.dimensions)
    rows = [base64.b64encode(row.astype("<f4")).decode() for row in vectors] if wanted.is_base64 else vectors.tolist()
    data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
    tokens = token_count(response)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return msgspec.json.encode({"object": "list", "data": data, "model": response.model, "usage": usage})


def token_count(response: Response) -> int:
    counts = response.outputs.get(TOKEN_COUNT)
    return 0 if counts is None or counts.datatype == "BYTES" else int(np.nansum(numbers(counts)))


def _fits(signature: Signature) -> bool:
    inputs, output = required_inputs(signature), main_output(signature)
    if len(inputs) != 1 or not is_text(inputs[0]):
        return False
    is_tensor = output is not None and output.kind == "tensor" and output.datatype in (None, *FLOATS)
    return output is None or output.number_list_depth == 1 or (is_tensor and len(output.shape or (-1, -1)) == 2)


def _vectors(tensor: RawTensor) -> Array:
    try:
        if tensor.content == "json":
            return np.array([msgspec.json.decode(text, type=list[float]) for text in tensor.data])
        if tensor.datatype != "BYTES" and len(tensor.shape) == 2:
            return numbers(tensor).reshape(tensor.shape)
    except (ValueError, msgspec.DecodeError):
        pass
    raise ModelError("the model has not returned one vector of finite numbers for each text, all of the same length")


def _shortened(vectors: Array, dimensions: int) -> Array:
    """Keep the first values of each vector. A vector of length 1 keeps that length."""
    if dimensions > vectors.shape[1]:
        raise BadParameter("dimensions", f"expected at most {vectors.shape[1]}, got {dimensions}")
    kept = vectors[:, :dimensions]
    is_unit = np.abs(np.linalg.norm(vectors, axis=1, keepdims=True) - 1) < 1e-2
    return np.where(is_unit, kept / np.linalg.norm(kept, axis=1, keepdims=True).clip(1e-12), kept)
