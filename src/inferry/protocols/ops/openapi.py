"""The OpenAPI 3.1 document of a server: its probes, and each model's JSON routes with that model's own types."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from inferry.core.about import __version__
from inferry.core.binding import sole_input
from inferry.core.signature import Description, Field, Signature
from inferry.core.tensors import DATATYPES
from inferry.core.values import to_flat, to_texts
from inferry.protocols import samples
from inferry.protocols.ops.schemas import ANY_LIST, TEXT, Schema, Schemas, array, either, of_option, or_null, record
from inferry.wire import instances

_FLAG: Schema = {"type": "boolean"}
_COUNT: Schema = {"type": "integer", "minimum": 0, "maximum": 2**64 - 1}
_SIZE: Schema = {"type": "integer", "minimum": 0, "maximum": 2**31 - 1}
_SHAPE = array({"type": "integer"})
_CONTROLS = {
    "priority": _COUNT | {"description": "1 goes first in the queue, and none last."},
    "timeout": _COUNT | {"description": "The most microseconds to wait in the queue."},
}
_ERRORS = {
    400: "The request breaks the protocol or the model's signature.",
    401: "The key is missing or wrong.",
    403: "The caller may not do this.",
    404: "The model has been unloaded.",
    413: "The request is over a limit.",
    500: "The model raised, crashed or broke its own signature.",
    501: "The server or the model lacks what is asked.",
    503: "The queue is full, or the model is not ready. With Retry-After, the request was not run.",
    504: "Time ran out.",
}
_TENSOR = {"name": TEXT, "datatype": {"enum": list(DATATYPES)}, "shape": _SHAPE}
_MAX_EXAMPLE_VALUES = 256


def document(models: Mapping[str, Description], prefix: str, *, needs_key: bool) -> dict[str, Any]:
    schemas = Schemas()
    schemas.components["inferry.Error"] = record({"error": TEXT}, ["error"])
    live = _json("It does.", record({"live": _FLAG}))
    ready = _json("Whether it is ready.", record({"name": TEXT, "ready": _FLAG}, ["ready"]))
    about = record({"name": TEXT, "version": TEXT, "extensions": array(TEXT)}, ["name", "version", "extensions"])
    paths = {
        "/v2/health/live": _probe("live", "Whether the process answers", {"200": live}),
        "/v2/health/ready": _probe("ready", "Whether the server is ready", {"200": ready, "400": ready}),
        "/v2": _get("server", "metadata", "The server's name and version", about),
        "/v1/models": _get(
            "server", "models", "The models' names", record({"models": array(TEXT)}, ["models"], more=True)
        ),
    }
    for name, description in models.items():
        v1, v2 = (f"/{protocol}/models/{quote(name, '')}" for protocol in ("v1", "v2"))
        if (main := description.main).method == "predict":
            paths[f"{v1}:predict"] = _predict(name, main, schemas)
            paths[f"{v2}/infer"] = _infer(name, main, schemas)
        if (streaming := description.choose(None, streamed=True)).method != "predict":
            paths[f"{v2}/generate_stream"] = _generate(name, streaming, schemas)
        paths[v2] = _get(name, "metadata", "Its tensors' names, datatypes and shapes", _metadata())
        paths[f"{v2}/ready"] = _probe("ready", "Whether the model is ready", {"200": ready, "400": ready}, name)
    _name_operations(paths)
    error = {"$ref": "#/components/schemas/inferry.Error"}
    errors = {str(status): _json(text, error) for status, text in _ERRORS.items()}
    components: dict[str, Any] = {"schemas": schemas.components, "responses": errors}
    if needs_key:
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Inferry", "version": __version__},
        "servers": [{"url": prefix or "/"}],
        "paths": paths,
        "components": components,
        **({"security": [{"key": []}]} if needs_key else {}),
    }


def _predict(name: str, signature: Signature, schemas: Schemas) -> Schema:
    fields = signature.inputs
    cell = {"type": ["number", "string", "boolean", "null"]}
    rows = {field.name: schemas.of_row(field, or_text=signature.tabular) for field in fields}
    forms = [record(rows, _required(fields), more=cell if signature.open_inputs else signature.tabular)]
    if signature.open_inputs:
        forms[0]["minProperties"] = 1
    if (sole := sole_input(signature)) and sole.is_whole_row:
        forms = [rows[sole.name]]
    elif sole:
        forms.insert(0 if sole in fields else 1, schemas.of_row(sole, or_text=signature.tabular))
    if fields and all(field.nullable for field in fields):  # A table's row may be a list of its cells.
        forms.append(array({}, len(rows)) | {"prefixItems": list(rows.values())})
    fixed = next((field.shape[0] for field in fields if field.shape and field.shape[0] != -1), -1)
    bounds = {"minItems": 1, **({"maxItems": signature.max_rows} if signature.max_rows else {})}
    given = {"instances": either(*(bounds | array(form, fixed) for form in forms))}
    request = record(given | _common_fields(signature, _output_name(signature)), given)
    example = {"instances": samples.sample_instances(signature)} if _has_example(signature) else None
    response = record({"predictions": array(_prediction(signature, schemas))}, ["predictions"])
    return _post(name, "predict", signature, request, _json("A prediction for each instance.", response), example)


def _prediction(signature: Signature, schemas: Schemas) -> Schema:
    if signature.open_outputs:
        return {}
    outputs = {}
    for field in signature.outputs:
        # Outputs that have no rows in common are returned whole, as one prediction.
        has_rows = field.shape != () and (len(signature.outputs) == 1 or signature.max_batch_size or signature.max_rows)
        whole = [] if has_rows else [schemas.nested(field, field.shape, output=True)]
        if whole and field.one_per_row:
            whole = [] if all(each.one_per_row for each in signature.outputs) else [array(whole[0]), *whole]
        outputs[field.name] = either(schemas.of_row(field, output=True), *whole)
    return either(*[record(outputs)] * (len(outputs) > 1), *outputs.values())  # A single output is not wrapped.


def _infer(name: str, signature: Signature, schemas: Schemas) -> Schema:
    def tensor(field: Field) -> Schema:
        element = TEXT if field.datatype == "BYTES" else schemas.of_element(field)
        properties = {
            "name": TEXT if field.kind == "features" else {"const": field.name},
            "datatype": {"enum": _datatypes(field)},
            "shape": _shape(field),
            "data": _values(field, element) | {"description": "As many as the shape holds, in row-major order."},
        }
        return record(properties, properties, more=True)

    any_tensor = record(_TENSOR | {"data": ANY_LIST}, [*_TENSOR, "data"], more=True)
    if signature.open_inputs:
        inputs = array(any_tensor) | {"minItems": 1}
    else:
        counts = {"minItems": len(_required(signature.inputs)), "maxItems": len(signature.inputs)}
        as_numbers = [Field(each.name, "tensor", "FP64") for each in signature.inputs if each.number_list_depth]
        inputs = array(either(*map(tensor, (*signature.inputs, *as_numbers)))) | counts
    if signature.features:
        inputs = either(inputs, array(tensor(signature.features), 1))
    requested_output = record({"name": _output_name(signature)}, ["name"], more=True)
    request = record({"inputs": inputs, **_common_fields(signature, requested_output)}, ["inputs"], more=True)
    about = {"model_name": TEXT, "model_version": TEXT, "outputs": array(any_tensor)}
    response = _json("The output tensors.", record(about | {"id": TEXT, "parameters": {"type": "object"}}, about))
    return _post(name, "infer", signature, request, response, _sample_tensors(signature))


def _datatypes(field: Field) -> list[str]:
    """Return the accepted datatypes. A tensor must match exactly, while a row's numbers are converted."""
    if field.datatype is not None and (field.kind == "tensor" or field.datatype in ("BYTES", "BOOL")):
        return [field.datatype]
    takes_text = field.datatype is None and field.kind != "features"
    return [each for each in DATATYPES if takes_text or each != "BYTES"]


