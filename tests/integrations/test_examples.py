"""The examples, run as their docstrings say."""

import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from huggingface_hub import hf_hub_download
from sklearn.datasets import load_diabetes
from support.server import REPOSITORY, serve
from support.tables import ROUTES, ask, assert_same
from tokenizers import Tokenizer

MINILM = "Xenova/all-MiniLM-L6-v2"
TEXTS = ["A cat sits on the mat.", "A kitten rests on a rug.", "Interest rates rose again.", "", "naïve 日本語 " * 20]


def run(script, *arguments):
    return subprocess.run([sys.executable, script, *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout


def test_homes_trains_a_pipeline_and_scores_an_untidy_file_on_the_fast_path(tmp_path):
    folder = shutil.copytree(REPOSITORY / "examples/homes", tmp_path / "homes", ignore=lambda *_: ["model.joblib"])
    run(folder / "train.py")
    assert "These prices equal scikit-learn's own" in run(folder / "demo.py")
    homes = pd.DataFrame({"area": [80.5, np.nan], "tax": [900.0, 2500], "zip": ["01234", "94107"], "fence": "wire"})
    expected = joblib.load(folder / "model.joblib").predict(homes)
    with serve(folder) as server:
        for route in ROUTES:
            assert_same(ask(server, route, "homes", homes, ["predict"])["predict"], expected)
        assert "the fast path runs" in server.output
        assert "on the original" not in server.output


def test_graphpipe_identity_gives_back_what_it_is_sent():
    with serve(folder := REPOSITORY / "examples/graphpipe/identity") as server:
        lines = run(folder / "client.py", f"http://{server.http}").splitlines()
    assert len(lines) == 3
    assert all(line.endswith("came back unchanged") for line in lines)


def test_graphpipe_diabetes_trains_and_its_client_shows_the_regressions_answers(tmp_path):
    source = REPOSITORY / "examples/graphpipe/diabetes"
    folder = shutil.copytree(source, tmp_path / "diabetes", ignore=lambda *_: ["model.joblib"])
    run(folder / "train.py")
    with serve(folder) as server:
        shown = run(folder / "client.py", f"http://{server.http}")
    patients, progress = (each[-5:] for each in load_diabetes(return_X_y=True))
    expected = np.column_stack([joblib.load(folder / "model.joblib").predict(patients), progress])
    np.testing.assert_allclose(
        np.array(re.findall(r"predicted (\S+), measured (\S+)", shown), float), expected, atol=0.05
    )


@pytest.fixture(scope="module")
def expected():
    """Each text by itself, so with no padding: the mean of its tokens' vectors, scaled to length 1."""
    tokenizer = Tokenizer.from_pretrained(MINILM)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    session = onnxruntime.InferenceSession(hf_hub_download(MINILM, "onnx/model.onnx"))
    means = []
    for text in TEXTS:
        ids = np.array([tokenizer.encode(text).ids], np.int64)
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        means.append(session.run(["last_hidden_state"], feeds)[0][0].mean(axis=0))
    return means / np.linalg.norm(means, axis=1, keepdims=True)


@pytest.fixture(scope="module")
def embed():
    with serve(REPOSITORY / "examples/embed") as server:
        yield lambda route, texts: ask(server, route, "embed", {"text": np.array(texts, object)}, ["output"])["output"]


@pytest.mark.parametrize("route", ROUTES)
def test_embed_equals_a_direct_computation_alone_and_in_a_batch(embed, expected, route):
    np.testing.assert_allclose(embed(route, TEXTS), expected, atol=1e-5)
    np.testing.assert_allclose([embed(route, [text])[0] for text in TEXTS], expected, atol=1e-5)
    with ThreadPoolExecutor(len(TEXTS)) as pool:
        np.testing.assert_allclose(list(pool.map(lambda text: embed(route, [text])[0], TEXTS)), expected, atol=1e-5)


def test_embed_puts_like_texts_together_and_cuts_long_ones_short(embed):
    cat, kitten, rates, long, longer = embed("v1", [*TEXTS[:3], "word " * 300, "word " * 300 + "cat " * 1000])
    assert cat @ kitten > 0.5 > 0.2 > cat @ rates
    np.testing.assert_allclose(long, longer, atol=1e-5)


def test_the_assistant_answers_from_the_right_document(monkeypatch):
    with serve(REPOSITORY / "examples/assistant/models") as server:
        monkeypatch.setenv("INFERRY_URL", f"http://{server.http}")
        source, answer = run(REPOSITORY / "examples/assistant/ask.py", "How long may I keep a book?").split("\n", 1)
    assert source == "Source: A book may be borrowed for three weeks, and renewed twice."
    assert "three weeks" in answer
