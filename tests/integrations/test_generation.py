"""Text generation through the `openai` client and the native routes, compared with transformers' `generate`."""

import asyncio
import contextlib
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
import transformers
from support import text_models
from support.openai_client import connect
from support.server import serve, write_files

from inferry.runtimes.hf.continuous import ContinuousDecoder
from inferry.runtimes.hf.decoding import Decoder, Job

pytestmark = pytest.mark.timeout(600)

SMOL, T5, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small", "openai/whisper-tiny"
CHAT = [
    {"role": "system", "content": "Answer in one short sentence."},
    {"role": "user", "content": "My name is Ada."},
    {"role": "assistant", "content": "Hello, Ada."},
    {"role": "user", "content": "What is the capital of France?"},
]
CUTOFFS = {"top_h": 0.4, "epsilon_cutoff": 0.1, "eta_cutoff": 0.5}
WORDS = [{"role": "user", "content": "the cat sat"}]


class Direct:
    """A model called through transformers."""

    def __init__(self, source, kind=transformers.AutoModelForCausalLM):
        self.model = kind.from_pretrained(source, dtype="float32")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source)

    def __call__(self, given, count, seed=None, **options):
        """Return the text, and the numbers of tokens in the prompt and in the text."""
        if isinstance(given, str):
            ids = self.tokenizer(given, return_tensors="pt")["input_ids"]
        else:
            ids = self.tokenizer.apply_chat_template(given, add_generation_prompt=True, return_tensors="pt")[
                "input_ids"
            ]
        torch.manual_seed(seed or 0)
        [row] = self.model.generate(ids, max_new_tokens=count, do_sample=seed is not None, **options)
        new = row[1 if self.model.config.is_encoder_decoder else ids.shape[1] :]
        return self.tokenizer.decode(new, skip_special_tokens=True), ids.shape[1], len(new)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    text_models.chat_model(folder / "small", repetition_penalty=1.3)
    text_models.chat_model(folder / "plain", positions=64, suppress_tokens=[0])
    text_models.chat_model(folder / "beams", num_beams=3)
    text_models.chat_model(folder / "narrow", do_sample=True, top_p=0.6, typical_p=0.5)
    for name, value in CUTOFFS.items():
        text_models.chat_model(folder / name, do_sample=True, **{name: value})
    write_files(folder, {"small/inferry.toml": "[settings]\ncache_tokens = 512"})
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, *(f"hf://{model}" for model in (SMOL, T5, WHISPER))) as server:
        assert "FAILED" not in server.output
        yield server


@pytest.fixture(scope="module")
def client(server):
    with connect(server) as client:
        yield client


@pytest.fixture(scope="module")
def smol():
    return Direct(SMOL)


def chat(client, model, messages, **options):
    response = client.chat.completions.create(model=model, messages=messages, **options)
    return response.choices[0].message.content, response.usage.prompt_tokens, response.usage.completion_tokens


def test_a_conversation_gets_the_answer_of_generate_and_goes_on_to_its_end(client, server, smol):
    assert chat(client, SMOL, CHAT) == (expected := smol(CHAT, 100))
    assert "Paris" in expected[0]
    assert client.chat.completions.create(model=SMOL, messages=CHAT).choices[0].finish_reason == "stop"
    name = SMOL.partition("/")[2]
    assert server.predict(name, [{"messages": CHAT}]).json == {"predictions": [expected[0]]}
    events = server.post(f"/v2/models/{name}/generate_stream", {"messages": CHAT}).body.split(b"\n\n")[:-1]
    assert "".join(json.loads(each.removeprefix(b"data: "))["output"] for each in events) == expected[0]
    assert "got both" in server.predict(name, [{"messages": CHAT, "prompt": "a"}]).error


