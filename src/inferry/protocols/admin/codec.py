"""Converts the fields of a management call from JSON, and to and from protobuf. Both use the same field names."""

from typing import Any

import msgspec

from inferry.core.errors import InvalidInput, TooLarge, show
from inferry.core.request import MAX_NAMES
from inferry.wire import json
from inferry.wire.instances import unwrap_bytes

_OBJECT = msgspec.json.Decoder(dict[str, Any])


def from_json(body: Any) -> dict[str, Any]:
    """Decode the fields of a JSON body. A file is given as its text, or as `{"b64": ...}`."""
    fields = json.decode(_OBJECT, body) if len(body) else {}
    for name, value in [("the request", fields), *fields.items()]:
        if isinstance(value, dict | list) and len(value) > MAX_NAMES:
            raise TooLarge(f"{name[:80]}: expected at most {MAX_NAMES} entries, got {len(value)}")
    if isinstance(files := fields.get("files"), dict):
        fields["files"] = {
            path: data.encode() if isinstance(data, str) else unwrap_bytes(path, data) for path, data in files.items()
        }
    return fields


def from_message(message: Any) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for field, value in message.ListFields():
        if field.name == "settings":
            fields[field.name] = {key: _setting(key, text) for key, text in sorted(value.items())}
        elif field.message_type is not None:
            fields[field.name] = dict(sorted(value.items()))
        else:
            fields[field.name] = value if isinstance(value, str | bytes | int) else list(value)
    return fields


def to_message(kind: Any, report: object) -> bytes:
    fields = msgspec.to_builtins(report)
    for model in fields.get("models", [fields]):
        if "settings" in model:
            model["settings"] = {key: msgspec.json.encode(value).decode() for key, value in model["settings"].items()}
    return bytes(kind(**fields).SerializeToString())


def _setting(key: str, text: str) -> Any:
    try:
        return json.decode_any(text.encode())
    except InvalidInput:
        raise InvalidInput(f"setting {show(key)}: expected JSON, in which text has quotes, got {show(text)}") from None
