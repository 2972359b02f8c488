"""Embedding and ranking models, compared with sentence-transformers called directly."""

import json
import shutil

import numpy as np
import openai
import pytest
import transformers
from huggingface_hub import snapshot_download
from sentence_transformers import CrossEncoder, SentenceTransformer
from support import text_models
from support.openai_client import connect
from support.server import run_inferry, serve, write_files

from inferry.runtimes.hf.files import ModelFiles
from inferry.runtimes.hf.tasks import task_of

pytestmark = pytest.mark.timeout(600)

MINILM, ONNX_ONLY = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["How do I reset my password?", "Grüße", "", "Bern is the seat of the Swiss government. " * 12, "A cat."]
SHORT = ["the cat", "a dog sat on the mat", "ran"]


def predictions(server, model, instances, **options):
    reply = server.predict(model, instances, parameters=options)
    assert reply.status == 200, reply.body
    return reply.json["predictions"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    text_models.sentence_model(folder / "dense")
    text_models.export_onnx(
        both := text_models.sentence_model(folder / "both", dense=False), transformers.AutoModel.from_pretrained(both)
    )
    other = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(both))
    text_models.export_onnx(text_models.sentence_model(folder / "stale", "mean", dense=False), other)
    ranker = text_models.bert(folder / "ranker", "ForSequenceClassification", num_labels=1)
    text_models.export_onnx(ranker, transformers.AutoModelForSequenceClassification.from_pretrained(ranker))
    return write_files(folder, {"ranker/README.md": "---\npipeline_tag: text-ranking\n---\n"})


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, f"hf://{MINILM}", f"hf://{RANKER}") as server:
        assert "FAILED" not in server.output
        yield server


@pytest.fixture(scope="module")
def client(server):
    with connect(server) as client:
        yield client


@pytest.fixture(scope="module")
def minilm():
    return SentenceTransformer(MINILM)


@pytest.mark.parametrize("model", ["dense", "both", "stale"])
def test_the_module_list_the_prompts_and_the_limit_are_honoured(server, folder, model):
    direct = SentenceTransformer(str(folder / model))
    for options in ({}, {"prompt_name": "query"}):
        np.testing.assert_allclose(
            predictions(server, model, SHORT, **options), direct.encode(SHORT, **options), atol=1e-4
        )
    long = ["cat dog " * 5]
    assert "at most 12 tokens, got 14" in server.predict(model, long).error
    np.testing.assert_allclose(predictions(server, model, long, truncate=True), direct.encode(long), atol=1e-4)
    assert "did you mean 'query'" in server.predict(model, SHORT, parameters={"prompt_name": "querry"}).error


def test_an_onnx_file_is_used_only_if_it_agrees_with_the_original(server, folder):
    for model in ("both", "ranker"):
        assert f"model '{model}': it runs on its ONNX file" in server.output
    assert "model 'stale': it runs on PyTorch, and not on its ONNX file: its results differ" in server.output
    pairs = [("the cat", text) for text in SHORT]
    served = predictions(server, "ranker", [{"query": query, "document": text} for query, text in pairs])
    np.testing.assert_allclose(served, CrossEncoder(str(folder / "ranker")).predict(pairs), atol=1e-4)


@pytest.mark.parametrize("encoding", [openai.omit, "float"], ids=["base64", "float"])
def test_the_openai_client_gets_the_librarys_vectors(client, minilm, encoding):
    response = client.embeddings.create(model=MINILM, input=TEXTS * 20, encoding_format=encoding)
    np.testing.assert_allclose([each.embedding for each in response.data], minilm.encode(TEXTS * 20), atol=1e-4)
    assert response.usage.prompt_tokens == 20 * sum(map(len, minilm.tokenizer(TEXTS)["input_ids"]))


def test_dimensions_shorten_a_vector_and_keep_its_length(client, minilm):
    [short] = client.embeddings.create(model=MINILM, input="A cat.", dimensions=64).data
    np.testing.assert_allclose(
        short.embedding, minilm.encode("A cat.", truncate_dim=64, normalize_embeddings=True), atol=1e-4
    )
    with pytest.raises(openai.BadRequestError, match="at most 384"):
        client.embeddings.create(model=MINILM, input="A cat.", dimensions=385)


def test_a_long_text_is_named_by_its_place_in_a_request_of_several_batches(client):
    with pytest.raises(openai.BadRequestError, match=r"row 70 \(counting from 0\): expected at most 256 tokens"):
        client.embeddings.create(model=MINILM, input=["cat"] * 70 + ["cat " * 300, "cat"])