def test_a_stream_has_the_same_text_with_its_reason_and_usage(client, smol):
    options = {"max_completion_tokens": 4, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(model=SMOL, messages=CHAT, **options)
    text = "".join(each.choices[0].delta.content or "" for each in chunks)
    assert (text, last.usage.prompt_tokens, last.usage.completion_tokens) == smol(CHAT, 4)
    assert [each.choices[0].finish_reason for each in chunks] == [None] * 4 + ["length"]


def test_a_completion_skips_the_template_and_ends_at_a_stop_sequence(client, smol):
    prompts = ["One, two, three,", "The quick brown"]
    choices = client.completions.create(model=SMOL, prompt=prompts, max_tokens=8, stop="ive, s").choices
    assert [each.text for each in choices] == [smol(prompt, 8)[0].partition("ive, s")[0] for prompt in prompts]
    assert [each.finish_reason for each in choices] == ["stop", "length"]


def test_greedy_and_seeded_answers_in_one_batch_are_those_of_generate(client, server, smol):
    assert "'SmolLM2-135M-Instruct': it generates without" not in server.output
    cases = [
        ([{"role": "user", "content": "Tell me about " + "old " * size + "cats."}], seed)
        for size in (0, 3, 20)
        for seed in (None, 7)
    ]

    def ask(messages, seed):
        return chat(
            client, SMOL, messages, max_tokens=12, **({"seed": seed, "temperature": 1.2, "top_p": 0.9} if seed else {})
        )

    with ThreadPoolExecutor(len(cases)) as pool:
        served = list(pool.map(ask, *zip(*cases, strict=True)))
    assert served == [
        smol(messages, 12, seed, **({"temperature": 1.2, "top_p": 0.9} if seed else {})) for messages, seed in cases
    ]
    assert served[0] != served[1]


@pytest.mark.parametrize("model", ["small", "plain"])
def test_a_models_own_generation_config_applies_with_and_without_continuous_batching(client, server, folder, model):
    assert (f"model '{model}': it generates without continuous batching" in server.output) == (model == "plain")
    direct = Direct(folder / model)
    assert chat(client, model, WORDS, max_tokens=20) == direct(WORDS, 20)
    assert chat(client, model, WORDS, max_tokens=20, seed=3, temperature=2) == direct(WORDS, 20, 3, temperature=2.0)


def test_a_models_own_beams_and_limits_on_sampling_apply(client, server, folder):
    beams, narrow = Direct(folder / "beams"), Direct(folder / "narrow")
    turns = [{"role": "user", "content": "a dog ran"}]
    assert chat(client, "beams", turns, max_tokens=12) == beams(turns, 12) != beams(turns, 12, num_beams=1)
    prompts = ["the cat sat", "a"]
    served = server.predict("beams", prompts, parameters={"max_tokens": 8}).json["predictions"]
    assert served == [beams([{"role": "user", "content": prompt}], 8)[0] for prompt in prompts]
    sampled = chat(client, "narrow", WORDS, max_tokens=20, seed=3, temperature=1)
    assert sampled == narrow(WORDS, 20, 3)
    assert sampled not in (narrow(WORDS, 20, 3, top_p=1.0), narrow(WORDS, 20, 3, typical_p=1.0))


@pytest.mark.parametrize("name", CUTOFFS)
def test_a_models_own_cutoff_for_sampling_applies(client, folder, name):
    direct = Direct(folder / name)
    sampled = chat(client, name, WORDS, max_tokens=20, seed=3, temperature=1)
    assert sampled == direct(WORDS, 20, 3) != direct(WORDS, 20, 3, **{name: None})


def test_requests_beyond_the_cache_wait_and_a_reader_that_stops_holds_up_nobody(client, folder):
    expected = Direct(folder / "small")(WORDS, 300)
    with client.chat.completions.create(model="small", messages=WORDS, max_tokens=400, stream=True) as unread:
        next(unread)
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(lambda _: chat(client, "small", WORDS, max_tokens=300), range(4))) == [expected] * 4
    with pytest.raises(openai.BadRequestError, match="at most 512 tokens, got 6 in the prompt and 600 to add"):
        chat(client, "small", WORDS, max_tokens=600)


def test_truncation_drops_the_oldest_turns_and_then_the_start_of_the_last(client, folder):
    system, turn = {"role": "system", "content": "a"}, [*WORDS, {"role": "assistant", "content": "a dog ran"}]
    options = {"max_tokens": 44, "extra_body": {"truncate": True}}
    with pytest.raises(openai.BadRequestError, match="at most 64 tokens, got 59 in the prompt"):
        chat(client, "plain", [system, *turn * 5, *WORDS], max_tokens=44)
    assert chat(client, "plain", [system, *turn * 5, *WORDS], **options) == Direct(folder / "plain")(
        [system, *turn, *WORDS], 44
    )
    assert chat(client, "plain", [system, {"role": "user", "content": "cat " * 100 + "ran"}], **options)[1] == 20
    with pytest.raises(openai.BadRequestError, match="got 6 in the prompt and 64 to add"):
        chat(client, "plain", WORDS, **options | {"max_tokens": 64})


def test_an_encoder_decoder_model_translates(server, client):
    direct = Direct(T5, transformers.AutoModelForSeq2SeqLM)
    prompts = [
        f"translate English to German: {text}" for text in ("Good morning.", "The house by the lake is very old.")
    ]
    expected = [direct(prompt, 40)[0] for prompt in prompts]
    assert server.predict("t5-small", prompts).json["predictions"] == expected
    assert (
        "".join(each.choices[0].text for each in client.completions.create(model=T5, prompt=prompts[1], stream=True))
        == expected[1]
    )
    assert "Haus" in expected[1]
    assert "at most 512 tokens, got 601" in server.predict("t5-small", ["cat " * 600]).error


def test_an_encoder_decoder_model_uses_the_beams_that_it_names():
    direct = Direct(T5, transformers.AutoModelForSeq2SeqLM)
    direct.model.generation_config.num_beams = 3
    prompt = "summarize: The house by the lake is very old, and nobody has lived in it since the war."
    tokens = asyncio.run(
        collect(Decoder(direct.model, 512).stream(Job(direct.tokenizer(prompt)["input_ids"], 12, None)))
    )
    assert direct.tokenizer.decode(tokens, skip_special_tokens=True) == direct(prompt, 12)[0]


async def collect(tokens):
    return [token async for token in tokens]


