"""Converts between Inferry's `Signature` and Clarifai's `MethodSignature`."""

import contextlib
import json
import keyword
import re
from collections.abc import Iterable
from typing import Any

from google.protobuf import json_format
from msgspec.structs import replace

from inferry.compat.clarifai.codec import resources
from inferry.compat.clarifai.codec.values import MEDIA, Type
from inferry.core.errors import LoadError
from inferry.core.request import is_control
from inferry.core.signature import Description, Field, Option, Signature
from inferry.core.tensors import FLOATS

#: The method that returns the signatures of the other methods.
GET_SIGNATURES = "_GET_SIGNATURES"
#: The one argument of a model whose columns are not declared.
COLUMNS = "columns"
METHOD_TYPES = {
    "predict": resources.UNARY_UNARY,
    "generate": resources.UNARY_STREAMING,
    "stream": resources.STREAMING_STREAMING,
}
_OPTIONS = {"str": Type.STR, "bytes": Type.BYTES, "int": Type.INT, "float": Type.FLOAT, "bool": Type.BOOL}
_SCHEMA_TYPES = {"string": Type.STR, "integer": Type.INT, "number": Type.FLOAT, "boolean": Type.BOOL}
_STRUCTURES = {"concept": Type.CONCEPT, "region": Type.REGION}
_FIELDS: dict[int, tuple[Any, str]] = {
    **dict.fromkeys((Type.STR, Type.TEXT), ("text", "BYTES")),
    **{code: (kind, "BYTES") for code, kind in (MEDIA | {Type.BYTES: "bytes"}).items()},
    **{Type.INT: ("scalar", "INT64"), Type.FLOAT: ("scalar", "FP64"), Type.BOOL: ("scalar", "BOOL")},
}


def is_by_row(signature: Signature) -> bool:
    """Return whether one Clarifai input is one row, in which case an array in the result drops its row axis."""
    return signature.open_inputs or any(field.one_per_row for field in signature.all_inputs)


def results_of(signature: Signature) -> list[Field]:
    return [field for field in signature.outputs if not field.optional]


def to_clarifai(signature: Signature) -> Any:
    """Build the `MethodSignature`. Its arguments are in Inferry's order: the stream, the inputs and the options."""
    if signature.origin:
        return resources.MethodSignature.FromString(signature.origin)
    method = resources.MethodSignature(
        name=signature.name, method_type=METHOD_TYPES[signature.method], description=signature.description
    )
    arguments = [
        _type_of(field, required=not (field.optional or field.nullable), iterator=field is signature.streamed)
        for field in signature.all_inputs
    ]
    for option in signature.options:
        default = option.default.decode(errors="replace") if isinstance(option.default, bytes) else option.default
        text = default if isinstance(default, str) else json.dumps(default)
        code = _OPTIONS[option.type]
        arguments.append(Type(name=option.name, type=code, default=text, description=option.description))
    arguments += [Type(name=COLUMNS, type=Type.JSON_DATA, required=True)] * signature.open_inputs
    method.input_fields.extend(_with_identifiers(arguments))
    many = not is_by_row(signature) and bool(signature.max_batch_size or signature.features)
    results = [
        _list_of(_type_of(field)) if many and field.one_per_row else _type_of(field) for field in results_of(signature)
    ]
    container = Type.NAMED_FIELDS if results else Type.JSON_DATA
    result = results[0] if len(results) == 1 else Type(type=container, type_args=results)
    result.name, result.iterator = "return", signature.method != "predict"
    method.output_fields.append(result)
    return method


def to_json(description: Description) -> str:
    methods = {name: json_format.MessageToDict(to_clarifai(each)) for name, each in description.signatures.items()}
    return json.dumps(methods)


def from_json(text: str, runtime: str) -> Description:
    """Parse signatures. A method that is named after its kind comes first, so a call with no method name reaches it."""
    try:
        methods = [json_format.ParseDict(each, resources.MethodSignature(), True) for each in json.loads(text).values()]
        signatures = [_from_clarifai(method) for method in methods]
    except (ValueError, TypeError, AttributeError, LookupError, RecursionError, json_format.ParseError) as error:
        raise LoadError(f"its methods' signatures cannot be read: {str(error)[:200]}") from None
    if not signatures:
        raise LoadError("it has no method that is marked @ModelClass.method")
    signatures.sort(key=lambda each: (list(METHOD_TYPES).index(each.method), bool(each.alias)))
    return Description(runtime, {signature.name: signature for signature in signatures})


def _from_clarifai(method: Any) -> Signature:
    kind = {code: name for name, code in METHOD_TYPES.items()}[method.method_type]
    inputs, options, streamed = [], [], None
    for argument in method.input_fields:
        if argument.iterator:
            streamed = _field_of(argument)
        elif (option := _option_of(argument)) is not None:
            options.append(option)
        else:
            inputs.append(replace(_field_of(argument), optional=not argument.required))
    if (streamed is None) == (kind == "stream"):
        raise ValueError(f"{method.name} must have one iterator if it reads a stream, and else none")
    [result] = method.output_fields
    is_named = result.type == Type.NAMED_FIELDS
    outputs = list(map(_field_of, result.type_args)) if is_named else [replace(_field_of(result), name="output")]
    signature = Signature(
        kind, tuple(inputs), tuple(outputs), tuple(options), description=method.description, streamed=streamed
    )
    return replace(signature, alias=method.name * (method.name != kind), origin=method.SerializeToString())


