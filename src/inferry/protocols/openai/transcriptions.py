"""`POST /v1/audio/transcriptions`."""

from typing import Any, Literal, NamedTuple

import msgspec

from inferry.core.binding import bind
from inferry.core.errors import InvalidInput, ModelError, show
from inferry.core.request import Request, Response
from inferry.core.signature import Description, Signature
from inferry.core.tensors import Buffer
from inferry.net.exchange import JSON, PLAIN_TEXT, Headers
from inferry.protocols.openai.errors import BadParameter
from inferry.protocols.openai.fitting import find_method, is_text, main_output, requested_outputs, required_inputs
from inferry.protocols.openai.parameters import Parameters
from inferry.wire import forms
from inferry.wire.instances import json_values

_Format = Literal["json", "text", "verbose_json", "srt", "vtt"]
#: The fields of a form that stay text. Any other is read as a number or a boolean if it is one.
_TEXT_FIELDS = ("model", "language", "prompt", "response_format", "user")


class _Span(msgspec.Struct):
    """An entry of a model's output `segments` or `words`."""

    text: str
    start: float
    end: float


class Format(NamedTuple):
    """The format of the response, and the outputs with timestamps that it has."""

    name: _Format
    spans: tuple[str, ...]


def decode(body: Buffer, content_type: bytes) -> Parameters:
    if not forms.is_multipart(content_type):
        raise InvalidInput("expected a multipart form with a file and a model")
    values: dict[str, Any] = {}
    for name, data, _, _ in forms.read_multipart(bytes(body), content_type):
        value = data if name == "file" else data.decode(errors="replace")
        if name.endswith("[]"):
            values[name] = [*values.get(name, ()), value]
        elif name in values:
            raise BadParameter(name, "expected it once, got it twice")
        elif data:
            values[name] = value if name in ("file", *_TEXT_FIELDS) else forms.literal(name, data)
    return Parameters(values)


def to_request(parameters: Parameters, description: Description) -> tuple[Request, Format]:
    signature = find_method(description, ["predict"], _fits, "takes audio and returns text")
    name = parameters.take("response_format", _Format, "json")
    granularities = parameters.take("timestamp_granularities[]", list[Literal["segment", "word"]], [])
    if granularities and name != "verbose_json":
        raise BadParameter("timestamp_granularities", "it needs the response_format verbose_json")
    spans = (
        () if name in ("json", "text") else tuple(f"{each}s" for each in dict.fromkeys(granularities or ["segment"]))
    )
    declared = {field.name for field in signature.outputs} | {option.name for option in signature.options}
    for output in {*spans} - declared:
        raise BadParameter("response_format", f"{name} needs a model that has the output {show(output)}")
    if parameters.peek("temperature") == 0 and "temperature" not in declared:
        parameters.take("temperature", float)
    if parameters.take("stream", bool, False):
        raise BadParameter("stream", "a transcription cannot be streamed")
    inputs = bind(signature, {required_inputs(signature)[0].name: [parameters.take("file", bytes)]})
    options = parameters.as_options(signature)
    if "words" in spans and "word_timestamps" in declared:
        options["word_timestamps"] = True
    return Request(inputs, options, requested_outputs(signature, ("language", "duration", *spans))), Format(name, spans)


def encode(response: Response, wanted: Format) -> tuple[Headers, bytes]:
    outputs: dict[str, Any] = {name: next(iter(json_values(tensor)), None) for name, tensor in response.outputs.items()}
    try:
        text = msgspec.convert(next(iter(outputs.values()), None), str).strip()
        spans = {name: msgspec.json.decode(outputs[name], type=list[_Span]) for name in wanted.spans}
    except (TypeError, msgspec.DecodeError) as error:
        raise ModelError(f"the model has not returned a transcript: {error}") from None
    if wanted.name == "text":
        return PLAIN_TEXT, f"{text}\n".encode()
    if wanted.name in ("srt", "vtt"):
        return PLAIN_TEXT, _subtitles(spans["segments"], is_vtt=wanted.name == "vtt").encode()
    message: dict[str, Any] = {"text": text}
    if wanted.name == "verbose_json":
        message |= {
            "task": "transcribe",
            "language": outputs.get("language") or "",
            "duration": outputs.get("duration", 0),
        }
        if "segments" in spans:
            message["segments"] = [
                {"id": index, **msgspec.to_builtins(each)} for index, each in enumerate(spans["segments"])
            ]
        if "words" in spans:
            message["words"] = [
                {"word": each.text.strip(), "start": each.start, "end": each.end} for each in spans["words"]
            ]
    return JSON, msgspec.json.encode(message)


def _fits(signature: Signature) -> bool:
    output = main_output(signature)
    return [field.kind for field in required_inputs(signature)] == ["audio"] and (output is None or is_text(output))


def _subtitles(segments: list[_Span], *, is_vtt: bool) -> str:
    def clock(seconds: float) -> str:
        minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
        return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}".replace(".", "." if is_vtt else ",")

    cues = [f"{clock(each.start)} --> {clock(each.end)}\n{' '.join(each.text.split())}\n\n" for each in segments]
    return "WEBVTT\n\n" + "".join(cues) if is_vtt else "".join(f"{number}\n{cue}" for number, cue in enumerate(cues, 1))