@pytest.mark.parametrize("kind", [Decoder, ContinuousDecoder])
def test_a_client_that_leaves_frees_the_model_at_once(folder, kind):
    """If the first request went on, the second would have to wait for its room in the cache."""
    model, steps = Direct(folder / "small").model, []

    async def run():
        with contextlib.closing(kind(model, 256)) as decoder:
            async with contextlib.aclosing(decoder.stream(Job([1, 2], 250, None))) as stream:
                await anext(stream)
            await collect(decoder.stream(Job([3, 4], 5, None)))

    with model.register_forward_hook(lambda *_: steps.append(1)):
        asyncio.run(run())
    assert 5 < len(steps) < 100


def test_a_step_that_runs_out_of_memory_fails_only_the_request_at_fault(folder):
    model = Direct(folder / "small").model

    def fail(module, arguments, keywords):
        if keywords["input_ids"].numel() > 50:
            raise torch.OutOfMemoryError("out of memory")

    async def run():
        with contextlib.closing(ContinuousDecoder(model, 1024)) as decoder:
            innocent = Job([1, 2], 200, None)
            expected, stream = await collect(decoder.stream(innocent)), decoder.stream(innocent)
            first = await anext(stream)
            with model.register_forward_pre_hook(fail, with_kwargs=True), pytest.raises(torch.OutOfMemoryError):
                await collect(decoder.stream(Job([5] * 100, 5, None)))
            assert [first, *await collect(stream)] == expected == await collect(decoder.stream(innocent))

    asyncio.run(run())


def test_a_recording_is_transcribed_with_its_language_and_timestamps(client, tmp_path):
    sound = tmp_path / "speech.wav"
    subprocess.run(
        ["ffmpeg", "-v", "error", "-f", "lavfi", "-i", "flite=text='Hello world. How are you today?'", sound],
        check=True,
    )
    direct = transformers.pipeline("automatic-speech-recognition", WHISPER)

    def transcribe(**options):
        return client.audio.transcriptions.create(model=WHISPER, file=sound, **options)

    for language in ("en", "de"):
        expected = direct(sound.read_bytes(), return_timestamps=True, generate_kwargs={"language": language})
        assert transcribe(language=language).text == expected["text"].strip()
    verbose = transcribe(response_format="verbose_json", timestamp_granularities=["word", "segment"])
    words = direct(sound.read_bytes(), return_timestamps="word")["chunks"]
    assert [(each.word, each.start) for each in verbose.words] == [
        (it["text"].strip(), it["timestamp"][0]) for it in words
    ]
    assert (verbose.language, verbose.words[0].word.strip(","), verbose.segments[0].start) == ("english", "Hello", 0)
    assert transcribe(response_format="srt").startswith("1\n00:00:00,000 --> 00:00:0")
    with pytest.raises(openai.BadRequestError, match="expected a code such as en or de"):
        transcribe(language="klingon")


@pytest.mark.parametrize("accelerate", ["true", "false"])
def test_a_request_that_waits_for_the_cache_does_not_time_out(tmp_path, accelerate):
    """Each request fills most of the cache, and together they take far longer than `timeout_s`."""
    # On busy cores, PyTorch's threads wait for one another, which would make these requests take minutes.
    settings = f"accelerate = {accelerate}\nthreads = 1\ntimeout_s = 3\n[settings]\ncache_tokens = 512"
    write_files(text_models.chat_model(tmp_path / "chat"), {"inferry.toml": settings})
    with serve(tmp_path / "chat") as server, ThreadPoolExecutor(20) as pool:
        body = {"model": "chat", "messages": WORDS, "max_tokens": 480}
        replies = list(pool.map(lambda _: server.post("/v1/chat/completions", body), range(20)))
    assert [reply.status for reply in replies] == [200] * 20


def test_with_longrope_a_long_text_does_not_change_a_short_one(tmp_path):
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 32, "rope_theta": 10_000.0}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [40.0] * 8, "factor": 128.0}
    folder = text_models.chat_model(tmp_path / "chat")
    write_files(
        folder,
        {"config.json": json.dumps(json.loads((folder / "config.json").read_text()) | {"rope_parameters": rope})},
    )
    prompts = ["the cat sat on", "a dog " * 40]
    expected = [Direct(folder)([{"role": "user", "content": each}], 12)[0] for each in prompts]
    with serve(folder) as server:
        assert server.predict("chat", prompts, parameters={"max_tokens": 12}).json["predictions"] == expected


def test_a_completion_keeps_the_space_after_its_prompt_and_a_forced_end_is_a_cut(tmp_path):
    text_models.chat_model(tmp_path / "chat", forced_eos_token_id=11, eos_token_id=11)
    with serve(tmp_path / "chat") as server:
        [choice] = server.post("/v1/completions", {"model": "chat", "prompt": "the cat", "max_tokens": 1}).json[
            "choices"
        ]
        whole = server.predict("chat", ["the cat"], parameters={"max_tokens": 1, "raw": True}).json["predictions"]
    assert (choice["text"], choice["finish_reason"], whole) == (" .", "length", [" ."])
