"""The requests of `POST /v1/chat/completions` and `POST /v1/completions`."""

from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from inferry.core.binding import bind
from inferry.core.errors import show
from inferry.core.request import Request
from inferry.core.signature import Description, Field, Signature
from inferry.protocols.openai.errors import BadParameter
from inferry.protocols.openai.fitting import find_method, is_text, main_output, requested_outputs, required_inputs
from inferry.protocols.openai.parameters import Parameters

MAX_PROMPTS = 64
#: A model may declare outputs with these names. In a stream, the last value of each counts.
DETAILS = ("finish_reason", "prompt_tokens", "completion_tokens")
_Stop = Annotated[str, Meta(min_length=1, max_length=1000)]


class _Part(msgspec.Struct):
    """A part of a message's content. Images, audio and files are not supported."""

    type: str
    text: str | None = None


class _Message(msgspec.Struct, forbid_unknown_fields=True):
    """One turn. A client may send an earlier response back as it is, with its fields that are null or empty."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    name: str | None = None
    refusal: None = None
    audio: None = None
    function_call: None = None
    annotations: tuple[()] | None = None
    tool_calls: list[Any] | None = None
    tool_call_id: str | None = None


class _StreamOptions(msgspec.Struct):
    """The value of `stream_options`."""

    include_usage: bool | None = None


class Completion(NamedTuple):
    """A request for each choice, and how the client wants the response."""

    requests: list[Request]
    is_chat: bool
    is_streamed: bool
    streams_usage: bool
    stops: list[str]


def for_chat(parameters: Parameters, description: Description) -> Completion:
    """A model that takes only a prompt can answer a conversation of one message from a user."""
    turns = parameters.take("messages", Annotated[list[_Message], Meta(min_length=1, max_length=10_000)])
    messages = [
        {"role": "system" if each.role == "developer" else each.role, "content": _text_of(each)} for each in turns
    ]
    is_one_turn = [each["role"] for each in messages] == ["user"]

    def fits(signature: Signature) -> bool:
        return _takes(signature, "messages") or (is_one_turn and _takes(signature, "prompt"))

    needs = "takes messages and returns text" + ", or takes a prompt" * is_one_turn
    signature = find_method(description, ("generate", "predict"), fits, needs)
    columns = {"messages": [messages]} if _takes(signature, "messages") else {"prompt": [messages[0]["content"]]}
    limit = parameters.take("max_completion_tokens", int, None)
    if limit is not None and parameters.peek("max_tokens") not in (None, limit):
        raise BadParameter("max_completion_tokens", "it differs from max_tokens; give only one of them")
    option = next((each for each in signature.options if each.name == "max_tokens"), None)
    if limit is not None and option is None:
        raise BadParameter("max_completion_tokens", "the model does not support this parameter")
    # As on OpenAI's servers, an answer with no limit goes on to its end.
    defaults = {"max_tokens": limit} if option is not None and (limit is not None or option.nullable) else {}
    return _completion(parameters, signature, [columns], defaults, is_chat=True)


def for_text(parameters: Parameters, description: Description) -> Completion:
    needs = "takes a prompt and returns text"
    signature = find_method(description, ("generate", "predict"), lambda each: _takes(each, "prompt"), needs)
    given = parameters.take("prompt", str | Annotated[list[str], Meta(min_length=1, max_length=MAX_PROMPTS)])
    rows = [{"prompt": [prompt]} for prompt in ([given] if isinstance(given, str) else given)]
    defaults = {"raw": True} if any(option.name == "raw" for option in signature.options) else {}
    return _completion(parameters, signature, rows, defaults, is_chat=False)


def _completion(
    parameters: Parameters, signature: Signature, rows: list[Any], defaults: dict[str, Any], *, is_chat: bool
) -> Completion:
    is_streamed = parameters.take("stream", bool, False)
    streams_usage = bool(parameters.take("stream_options", _StreamOptions, _StreamOptions()).include_usage)
    stops = parameters.take("stop", _Stop | Annotated[list[_Stop], Meta(max_length=16)], [])
    options, outputs = defaults | parameters.as_options(signature), requested_outputs(signature, DETAILS)
    requests = [Request(bind(signature, columns), options, outputs) for columns in rows]
    return Completion(requests, is_chat, is_streamed, streams_usage, [stops] if isinstance(stops, str) else stops)


def _text_of(message: _Message) -> str:
    """Return a message's text, and refuse a message that holds anything else."""
    if message.role == "tool" or message.tool_calls or message.tool_call_id:
        raise BadParameter("messages", "calls of tools and their results are not supported")
    if message.name:
        raise BadParameter("messages", "a message's name is not supported; put it in the content")
    if message.content is None:
        raise BadParameter("messages", "each message needs content")
    return message.content if isinstance(message.content, str) else "\n".join(map(_text_of_part, message.content))


def _text_of_part(part: _Part) -> str:
    if part.type != "text":
        raise BadParameter("messages", f"only text is supported, got a part of the type {show(part.type)}")
    if part.text is None:
        raise BadParameter("messages", "a part of the type 'text' needs the key 'text'")
    return part.text


def _takes(signature: Signature, name: str) -> bool:
    """Return whether the method returns text, and needs no input but that one."""
    field: Field | None = next((each for each in signature.inputs if each.name == name), None)
    if field is None or not (field.kind == "json" if name == "messages" else is_text(field)):
        return False
    output = main_output(signature)
    needs_no_other = all(each.name in (name, field.replaces) for each in required_inputs(signature))
    return needs_no_other and (output is None or is_text(output))
