"""Applies `[thresholds]` and `[rename]` to a model's responses. This runs in the front, so a change needs no reload."""

import asyncio
import contextlib
import re
from typing import Any

import msgspec
from msgspec.structs import replace

from inferry.core.concepts import VENDOR_KEY
from inferry.core.errors import ModelError
from inferry.core.request import Response
from inferry.core.settings import Settings
from inferry.core.signature import Description, Field, Signature
from inferry.core.tensors import RawTensor, byte_size, packed
from inferry.core.values import to_flat
from inferry.engine.requests.pending import PendingRequest
from inferry.engine.requests.validation import RequestInfo

_DROPPED: Any = object()
_CONCEPT_TYPE_NAME = re.compile(r"(^|[._])Concept$")
#: Larger outputs are edited on a thread.
_MAX_INLINE_BYTES = 256 * 1024


class LabelEditor:
    """Drops the concepts that are below their thresholds and renames labels, for one model version."""

    def __init__(self, description: Description, settings: Settings) -> None:
        self._thresholds, self._rename = settings.thresholds, settings.rename
        self._default_threshold = settings.thresholds.get("*", -float("inf"))
        signatures = description.signatures
        #: For each method, these hold the outputs that are labels, and the outputs that are known to hold no concepts.
        self._labels = {method: _label_outputs(each) if self._rename else set() for method, each in signatures.items()}
        self._without_concepts = {
            method: {field.name for field in each.outputs if not _may_hold_concepts(field)}
            for method, each in signatures.items()
        }
        edited = {key: self._edit_signature(each) for key, each in signatures.items()}
        #: The description that clients see. Numeric labels become text if any label is renamed.
        self.description = replace(description, signatures=edited)
        concepts = any(each.open_outputs or any(map(_may_hold_concepts, each.outputs)) for each in signatures.values())
        #: Why `[thresholds]` or `[rename]` has no effect on this model, if that is the case.
        self.no_effect_reason: str | None = None
        if self._thresholds and not concepts:
            self.no_effect_reason = "[thresholds] apply to Concept and Region results, and this model gives none"
        elif self._rename and not concepts and not any(self._labels.values()):
            self.no_effect_reason = (
                "[rename] applies to Concept and Region results and to labels, and this model gives none"
            )

    def edit(self, info: RequestInfo, outputs: dict[str, RawTensor]) -> dict[str, RawTensor]:
        labels, without_concepts = self._labels[info.name], self._without_concepts[info.name]
        for name, tensor in outputs.items():
            if name in labels:
                outputs[name] = self._renamed(tensor)
            elif name not in without_concepts and tensor.content == "json":
                outputs[name] = replace(tensor, data=[self._edit_json(text) for text in tensor.data])
            elif name not in without_concepts and tensor.content == "text" and info.method == "predict":
                outputs[name] = self._renamed(tensor)  # The model has no type hint for its result.
        return outputs

    def edit_and_end(self, pending: PendingRequest, response: Response) -> None:
        """End a request with its edited response. Large outputs are edited on a thread, to spare the event loop."""

        def edit_and_pack() -> Response:
            outputs = self.edit(pending.info, response.outputs)
            return replace(response, outputs={name: packed(each) for name, each in outputs.items()})

        def finish(editing: asyncio.Future[Response]) -> None:
            pending.end(ModelError("the labels cannot be edited") if editing.exception() else editing.result())

        if sum(map(byte_size, response.outputs.values())) <= _MAX_INLINE_BYTES:
            pending.end(replace(response, outputs=self.edit(pending.info, response.outputs)))
        else:
            asyncio.get_running_loop().run_in_executor(None, edit_and_pack).add_done_callback(finish)

    def _edit_signature(self, signature: Signature) -> Signature:
        labels = self._labels[signature.name]
        outputs = [replace(field, datatype="BYTES") if field.name in labels else field for field in signature.outputs]
        outputs = [replace(it, labels=tuple(self._rename.get(each, each) for each in it.labels)) for it in outputs]
        return replace(signature, outputs=tuple(outputs))

    def _renamed(self, tensor: RawTensor) -> RawTensor:
        values = to_flat(tensor)
        texts = [b"" if each is None else each if isinstance(each, bytes) else _label_text(each) for each in values]
        data = [
            self._rename[key].encode() if (key := text.decode(errors="replace")) in self._rename else text
            for text in texts
        ]
        content = tensor.content if tensor.datatype == "BYTES" else "text"
        return RawTensor("BYTES", tensor.shape, data, content, tensor.missing)

    def _edit_json(self, text: bytes) -> bytes:
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            value = self._edit_value(msgspec.json.decode(text))
            return msgspec.json.encode(None if value is _DROPPED else value)
        return text

    def _edit_value(self, value: Any) -> Any:
        """Drop low concepts, and regions that lose all their concepts. Outside a list, a dropped value becomes null."""
        if type(value) is list:
            return [item for item in map(self._edit_value, value) if item is not _DROPPED]
        if type(value) is not dict:
            return value
        keys = value.keys() - {VENDOR_KEY}
        if keys == {"name", "value"} and type(name := value["name"]) is str:
            if type(value["value"]) is float and value["value"] < self._thresholds.get(name, self._default_threshold):
                return _DROPPED
            return value | {"name": self._rename.get(name, name)}
        edited = {key: self._edit_value(item) for key, item in value.items()}
        if keys == {"box", "concepts"} and value["concepts"] and not edited["concepts"]:
            return _DROPPED
        return {key: None if item is _DROPPED else item for key, item in edited.items()}


def _may_hold_concepts(field: Field) -> bool:
    if field.kind != "json":
        return field.kind == "tensor" and field.datatype is None and field.shape is None
    return not field.schema or any(map(_CONCEPT_TYPE_NAME.search, field.schema.get("$defs", ()))) or bool(field.holds)


def _label_outputs(signature: Signature) -> set[str]:
    """Return the outputs marked as labels, or else the text outputs of a `predict` that returns no concepts."""
    if marked := {field.name for field in signature.outputs if field.holds == "label"}:
        return marked
    if signature.method != "predict" or any(field.holds for field in signature.outputs):
        return set()
    return {field.name for field in signature.outputs if field.kind == "text"}


def _label_text(label: float) -> bytes:
    """Format a label as a user writes it: `true`, or `1` for a class that was trained as 1.0."""
    return str(int(label) if type(label) is float and label.is_integer() else label).lower().encode()
