"""The tasks `text-generation` and `text2text-generation`, whole or streamed token by token."""

import contextlib
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Annotated, Any

import msgspec
import torch
import transformers
from msgspec import Meta

from inferry.core.errors import InvalidInput, show
from inferry.core.logs import logger
from inferry.core.settings import ModelSpec
from inferry.core.signature import Description, Field, Option, Signature
from inferry.core.tensors import RawTensor
from inferry.core.values import from_flat, to_texts
from inferry.runtimes.base import Outputs, Runtime, Source, Tensors
from inferry.runtimes.hf.decoding import Decoder, Job
from inferry.runtimes.hf.files import ModelFiles
from inferry.runtimes.hf.linear_layers import speed_up_linear_layers
from inferry.runtimes.hf.prompts import Conversation, Prompter, TextStream
from inferry.runtimes.hf.sampling import default_top_k, default_top_p, sampler_for
from inferry.runtimes.hf.settings import HubSettings
from inferry.runtimes.hf.tasks import SEQ2SEQ
from inferry.runtimes.hf.torch_models import dtype_for, token_limit
from inferry.runtimes.loop import wait_for
from inferry.runtimes.torch import torch_device

#: From this size, float32 weights take over 8 GB.
_LARGE_PARAMETERS = 2 * 10**9
_DEFAULT_MAX_TOKENS = 64
#: The length of an answer when neither the request nor the model names one, and the room that truncation leaves for it.
_USUAL_ANSWER_TOKENS = 256
_MAX_ROWS_AT_ONCE = 64
_OUTPUTS = (
    Field("output", "text", "BYTES", (-1,)),
    Field("finish_reason", "text", "BYTES", (-1,), optional=True, description="stop, or length at max_tokens."),
    Field("prompt_tokens", "scalar", "INT64", (-1,), optional=True),
    Field("completion_tokens", "scalar", "INT64", (-1,), optional=True),
)
_OPTION_TYPES = {
    "max_tokens": Annotated[int, Meta(ge=1)] | None,
    "temperature": Annotated[float, Meta(ge=0, le=100)],
    "top_p": Annotated[float, Meta(ge=0, le=1)],
    "top_k": Annotated[int, Meta(ge=0)],
}
_decode_conversation = msgspec.json.Decoder(Conversation).decode


def load(spec: ModelSpec, settings: HubSettings, files: ModelFiles, task: str) -> Runtime:
    device, options = torch_device(spec, torch), {"revision": files.revision, "trust_remote_code": False}
    kind: Any = transformers.AutoModelForSeq2SeqLM if task == SEQ2SEQ else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        size = kind.from_config(transformers.AutoConfig.from_pretrained(files.source, **options)).num_parameters()
    dtype = dtype_for(device, settings, is_large=size >= _LARGE_PARAMETERS)
    model = kind.from_pretrained(files.source, dtype=dtype, **options).to(device).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(files.source, **options)
    decoder = None
    if spec.settings.accelerate is not False:
        speed_up_linear_layers(model)
        decoder = None if task == SEQ2SEQ else _continuous(model, settings)
    return GenerationRuntime(spec, settings, model, tokenizer, decoder or Decoder(model, settings.cache_tokens))


def _continuous(model: Any, settings: HubSettings) -> Decoder | None:
    """The interface changes between releases of transformers, so any error means that it is not used."""
    decoder = None
    try:
        from inferry.runtimes.hf.continuous import ContinuousDecoder

        decoder = ContinuousDecoder(model, settings.cache_tokens)
        wait_for(decoder.verify())
    except Exception as error:
        logger.info("it generates without continuous batching: %s", str(error).partition("\n")[0][:200])
        if decoder is not None:
            decoder.close()
        return None
    return decoder