def test_a_long_text_is_refused_unless_truncation_is_asked_for(client, minilm):
    with pytest.raises(openai.BadRequestError, match="at most 256 tokens, got 302"):
        client.embeddings.create(model=MINILM, input="cat " * 300)
    [cut] = client.embeddings.create(model=MINILM, input="cat " * 300, extra_body={"truncate": True}).data
    np.testing.assert_allclose(cut.embedding, minilm.encode("cat " * 300), atol=1e-4)


def test_documents_are_ranked_as_by_the_cross_encoder(server):
    query, documents = "Where is the Swiss government?", TEXTS
    body = {"model": RANKER, "query": query, "documents": documents, "top_n": 3, "return_documents": True}
    assert server.post("/v1/rerank", body).json["results"] == [
        {
            "index": each["corpus_id"],
            "relevance_score": pytest.approx(each["score"], abs=1e-4),
            "document": {"text": each["text"]},
        }
        for each in CrossEncoder(RANKER).rank(query, documents, 3, return_documents=True)
    ]


def test_a_repository_of_onnx_files_is_served_without_pytorch_as_its_original_would_be(tmp_path, minilm):
    blocked = {f"{name}.py": f"raise ModuleNotFoundError(name='{name}')" for name in ("torch", "transformers")}
    variables = {"PYTHONPATH": str(write_files(tmp_path / "path", blocked)), "HF_HUB_CACHE": str(tmp_path / "cache")}
    for offline in ("0", "1"):
        with serve(f"hf://{ONNX_ONLY}?truncate=true", env=variables | {"HF_HUB_OFFLINE": offline}) as server:
            texts = [*TEXTS, "cat dog " * 300]
            np.testing.assert_allclose(predictions(server, "all-MiniLM-L6-v2", texts), minilm.encode(texts), atol=1e-4)


def test_a_model_whose_pooling_cannot_be_known_is_refused(tmp_path):
    copy = shutil.copytree(snapshot_download(ONNX_ONLY, ignore_patterns="*quantized*"), tmp_path / "copy")
    variables = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    ended = run_inferry("check", copy, env=variables)
    assert f"without the modules.json of {MINILM}" in ended.stdout + ended.stderr
    write_files(copy, {"inferry.toml": '[settings]\npooling = "mean"'})
    assert run_inferry("check", copy, env=variables).returncode == 0


@pytest.mark.parametrize(
    ("model", "task"),
    [
        (MINILM, "feature-extraction"),
        (RANKER, "text-ranking"),
        ("facebook/bart-large-mnli", "zero-shot-classification"),
        ("facebook/bart-large-cnn", "text2text-generation"),
        ("google-t5/t5-small", "text2text-generation"),
        ("dslim/bert-base-NER", "token-classification"),
        ("FacebookAI/roberta-base", "fill-mask"),
        ("openai/whisper-tiny", "automatic-speech-recognition"),
    ],
)
def test_the_same_files_give_the_same_task_from_the_hub_from_its_cache_and_from_a_folder(
    tmp_path, monkeypatch, model, task
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert task_of(ModelFiles(model), None) == task
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert task_of(offline := ModelFiles(model), None) == task
    assert not offline.unknown
    assert task_of(ModelFiles(str(offline.path("config.json").parent)), None) == task


def test_robertas_limit_leaves_out_the_positions_that_it_skips(tmp_path):
    config = transformers.RobertaConfig(
        vocab_size=len(text_models.WORDS), max_position_embeddings=18, **text_models.SIZE
    )
    for name, kind in (
        ("labels", transformers.RobertaForSequenceClassification),
        ("vectors", transformers.RobertaModel),
    ):
        kind(config).save_pretrained(tmp_path / name)
        text_models.word_tokenizer(pad_token="▁a").save_pretrained(tmp_path / name)
    with serve(tmp_path) as server:
        for model in ("labels", "vectors"):
            assert server.predict(model, [" ".join(["cat"] * 16)]).status == 200
            assert "at most 16 tokens, got 17" in server.predict(model, [" ".join(["cat"] * 17)]).error
            assert server.predict(model, [" ".join(["cat"] * 17)], parameters={"truncate": True}).status == 200


def test_a_kind_of_model_that_is_not_served_is_refused(folder, tmp_path):
    copy = shutil.copytree(folder / "dense", tmp_path / "sparse")
    write_files(copy, {"config_sentence_transformers.json": json.dumps({"model_type": "SparseEncoder"})})
    ended = run_inferry("check", copy)
    assert "its task, 'SparseEncoder', needs a model.py" in ended.stdout + ended.stderr