def _shape(field: Field) -> Schema:
    if field.one_per_row:  # The shape is usually [rows].
        return array(_SIZE) | {"prefixItems": [_SIZE, {"const": 1}], "maxItems": 2}
    if field.shape is None:
        return array(_SIZE)
    sizes = [_SIZE if size == -1 else {"const": size} for size in field.shape]
    return array(_SIZE, len(sizes)) | ({"prefixItems": sizes} if sizes else {})


def _values(field: Field, element: Schema) -> Schema:
    """Describe a tensor's elements, which may be flat or nested. A single element needs no list."""
    listed = array(either(element, ANY_LIST))
    return listed if any(size > 1 for size in field.shape or ()) else either(listed, element)


def _sample_tensors(signature: Signature) -> dict[str, Any] | None:
    if not _has_example(signature):
        return None
    rows, inputs = instances.Instances(samples.sample_instances(signature)), []
    for name, tensor in instances.to_request(rows, signature).inputs.items():
        data = to_texts(tensor) if tensor.datatype == "BYTES" else to_flat(tensor)
        inputs.append({"name": name, "datatype": tensor.datatype, "shape": tensor.shape, "data": data})
    return {"inputs": inputs}


def _generate(name: str, signature: Signature, schemas: Schemas) -> Schema:
    def value(field: Field) -> Schema:
        if not field.one_per_row:
            return _values(field, schemas.of_element(field))
        row = schemas.of_row(field)
        return row if field.kind == "json" else either(row, array(row, -1 if field is signature.streamed else 1))

    keys = {field.name: value(field) for field in signature.all_inputs}
    keys = {"id": TEXT} | _parameters(signature)["properties"] | keys
    request = record(keys, _required(signature.inputs), more=signature.open_options or signature.open_inputs)
    names = ", ".join(field.name for field in signature.outputs) or "its outputs"
    about = f"An event for each chunk, whose data is JSON with {names}. A late error is an event with error."
    event = record({"data": TEXT | {"contentMediaType": "application/json"}}, ["data"], more=True)
    response = {"description": about, "content": {"text/event-stream": {"schema": event}}}
    example = samples.sample_generate_body(signature) if _has_example(signature) else None
    return _post(name, "generate_stream", signature, request, response, example)


