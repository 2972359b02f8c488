"""Hugging Face models, from the hub and from folders, compared with transformers called directly."""

import base64
import contextlib
import http.client
import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image
import pytest
import tokenizers
import torch
import transformers
from sklearn.datasets import load_sample_image
from support.origin import origin
from support.server import run_inferry, serve, write_files

import inferry
from inferry.core.signature import Field, Signature
from inferry.protocols.samples import sample_instances

pytestmark = pytest.mark.timeout(600)

GPT, RESNET = "distilbert/distilgpt2", "microsoft/resnet-50"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
WHISPER = "openai/whisper-tiny"
FLOWER = PIL.Image.fromarray(load_sample_image("flower.jpg"))
WORDS = ["the", "a", "cat", "dog", "sat", "on", "mat", "ran", "this", "example", "is", "."]
TEXTS = ["the cat", "a dog sat on the mat", "ran"]


def name(model):
    return model.partition("/")[2]


def b64(picture):
    return base64.b64encode(inferry.Image.from_pil(picture).data).decode()


def concepts(found, key="label"):
    return [{"name": one[key], "value": pytest.approx(one["score"], abs=1e-4)} for one in found]


def predictions(server, model, instances, **options):
    reply = server.predict(model, instances, parameters=options)
    assert reply.status == 200, reply.body
    return reply.json["predictions"]


def chunks(server, model, **keys):
    reply = server.post(f"/v2/models/{model}/generate_stream", keys)
    assert reply.status == 200, reply.body
    return [json.loads(event.removeprefix(b"data: "))["output"] for event in reply.body.split(b"\n\n")[:-1]]


def continuation(pipeline, prompt, count):
    return pipeline(prompt, max_new_tokens=count, do_sample=False, return_full_text=False)[0]["generated_text"]


@pytest.fixture(scope="module")
def site():
    with origin({"/flower.png": inferry.Image.from_pil(FLOWER).data}) as site:
        yield site


@pytest.fixture(scope="module")
def hub(site):
    with serve(*(f"hf://{model}" for model in (GPT, SENTIMENT, RESNET)), "--allow-url-host", site.host) as server:
        yield server


@pytest.fixture(scope="module")
def gpt():
    return transformers.pipeline("text-generation", GPT)


def test_text_streams_a_token_at_a_time(hub, gpt):
    served = chunks(hub, name(GPT), prompt="Once upon", max_tokens=12)
    assert (len(served), "".join(served)) == (12, continuation(gpt, "Once upon", 12))


def test_a_character_of_several_tokens_is_sent_whole(hub, gpt):
    prompt = "猫猫猫猫猫猫"
    served = chunks(hub, name(GPT), prompt=prompt, max_tokens=9)
    assert served == list(continuation(gpt, prompt, 9)) == ["猫"] * 3


def test_prompts_of_unequal_length_get_what_each_would_alone_in_a_batch_or_in_streams_side_by_side(hub, gpt):
    prompts = ["Once upon", "The quick brown fox jumps over the", "A"]
    direct = [continuation(gpt, prompt, 8) for prompt in prompts]
    assert predictions(hub, name(GPT), prompts, max_tokens=8) == direct
    with ThreadPoolExecutor() as pool:
        assert (
            list(pool.map(lambda each: "".join(chunks(hub, name(GPT), prompt=each, max_tokens=8)), prompts)) == direct
        )


def test_a_temperature_samples(hub):
    assert len(set(predictions(hub, name(GPT), ["Once"] * 4, max_tokens=8, temperature=5))) > 1


def test_sentiment_is_batched_and_equals_the_direct_call(hub):
    texts, direct = (
        ["I loved it", "Dull, and far too long for what it has to say", ""],
        transformers.pipeline(model=SENTIMENT, task="text-classification"),
    )
    wanted = [concepts(direct(text, top_k=2)) for text in texts]
    assert f"{name(SENTIMENT)} (version 1, hf, batches of up to 32 rows)" in hub.output
    assert predictions(hub, name(SENTIMENT), texts * 12) == wanted * 12
    assert predictions(hub, name(SENTIMENT), texts[:1], top_k=1) == [wanted[0][:1]]
    long = "good " * 600
    assert predictions(hub, name(SENTIMENT), [long], truncate=True) == [
        concepts(direct(long, top_k=2, truncation=True))
    ]


def test_an_image_by_url_is_classified_as_by_the_direct_call(hub, site):
    direct, others = (
        transformers.pipeline("image-classification", RESNET),
        [FLOWER.resize((3, 3)), FLOWER.resize((1, 1))],
    )
    served = predictions(hub, name(RESNET), [f"{site.url}/flower.png", *map(b64, others)])
    assert served == [concepts(direct(picture)) for picture in (FLOWER, *others)]


