"""Short texts that share a row get the results that sentence-transformers gives each of them alone."""

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from support import text_models
from support.server import serve, write_files

from inferry.runtimes.hf.packing import PACKABLE_MODEL_TYPES

pytestmark = pytest.mark.timeout(600)

#: The word "a" is the padding token, and RoBERTa's relatives give it no position even inside a text.
TEXTS = ["cat", "the dog sat on the mat", "this is a cat", "dog ran", "the cat sat . " * 3 + "ran", "mat " * 30 + "is"]
NOT_PACKED = "its short texts are padded, and not packed"


def save(folder, model_type, kind=transformers.AutoModel, *, has_onnx=False, **config):
    torch.manual_seed(0)
    config |= {"vocab_size": len(text_models.WORDS), "max_position_embeddings": 66, "pad_token_id": 1}
    model = kind.from_config(transformers.AutoConfig.for_model(model_type, **config, **text_models.SIZE))
    model.save_pretrained(folder)
    text_models.word_tokenizer(pad_token="▁a").save_pretrained(folder)
    if has_onnx:
        text_models.export_onnx(folder, model)


def assert_same_as_alone(server, folder):
    direct = SentenceTransformer(str(folder))
    served = server.predict(folder.name, TEXTS).json["predictions"]
    np.testing.assert_allclose(served, direct.encode(TEXTS, batch_size=1), atol=1e-4)


@pytest.mark.parametrize("model_type", PACKABLE_MODEL_TYPES)
def test_each_architecture_is_packed_on_pytorch_and_on_onnx_runtime(tmp_path, model_type):
    save(tmp_path / "torch", model_type)
    save(tmp_path / "onnx", model_type, has_onnx=True)
    save(tmp_path / "ranker", model_type, transformers.AutoModelForSequenceClassification, num_labels=1)
    with serve(write_files(tmp_path, {"ranker/README.md": "---\npipeline_tag: text-ranking\n---\n"})) as server:
        assert "model 'onnx': it runs on its ONNX file" in server.output
        assert NOT_PACKED not in server.output
        assert_same_as_alone(server, tmp_path / "torch")
        assert_same_as_alone(server, tmp_path / "onnx")
        scores = server.predict("ranker", [{"query": "cat", "document": text} for text in TEXTS]).json["predictions"]
    expected = CrossEncoder(str(tmp_path / "ranker")).predict([("cat", text) for text in TEXTS], batch_size=1)
    np.testing.assert_allclose(scores, expected, atol=1e-4)


def test_a_model_whose_results_packing_would_change_is_not_packed(tmp_path):
    """A decoder's tokens attend only to earlier ones, and a packed row's mask would undo that."""
    save(tmp_path / "torch", "bert", is_decoder=True)
    save(tmp_path / "onnx", "bert", has_onnx=True, is_decoder=True, use_cache=False)
    with serve(tmp_path) as server:
        assert "model 'onnx': it runs on its ONNX file" in server.output
        for name in ("torch", "onnx"):
            assert f"model '{name}': {NOT_PACKED}: its results differ" in server.output
            assert_same_as_alone(server, tmp_path / name)