def _option_of(argument: Any) -> Option | None:
    kind: Any = next((name for name, code in _OPTIONS.items() if code == argument.type), None)
    if argument.required or kind in (None, "bytes") or is_control(argument.name):
        return None
    default = None if kind != "str" or argument.default == "null" else argument.default
    with contextlib.suppress(ValueError, TypeError):
        if kind != "str":
            default = {"int": int, "float": float, "bool": bool}[kind](json.loads(argument.default.lower()))
    return Option(argument.name, kind, default, nullable=default is None, description=argument.description)


def _field_of(kind: Any) -> Field:
    if kind.type == Type.NDARRAY:
        return Field(kind.name, description=kind.description)
    if kind.type in _FIELDS:
        return Field(kind.name, *_FIELDS[kind.type], (-1,), description=kind.description)
    item = kind.type_args[0] if kind.type == Type.LIST else kind
    holds: Any = next((name for name, code in _STRUCTURES.items() if code == item.type), "")
    return Field(kind.name, "json", "BYTES", (-1,), description=kind.description, schema=_schema_of(kind), holds=holds)


def _schema_of(kind: Any) -> dict[str, Any]:
    """Build enough of a schema to tell a list of rows from a list-valued row, generate a sample and find concepts."""
    inner = {each.name: _schema_of(each) for each in kind.type_args}
    schema: dict[str, Any]
    if kind.type == Type.LIST:
        schema = {"type": "array", "items": next(iter(inner.values()))}
    elif kind.type == Type.TUPLE:
        schema = {"type": "array", "prefixItems": list(map(_schema_of, kind.type_args))}
    elif kind.type == Type.NAMED_FIELDS:
        schema = {"type": "object", "properties": inner, "required": list(inner)}
    elif kind.type in _STRUCTURES.values():
        return {"type": "object", "$defs": {"Concept": {"type": "object"}}}
    else:
        names = {code: name for name, code in _SCHEMA_TYPES.items()} | {Type.TEXT: "string"}
        return {"type": names[kind.type]} if kind.type in names else {"examples": [{}]}
    definitions = {name: each for part in kind.type_args for name, each in _schema_of(part).get("$defs", {}).items()}
    return schema | {"$defs": definitions} if definitions else schema


def _type_of(field: Field, **traits: bool) -> Any:
    if field.kind == "json":
        kind = _type_of_json(field.schema or {}, field.holds)
    elif field.one_per_row:
        codes = {name: code for code, name in MEDIA.items()}
        codes |= {"bytes": Type.BYTES, "text": Type.STR, "category": Type.STR}
        by_datatype = {"BYTES": Type.STR, "BOOL": Type.BOOL, None: Type.FLOAT, **dict.fromkeys(FLOATS, Type.FLOAT)}
        kind = Type(type=codes.get(field.kind) or by_datatype.get(field.datatype, Type.INT))
    elif field.datatype == "BYTES":  # Clarifai's arrays hold only numbers.
        shape = field.shape or (-1,)
        kind = Type(type=Type.STR) if {*shape[1:]} == {1} or shape == (1,) else _list_of(Type(type=Type.STR))
    else:
        kind = Type(type=Type.NDARRAY)
    kind.MergeFrom(Type(name=field.name, description=field.description, **traits))
    return kind


def _type_of_json(schema: dict[str, Any], holds: str) -> Any:
    branches = [each for each in schema.get("anyOf", [schema]) if each.get("type") != "null"]
    schema = branches[0] if len(branches) == 1 else {}
    if schema.get("type") == "array" and "items" in schema:
        item = _type_of_json(schema["items"] or {}, holds)
        return item if item.type == Type.JSON_DATA else _list_of(item)
    return Type(type=_STRUCTURES.get(holds) or _SCHEMA_TYPES.get(str(schema.get("type")), Type.JSON_DATA))


def _list_of(item: Any) -> Any:
    return Type(name=item.name, type=Type.LIST, type_args=[item])


def _with_identifiers(arguments: Iterable[Any]) -> Iterable[Any]:
    """Make the names valid Python, since the SDK builds a function and a column may be called `petal width (cm)`."""
    taken = {"with_proto"}
    for argument in arguments:
        name = re.sub(r"\W+", "_", argument.name).rstrip("_") if not argument.name.isidentifier() else argument.name
        name = name if name.isidentifier() else f"_{name.encode('ascii', 'ignore').decode()}"
        while name in taken or keyword.iskeyword(name):
            name += "_"
        taken.add(name)
        argument.name = name
        yield argument