@pytest.mark.parametrize(
    ("model", "instance", "options", "cause"),
    [
        (GPT, "", {}, "expected some text"),
        (GPT, "Once", {"max_tokens": 1024}, "at most 1024 tokens"),
        (GPT, "Once", {"max_tokens": 0}, "option 'max_tokens'"),
        (GPT, "Once", {"temperature": -1}, "option 'temperature'"),
        (SENTIMENT, "good " * 600, {}, "at most 512 tokens, got 602"),
        (SENTIMENT, "good", {"top_k": 0}, "option 'top_k'"),
        (RESNET, b64(FLOWER)[:5000], {}, "cannot be decoded"),
        (RESNET, b64(FLOWER.resize((201, 1))), {}, "got 201x1"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_a_model_cannot_take_is_a_400(hub, model, instance, options, cause):
    reply = hub.predict(name(model), [instance], parameters=options)
    assert reply.status == 400
    assert cause in reply.error


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("distilbert/no-such-model", "cannot get distilbert/no-such-model: "),
        (f"{GPT}?task=depth-estimation", "its task, 'depth-estimation', needs a model.py"),
        (f"{GPT}?dtyp=float16", "did you mean 'dtype'?"),
        ("a/b/c", "expected hf://ORG/NAME"),
    ],
)
def test_a_bad_address_fails_with_its_cause(address, cause):
    result = run_inferry("serve", f"hf://{address}", "--http-port=0", "--grpc-port=0")
    assert result.returncode != 0
    assert cause in result.stderr
    assert "Traceback" not in result.stderr


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Tiny models with random weights, as `save_pretrained` writes them."""
    folder = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    size = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    size["initializer_range"] = 0.5

    def save(name, *parts):
        for part in parts:
            part.save_pretrained(folder / name)

    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    labels = dict(enumerate(["contradiction", "neutral", "entailment"]))
    bert = {"vocab_size": len(vocabulary), "max_position_embeddings": 32, "id2label": labels, **size}
    bert["label2id"] = {label: index for index, label in labels.items()}
    for name, kind in {
        "entities": "ForTokenClassification",
        "mask": "ForMaskedLM",
        "embed": "Model",
        "topics": "ForSequenceClassification",
    }.items():
        save(
            name,
            getattr(transformers, f"Bert{kind}")(transformers.BertConfig(**bert)),
            transformers.BertTokenizer(vocabulary),
        )

    # As SentencePiece does, it keeps a word's space in its token, and drops the one that opens a text.
    pieces = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"▁{word}": index for index, word in enumerate(WORDS)}, "▁.")
    )
    pieces.pre_tokenizer, pieces.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    template = "this {{ messages[0].content }} is"
    endless = {"vocab_size": len(WORDS), "max_position_embeddings": 10**7, "eos_token_id": None, **size}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pieces, pad_token="▁.", chat_template=template)
    save("chat/2", transformers.LlamaForCausalLM(transformers.LlamaConfig(**endless)), tokenizer)

    yolos = transformers.YolosConfig(image_size=[32, 32], num_detection_tokens=4, **size)
    save(
        "detect",
        transformers.YolosForObjectDetection(yolos),
        transformers.YolosImageProcessor(size={"height": 32, "width": 32}),
    )
    sound = transformers.Wav2Vec2Config(conv_dim=[8] * 7, **size)
    save("sounds", transformers.Wav2Vec2ForSequenceClassification(sound), transformers.Wav2Vec2FeatureExtractor())
    settings = {
        "topics/inferry.toml": '[settings]\ntask = "zero-shot-classification"',
        "chat/inferry.toml": "max_streams = 1",
    }
    return write_files(folder, settings)


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, env={"HF_HUB_OFFLINE": "1", "PATH": str(folder)}) as server:
        assert "FAILED" not in server.output
        yield server


def test_a_chat_model_gets_its_template_unless_the_prompt_is_raw(server, folder):
    direct = transformers.pipeline("text-generation", str(folder / "chat/2"))
    for given, raw in ("this the cat is", False), ("the cat", True):
        wanted = " " * raw + continuation(direct, given, 6)  # Text that continues a prompt starts with its space.
        assert predictions(server, "chat", ["the cat"], max_tokens=6, raw=raw) == [wanted]
        assert "".join(chunks(server, "chat", prompt="the cat", max_tokens=6, raw=raw)) == wanted


def test_a_caller_that_leaves_an_endless_stream_frees_its_place(server):
    with contextlib.closing(http.client.HTTPConnection(server.http, timeout=60)) as connection:
        connection.request("POST", "/v2/models/chat/generate_stream", json.dumps({"prompt": "a", "max_tokens": 16_000}))
        with connection.getresponse() as response:
            assert response.readline().startswith(b"data: ")
    assert chunks(server, "chat", prompt="a", max_tokens=6)


def test_entities_equal_the_direct_call(server, folder):
    direct = transformers.pipeline("token-classification", str(folder / "entities"), aggregation_strategy="first")
    for served, text in zip(predictions(server, "entities", TEXTS), TEXTS, strict=True):
        wanted = [
            (
                one["entity_group"],
                text[one["start"] : one["end"]],
                one["start"],
                one["end"],
                pytest.approx(one["score"], abs=1e-4),
            )
            for one in direct(text)
        ]
        assert [tuple(one.values()) for one in served] == wanted != []


@pytest.mark.parametrize(("count", "top_k"), [(1, 1), (1, 3), (3, 1), (3, 3)])
def test_a_mask_is_filled_as_by_the_direct_call(server, folder, count, top_k):
    direct, texts = (
        transformers.pipeline("fill-mask", str(folder / "mask")),
        [f"{text} [MASK]" for text in TEXTS[:count]],
    )
    assert predictions(server, "mask", texts, top_k=top_k) == [
        concepts(direct(text, top_k=top_k), "token_str") for text in texts
    ]
    assert "expected one [MASK], got 0" in server.predict("mask", ["the cat"]).error


def test_an_embedding_is_the_mean_of_its_own_tokens_and_of_no_padding(server, folder):
    direct = transformers.pipeline("feature-extraction", str(folder / "embed"))
    wanted = [np.mean(direct(text)[0], axis=0) for text in TEXTS]
    np.testing.assert_allclose(predictions(server, "embed", TEXTS), wanted, atol=1e-4)
    assert server.predict("embed", ["cat " * 40]).status == 400
    np.testing.assert_allclose(*predictions(server, "embed", ["cat " * 40, "cat " * 30], truncate=True), atol=1e-4)


def test_the_settings_name_a_task_that_the_architecture_does_not_tell(server, folder):
    direct = transformers.pipeline("zero-shot-classification", str(folder / "topics"))("a cat", ["dog", "mat"])
    wanted = concepts(
        {"label": label, "score": score} for label, score in zip(direct["labels"], direct["scores"], strict=True)
    )
    assert predictions(server, "topics", [{"text": "a cat", "labels": ["dog", "mat"]}]) == [wanted]
    assert "at most 32 tokens" in server.predict("topics", [{"text": "cat " * 28, "labels": ["dog"]}]).error


def test_objects_are_regions_whose_boxes_are_fractions_of_the_image(server, folder):
    direct = transformers.pipeline("object-detection", str(folder / "detect"))(FLOWER, threshold=0)
    [served] = predictions(server, "detect", [b64(FLOWER)], threshold=0)
    assert [region["concepts"] for region in served] == [concepts([one]) for one in direct] != []
    boxes = np.clip([list(one["box"].values()) for one in direct], 0, FLOWER.size * 2)
    np.testing.assert_allclose(np.multiply([region["box"] for region in served], FLOWER.size * 2), boxes, atol=1)


def test_a_classifier_of_sounds_is_not_taken_for_one_of_text_and_says_that_it_needs_ffmpeg(server):
    reply = server.post("/v1/models/sounds:predict", b"RIFF\0\0\0\0WAVE")
    assert reply.status == 501
    assert "needs ffmpeg" in reply.error


def test_speech_is_recognised_as_by_the_pipeline_and_its_download_is_shown(tmp_path):
    sound = tmp_path / "tones.flac"
    subprocess.run(["ffmpeg", "-v", "error", "-f", "lavfi", "-i", "sine=440:r=16000:b=2:d=3", sound], check=True)
    direct = transformers.pipeline("automatic-speech-recognition", WHISPER)(sound.read_bytes(), return_timestamps=True)
    with serve(f"hf://{WHISPER}", env={"HF_HUB_CACHE": str(tmp_path / "cache")}) as server:
        assert re.search(r"model\.safetensors: +\d+%", server.output)
        assert server.post("/v1/models/whisper-tiny:predict", sound.read_bytes()).json["predictions"] == [
            direct["text"]
        ]
        assert server.post("/v1/models/whisper-tiny:predict", b"fLaC and no more").status == 400
        predictions(
            server, "whisper-tiny", sample_instances(Signature("predict", (Field("a", "audio", shape=(-1,)),), ()))
        )