def _common_fields(signature: Signature, output: Schema) -> dict[str, Schema]:
    return {"parameters": or_null(_parameters(signature)), "outputs": or_null(array(output)), "id": or_null(TEXT)}


def _parameters(signature: Signature) -> Schema:
    more = {"type": ["number", "string", "boolean"]} if signature.open_options else False
    return record({option.name: of_option(option) for option in signature.options} | _CONTROLS, more=more)


def _metadata() -> Schema:
    tensors = array(record(_TENSOR, _TENSOR))
    properties = {"name": TEXT, "versions": array(TEXT), "platform": TEXT, "inputs": tensors, "outputs": tensors}
    return record(properties, properties)


def _output_name(signature: Signature) -> Schema:
    return TEXT if signature.open_outputs else {"enum": [field.name for field in signature.outputs]}


def _required(fields: tuple[Field, ...]) -> list[str]:
    replaceable = {field.replaces for field in fields}
    return [field.name for field in fields if not field.optional and field.name not in replaceable]


def _has_example(signature: Signature) -> bool:
    return samples.sample_size(signature) <= _MAX_EXAMPLE_VALUES and not samples.is_guess(signature)


def _json(description: str, schema: Schema) -> Schema:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _error_responses(*statuses: int) -> Schema:
    return {str(status): {"$ref": f"#/components/responses/{status}"} for status in statuses}


def _post(name: str, verb: str, signature: Signature, request: Schema, response: Schema, example: object) -> Schema:
    content = {"schema": request, **({"example": example} if example else {})}
    operation = {"tags": [name], "operationId": verb, "summary": signature.description or f"Call {signature.name}"}
    body = {"required": True, "content": {"application/json": content}}
    return {"post": operation | {"requestBody": body, "responses": {"200": response, **_error_responses(*_ERRORS)}}}


def _get(tag: str, verb: str, summary: str, schema: Schema) -> Schema:
    responses = {"200": _json(f"{summary}.", schema), **_error_responses(401, 403, 404, 503)}
    return {"get": {"tags": [tag], "operationId": verb, "summary": summary, "responses": responses}}


def _probe(verb: str, summary: str, responses: Schema, tag: str = "server") -> Schema:
    return {"get": {"tags": [tag], "operationId": verb, "summary": summary, "responses": responses, "security": []}}


def _name_operations(paths: dict[str, Schema]) -> None:
    """Make each operation's id a unique identifier, since client generators turn it into a function's name."""
    taken = set()
    for operation in (operation for path in paths.values() for operation in path.values()):
        name = re.sub(r"\W", "_", f"{operation['operationId']}_{operation['tags'][0]}", flags=re.ASCII)
        while name in taken:
            name += "_"
        taken.add(name)
        operation["operationId"] = name
