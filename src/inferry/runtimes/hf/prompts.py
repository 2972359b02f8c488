"""Turns a prompt or a conversation into tokens within the model's limit, and turns tokens back into text."""

import bisect
from typing import Annotated, Any

import jinja2
import msgspec

from inferry.core.errors import InvalidInput

#: Counting the tokens of a longer text would take seconds.
MAX_CHARACTERS = 2_000_000
_CONTEXT_TOKENS = 8


class Message(msgspec.Struct, forbid_unknown_fields=True):
    """One turn of a conversation."""

    role: Annotated[str, msgspec.Meta(examples=["user"])]
    content: str


Conversation = Annotated[list[Message], msgspec.Meta(min_length=1, max_length=10_000)]


class Prompter:
    """Applies a tokenizer and its chat template."""

    def __init__(self, tokenizer: Any, *, keeps_start: bool) -> None:
        """A prompt that is truncated keeps its start with `keeps_start`, and otherwise its end."""
        self._tokenizer = tokenizer
        self.has_template = bool(tokenizer.chat_template)
        tokenizer.truncation_side = "right" if keeps_start else "left"

    def of_prompt(self, prompt: str, *, raw: bool, room: int | None) -> list[int]:
        """With a template, the prompt is a user's message unless it is `raw`. With `room`, it is truncated to that."""
        if self.has_template and not raw:
            return self.of_messages([Message("user", prompt)], room=room)
        _check_length(len(prompt))
        limits = {} if room is None else {"truncation": True, "max_length": room}
        tokens: list[int] = self._tokenizer(prompt, verbose=False, **limits)["input_ids"]
        if not tokens:
            raise InvalidInput("input 'prompt': expected some text, got none")
        return tokens

    def of_messages(self, messages: list[Message], *, room: int | None) -> list[int]:
        """With `room`, drop the oldest turns after any system message, and then the start of the last message."""
        if not self.has_template:
            raise InvalidInput("the model has no chat template, so it takes a prompt and no messages")
        _check_length(sum(len(message.content) for message in messages))
        tokens = self._render(messages)
        if room is None or len(tokens) <= room:
            return tokens
        system = messages[:1] if messages[0].role == "system" and len(messages) > 1 else []
        # A template may require a conversation to begin with a user's message.
        starts = [index for index, each in enumerate(messages[:-1]) if each.role == "user"] + [len(messages) - 1]
        first = bisect.bisect_left(starts, True, key=lambda start: len(self._render(system + messages[start:])) <= room)
        if first < len(starts):
            return self._render(system + messages[starts[first] :])
        role, content = messages[-1].role, messages[-1].content

        def cut(start: int) -> list[int]:
            return self._render([*system, Message(role, content[start:])])

        return cut(bisect.bisect_left(range(len(content)), True, key=lambda start: len(cut(start)) <= room))

    def text_of(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _render(self, messages: list[Message]) -> list[int]:
        try:
            turns = msgspec.to_builtins(messages)
            text = self._tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        except jinja2.TemplateError as error:
            raise InvalidInput(f"input 'messages': the model's chat template refuses them: {error}") from None
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


class TextStream:
    """Decodes tokens as they arrive. A token's text depends on the one before it, and a character may span several."""

    def __init__(self, prompter: Prompter, before: list[int]) -> None:
        """`before` has the tokens of the text that this one continues, if any."""
        self._text_of = prompter.text_of
        #: The tokens of the last piece that was returned, and the tokens that have come since.
        self._context = before[-_CONTEXT_TOKENS:]
        self._pending: list[int] = []

    def add(self, *tokens: int, is_last: bool) -> str:
        """Return the new text, which is empty while a character is incomplete."""
        self._pending += tokens
        text = self._text_of(self._context + self._pending)[len(self._text_of(self._context)) :]
        if not text or (text.endswith("\N{REPLACEMENT CHARACTER}") and not is_last):
            return ""
        self._context, self._pending = self._pending, []
        return text


def _check_length(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise InvalidInput(f"expected at most {MAX_CHARACTERS} characters, got {characters}")
