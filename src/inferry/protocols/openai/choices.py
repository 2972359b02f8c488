"""Reads a model's chunks as the choices of a completion, and writes those as one response or as server-sent events."""

import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

import msgspec

from inferry.core.errors import Error, ModelError, TooLarge
from inferry.core.request import Response
from inferry.core.tensors import BadValue
from inferry.core.values import to_flat, to_texts
from inferry.engine.requests.streams import ResponseStream, SingleResponse
from inferry.net.exchange import JSON, Exchange
from inferry.protocols.openai.completions import DETAILS, Completion
from inferry.protocols.openai.errors import body_of
from inferry.protocols.v2.generate import EVENT_HEADERS
from inferry.protocols.v2.generate_codec import event


class StopFinder:
    """Ends a text before its first stop sequence, holding back any end of it that may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.has_stopped = False

    def add(self, piece: str) -> str:
        """Return the text that is now known to come before any stop sequence."""
        text = self.held + piece
        if found := [index for stop in self._stops if (index := text.find(stop)) >= 0]:
            self.has_stopped, self.held = True, ""
            return text[: min(found)]
        starts = range(max(len(text) - max(map(len, self._stops), default=0), 0), len(text))
        end = next((start for start in starts if any(stop.startswith(text[start:]) for stop in self._stops)), len(text))
        self.held = text[end:]
        return text[:end]


class Choice:
    """One stream of a model. Its details are final once `pieces` has ended."""

    def __init__(self, stream: ResponseStream | SingleResponse, stops: Sequence[str]) -> None:
        self._stream, self._stops = stream, StopFinder(stops)
        self.details: dict[str, Any] = {"finish_reason": "stop", "prompt_tokens": 0, "completion_tokens": 0}

    async def pieces(self) -> AsyncIterator[str]:
        while (chunk := await self._stream.receive()) is not None:
            if piece := self._stops.add(self._read(chunk)):
                yield piece
            if self._stops.has_stopped:
                self._stream.close()
                self.details["finish_reason"] = "stop"
                return
        if self._stops.held:
            yield self._stops.held

    def _read(self, chunk: Response) -> str:
        texts = [tensor for name, tensor in chunk.outputs.items() if name not in DETAILS][:1]
        if any(tensor.datatype != "BYTES" or tensor.content == "json" for tensor in texts):
            raise ModelError("the model has not returned text")
        try:
            for name in chunk.outputs.keys() & self.details.keys():
                tensor = chunk.outputs[name]
                values = to_texts(tensor) if tensor.datatype == "BYTES" else to_flat(tensor)
                if values and type(values[-1]) is type(self.details[name]):
                    self.details[name] = values[-1]
            return "".join(text or "" for tensor in texts for text in to_texts(tensor))
        except BadValue as error:
            raise ModelError(f"the model has not returned text: {error}") from None


class Writer:
    """Writes the response to one completion."""

    def __init__(self, exchange: Exchange, model: str, completion: Completion, choices: Sequence[Choice]) -> None:
        self._exchange, self._completion, self._choices = exchange, completion, choices
        kind = "text_completion"
        if completion.is_chat:
            kind = "chat.completion.chunk" if completion.is_streamed else "chat.completion"
        identifier = f"{'chatcmpl' if completion.is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._header = {"id": identifier, "object": kind, "created": int(time.time()), "model": model}

    async def write_whole(self, max_characters: int) -> None:
        entries = []
        for index, choice in enumerate(self._choices):
            pieces = []
            async for piece in choice.pieces():
                pieces.append(piece)
                if (max_characters := max_characters - len(piece)) < 0:
                    raise TooLarge("the answer is too long to join; set stream to true")
            text = "".join(pieces)
            content = (
                {"message": {"role": "assistant", "content": text}} if self._completion.is_chat else {"text": text}
            )
            entries.append(_entry(index, content, choice.details["finish_reason"]))
        self._exchange.respond(
            200, JSON, [msgspec.json.encode(self._header | {"choices": entries, "usage": self._usage()})]
        )

    async def write_events(self) -> None:
        """An error before the first text has its own status. A later one is the last event."""
        try:
            for index, choice in enumerate(self._choices):
                role = {"role": "assistant"}
                async for piece in choice.pieces():
                    await self._send({"choices": [_entry(index, self._delta(piece, role), None)]})
                    role = {}
                await self._send({"choices": [_entry(index, self._delta("", role), choice.details["finish_reason"])]})
        except Error as error:
            if not self._exchange.started:
                raise
            self._exchange.failure = type(error)
            self._exchange.finish(last=event(msgspec.json.encode(body_of(error))))
            return
        if self._completion.streams_usage:
            await self._send({"choices": [], "usage": self._usage()})
        self._exchange.finish(last=event(b"[DONE]"))

    def _delta(self, text: str, role: dict[str, str]) -> dict[str, Any]:
        return (
            {"delta": role | ({"content": text} if text or role else {})}
            if self._completion.is_chat
            else {"text": text}
        )

    async def _send(self, fields: dict[str, Any]) -> None:
        if not self._exchange.started:
            self._exchange.start(200, EVENT_HEADERS)
        await self._exchange.write([event(msgspec.json.encode(self._header | fields))])

    def _usage(self) -> dict[str, int]:
        usage = {name: sum(choice.details[name] for choice in self._choices) for name in DETAILS[1:]}
        return usage | {"total_tokens": sum(usage.values())}


def _entry(index: int, content: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}
