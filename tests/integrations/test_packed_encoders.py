"""Texts that share a call or a row get the results that sentence-transformers gives each of them alone."""

import numpy as np
import onnx
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support import text_models
from support.server import serve, write_files

from inferry.runtimes.hf.packing import PACKABLE_MODEL_TYPES

pytestmark = pytest.mark.timeout(600)

#: The word "a" is the padding token, and RoBERTa's relatives give it no position even inside a text.
TEXTS = ["cat", "the dog sat on the mat", "this is a cat", "dog ran", "the cat sat . " * 3 + "ran", "mat " * 30 + "is"]
PACKED, NOT_PACKED = "its short texts are packed", "its short texts are padded, and not packed"
RANKING = "---\npipeline_tag: text-ranking\n---\n"


def save(folder, model_type, kind=transformers.AutoModel, *, has_onnx=False, side="right", **config):
    torch.manual_seed(0)
    config |= {"vocab_size": len(text_models.WORDS), "max_position_embeddings": 66, "pad_token_id": 1}
    model = kind.from_config(transformers.AutoConfig.for_model(model_type, **config, **text_models.SIZE))
    model.save_pretrained(folder)
    text_models.word_tokenizer(pad_token="▁a", padding_side=side).save_pretrained(folder)
    if has_onnx:
        text_models.export_onnx(folder, model)


def assert_same_as_alone(server, folder):
    direct = SentenceTransformer(str(folder))
    served = server.predict(folder.name, TEXTS).json["predictions"]
    np.testing.assert_allclose(served, direct.encode(TEXTS, batch_size=1), atol=1e-4)


def assert_same_scores_as_alone(server, folder):
    served = server.predict(folder.name, [{"query": "cat", "document": text} for text in TEXTS]).json["predictions"]
    expected = CrossEncoder(str(folder)).predict([("cat", text) for text in TEXTS], batch_size=1)
    np.testing.assert_allclose(served, expected, atol=1e-4)


@pytest.mark.parametrize("model_type", PACKABLE_MODEL_TYPES)
def test_each_architecture_is_packed_on_pytorch_and_on_onnx_runtime(tmp_path, model_type):
    save(tmp_path / "torch", model_type)
    save(tmp_path / "onnx", model_type, has_onnx=True)
    save(tmp_path / "ranker", model_type, transformers.AutoModelForSequenceClassification, num_labels=1)
    with serve(write_files(tmp_path, {"ranker/README.md": RANKING})) as server:
        assert "model 'onnx': it runs on its ONNX file" in server.output
        assert server.output.count(PACKED) == 3
        assert_same_as_alone(server, tmp_path / "torch")
        assert_same_as_alone(server, tmp_path / "onnx")
        assert_same_scores_as_alone(server, tmp_path / "ranker")


def test_a_model_whose_results_packing_would_change_is_not_packed(tmp_path):
    """A decoder's tokens attend only to earlier ones, and a packed row's mask would undo that."""
    save(tmp_path / "torch", "bert", is_decoder=True)
    save(tmp_path / "onnx", "bert", has_onnx=True, is_decoder=True, use_cache=False)
    with serve(tmp_path) as server:
        assert "model 'onnx': it runs on its ONNX file" in server.output
        for name in ("torch", "onnx"):
            assert f"model '{name}': {NOT_PACKED}: its results differ" in server.output
            assert_same_as_alone(server, tmp_path / name)


def test_a_model_whose_positions_count_its_padding_runs_each_text_alone(tmp_path):
    save(tmp_path / "vectors", "bert", side="left")
    save(tmp_path / "ranker", "bert", transformers.AutoModelForSequenceClassification, side="left", num_labels=1)
    with serve(write_files(tmp_path, {"ranker/README.md": RANKING})) as server:
        assert server.output.count("each text runs alone") == 2
        assert_same_as_alone(server, tmp_path / "vectors")
        assert_same_scores_as_alone(server, tmp_path / "ranker")


def test_one_texts_nan_reaches_no_other(tmp_path):
    save(folder := tmp_path / "broken", "bert")
    model = transformers.AutoModel.from_pretrained(folder)
    model.embeddings.word_embeddings.weight.data[text_models.WORDS.index("user")] = torch.nan
    model.save_pretrained(folder)
    with serve(folder) as server:
        assert PACKED in server.output
        served = server.predict("broken", ["the user", *TEXTS]).json["predictions"]
    expected = SentenceTransformer(str(folder)).encode(["the user", *TEXTS], batch_size=1)
    assert np.isnan(expected).any(axis=1).tolist() == [True, *[False] * len(TEXTS)]
    np.testing.assert_allclose(np.array(served, float), expected, atol=1e-4)


def test_external_weights_are_packed_when_the_files_are_links_as_in_the_hubs_cache(tmp_path):
    save(folder := tmp_path / "linked", "bert", has_onnx=True)
    graph = folder / "onnx/model.onnx"
    onnx.save(onnx.load(graph), graph, save_as_external_data=True, location="model.onnx_data")
    (blobs := tmp_path / "blobs").mkdir()
    for index, file in enumerate(list(graph.parent.iterdir())):
        file.symlink_to(file.rename(blobs / str(index)))
    with serve(folder) as server:
        assert "it runs on its ONNX file" in server.output
        assert PACKED in server.output
        assert_same_as_alone(server, folder)


def test_accelerate_false_turns_packing_off(tmp_path):
    save(tmp_path / "plain", "bert")
    with serve(write_files(tmp_path, {"plain/inferry.toml": "accelerate = false"})) as server:
        assert "its short texts" not in server.output
        assert_same_as_alone(server, tmp_path / "plain")


def test_a_model_with_a_transformer_for_each_route_is_one_model(tmp_path):
    routes = []
    for model_type in ("bert", "roberta"):
        save(tmp_path / model_type, model_type)
        routes.append([modules.Transformer(str(tmp_path / model_type), max_seq_length=64), modules.Pooling(32)])
    direct = SentenceTransformer(modules=[modules.Router.for_query_document(*routes)])
    direct.save(str(tmp_path / "routed"), create_model_card=False)
    with serve(tmp_path / "routed") as server:
        assert server.get("/v1/models").json["models"] == ["routed"]
        for name, encode in (("query", direct.encode_query), ("document", direct.encode_document)):
            served = server.predict("routed", TEXTS, parameters={"prompt_name": name}).json["predictions"]
            np.testing.assert_allclose(served, encode(TEXTS, batch_size=1), atol=1e-4)