class GenerationRuntime(Runtime):
    """`predict` gives each row's whole text, and `generate` streams the text of one row."""

    def __init__(self, spec: ModelSpec, settings: HubSettings, model: Any, tokenizer: Any, decoder: Decoder) -> None:
        self._model, self._decoder = model, decoder
        decoder.on_step = self._note_progress
        self._is_seq2seq: bool = model.config.is_encoder_decoder
        self._prompter = Prompter(tokenizer, keeps_start=self._is_seq2seq)
        #: The limit is on the prompt and the answer together, or for an encoder-decoder model on each of them.
        self._limit = min(token_limit(model, tokenizer if self._is_seq2seq else None), settings.cache_tokens)
        inputs = [Field("prompt", "text", "BYTES", (-1,))]
        if tokenizer.chat_template:
            schema = msgspec.json.schema(Conversation)
            inputs.append(Field("messages", "json", "BYTES", (-1,), optional=True, schema=schema, replaces="prompt"))
        options = (
            Option("max_tokens", "int", None if self._is_seq2seq else _DEFAULT_MAX_TOKENS, nullable=True),
            Option("temperature", "float", 0.0, description="At 0, the likeliest token is always taken."),
            Option("top_p", "float", default_top_p(model)),
            Option("top_k", "int", default_top_k(model), description="With 0, any token may be sampled."),
            Option("seed", "int", None, nullable=True),
            Option("raw", "bool", False, description="Whether the prompt skips the chat template."),
            Option("truncate", "bool", settings.truncate),
        )
        self._defaults = {option.name: option.default for option in options}
        size = decoder.batch_size if spec.settings.max_batch_size is None else spec.settings.max_batch_size
        signatures = {
            method: Signature(method, tuple(inputs), _OUTPUTS, options, rows, description=about, is_async=True)
            for method, rows, about in (
                ("predict", size, "The text that follows each prompt."),
                ("generate", 0, "The text that follows the prompt, a token at a time."),
            )
        }
        self.description = Description(spec.runtime, signatures)

    async def run(
        self, method: str, inputs: dict[str, RawTensor], options: dict[str, Any], outputs: Sequence[str], rows: int
    ) -> Outputs:
        jobs, results = self._jobs(inputs, options), []
        for start in range(0, len(jobs), _MAX_ROWS_AT_ONCE):
            results += await self._decoder.complete(jobs[start : start + _MAX_ROWS_AT_ONCE])
        pairs = list(zip(jobs, results, strict=True))
        return _tensors(
            output=[self._text_stream(job, inputs, options).add(*tokens, is_last=True) for job, tokens in pairs],
            finish_reason=[self._finish_reason(job, len(tokens), tokens[-1]) for job, tokens in pairs],
            prompt_tokens=[len(job.prompt) for job in jobs],
            completion_tokens=list(map(len, results)),
        )

    async def stream(
        self, method: str, inputs: Tensors, options: dict[str, Any], source: Source
    ) -> AsyncGenerator[Tensors, None]:
        [job] = self._jobs(inputs, options)
        text, count = self._text_stream(job, inputs, options), 0
        async with contextlib.aclosing(self._decoder.stream(job)) as tokens:
            async for token in tokens:
                count += 1
                is_last = count == job.max_tokens or token in self._decoder.eos_tokens
                chunk: dict[str, list[Any]] = {"prompt_tokens": [len(job.prompt)], "completion_tokens": [count]}
                if piece := text.add(token, is_last=is_last):
                    chunk["output"] = [piece]
                if is_last:
                    chunk["finish_reason"] = [self._finish_reason(job, count, token)]
                yield _tensors(**chunk)

    def close(self) -> None:
        self._decoder.close()

    def _note_progress(self) -> None:
        self.progress_at = time.monotonic()

    def _finish_reason(self, job: Job, count: int, last_token: int) -> str:
        is_forced = count == job.max_tokens and self._model.generation_config.forced_eos_token_id is not None
        return "stop" if last_token in self._decoder.eos_tokens and not is_forced else "length"

    def _text_stream(self, job: Job, inputs: Tensors, options: Mapping[str, Any]) -> TextStream:
        """Text that continues a prompt is decoded after it, since a tokenizer may drop the space that starts a text."""
        is_answer = self._is_seq2seq or "messages" in inputs or (self._prompter.has_template and not options.get("raw"))
        return TextStream(self._prompter, [] if is_answer else job.prompt)

    def _jobs(self, inputs: Tensors, given: Mapping[str, Any]) -> list[Job]:
        options = self._defaults | dict(given)
        for name, kind in _OPTION_TYPES.items():
            try:
                msgspec.convert(options[name], kind)
            except msgspec.ValidationError as error:
                raise InvalidInput(f"option {show(name)}: {error}, got {show(options[name])}") from None
        wanted, room = options["max_tokens"], None
        if options["truncate"]:
            reserved = 0 if self._is_seq2seq else wanted or min(_USUAL_ANSWER_TOKENS, self._limit // 2)
            room = self._limit - reserved if reserved < self._limit else None
        if "messages" in inputs:
            if options["raw"]:
                raise InvalidInput("option 'raw': messages always get the chat template, so give a prompt")
            prompts = [self._prompter.of_messages(_conversation(text), room=room) for text in inputs["messages"].data]
        else:
            prompts = [
                self._prompter.of_prompt(text, raw=options["raw"], room=room) for text in to_texts(inputs["prompt"])
            ]
        sampling = options["temperature"], options["top_p"], options["top_k"], options["seed"]
        return [Job(each, self._max_tokens(len(each), wanted), sampler_for(self._model, *sampling)) for each in prompts]

    def _max_tokens(self, prompt_tokens: int, wanted: int | None) -> int:
        limit, config = self._limit, self._model.generation_config
        if not self._is_seq2seq:
            if prompt_tokens + (wanted or 1) > limit:
                raise InvalidInput(
                    f"expected at most {limit} tokens, got {prompt_tokens} in the prompt and {wanted or 1} to add"
                )
            return wanted or limit - prompt_tokens
        if prompt_tokens > limit:
            raise InvalidInput(f"expected at most {limit} tokens, got {prompt_tokens} in the prompt")
        if wanted is not None and wanted >= limit:
            raise InvalidInput(f"option 'max_tokens': expected at most {limit - 1}, got {wanted}")
        # `max_length` counts the token that starts the decoder.
        usual = config.max_new_tokens or (config.max_length or _USUAL_ANSWER_TOKENS + 1) - 1
        return wanted or min(int(usual), limit - 1)


def _conversation(text: bytes) -> Any:
    try:
        return _decode_conversation(text)
    except msgspec.DecodeError as error:
        raise InvalidInput(f"input 'messages': {str(error)[:500]}") from None


def _tensors(**columns: list[Any]) -> dict[str, RawTensor]:
    datatypes = {field.name: field.datatype or "" for field in _OUTPUTS}
    return {name: from_flat(values, datatypes[name], (len(values),)) for name, values in columns.items()}
