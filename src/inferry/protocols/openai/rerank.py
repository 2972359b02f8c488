"""`POST /v1/rerank`, in the form that Cohere and Jina use."""

import secrets
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from inferry.core.binding import bind
from inferry.core.errors import ModelError, TooLarge
from inferry.core.request import Request, Response
from inferry.core.signature import Description, Signature
from inferry.core.tensors import numbers
from inferry.protocols.openai.embeddings import TOKEN_COUNT, token_count
from inferry.protocols.openai.errors import BadParameter
from inferry.protocols.openai.fitting import find_method, is_text, main_output, requested_outputs, required_inputs
from inferry.protocols.openai.parameters import Parameters

MAX_DOCUMENTS = 10_000
#: The model gets a copy of the query with each document.
_MAX_QUERY_CHARACTERS = 64_000_000


class _Document(msgspec.Struct):
    """A document as an object. Its other keys, such as an id, are the client's own."""

    text: str
    #: Jina's multimodal models score an image too.
    image: Any = None


class Format(NamedTuple):
    """Which results a client wants. `documents` is empty unless it wants those back."""

    top_n: int | None
    documents: list[str]


def to_request(parameters: Parameters, description: Description) -> tuple[Request, Format]:
    signature = find_method(description, ["predict"], _fits, "takes a query and one other text, and returns a score")
    query = parameters.take("query", str)
    given = parameters.take(
        "documents", Annotated[list[str | _Document], msgspec.Meta(min_length=1, max_length=MAX_DOCUMENTS)]
    )
    if any(isinstance(each, _Document) and each.image is not None for each in given):
        raise BadParameter("documents", "an image is not supported; send only text")
    documents = [each if isinstance(each, str) else each.text for each in given]
    if len(query) * len(documents) > _MAX_QUERY_CHARACTERS:
        raise TooLarge(f"a query of {len(query)} characters is too long for {len(documents)} documents")
    top_n = parameters.take("top_n", Annotated[int, msgspec.Meta(ge=1)], None)
    wanted = Format(top_n, documents if parameters.take("return_documents", bool, False) else [])
    columns = {
        each.name: [query] * len(documents) if each.name == "query" else documents
        for each in required_inputs(signature)
    }
    options, outputs = parameters.as_options(signature), requested_outputs(signature, [TOKEN_COUNT])
    return Request(bind(signature, columns), options, outputs), wanted


def encode(response: Response, wanted: Format) -> bytes:
    tensor = next(iter(response.outputs.values()))
    if tensor.datatype == "BYTES" or tensor.shape[1:] not in ((), (1,)):
        raise ModelError("the model has not returned one score for each document")
    scores, results = numbers(tensor).astype(np.float64), []
    for index in np.argsort(-scores, kind="stable")[: wanted.top_n].tolist():
        result: dict[str, Any] = {"index": index, "relevance_score": float(scores[index])}
        results.append(result | {"document": {"text": wanted.documents[index]}} if wanted.documents else result)
    usage = {"total_tokens": token_count(response)}
    return msgspec.json.encode(
        {"id": secrets.token_hex(12), "model": response.model, "results": results, "usage": usage}
    )


def _fits(signature: Signature) -> bool:
    inputs, output = required_inputs(signature), main_output(signature)
    takes_pair = len(inputs) == 2 and all(map(is_text, inputs)) and any(field.name == "query" for field in inputs)
    return takes_pair and (output is None or output.datatype != "BYTES")
