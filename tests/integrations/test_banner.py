"""The command that `inferry serve` prints works when it is pasted into a shell."""

import json
import subprocess

import joblib
import numpy as np
import onnx.parser
import pandas as pd
import pytest
import trustme
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from support.server import environment, serve, write_files
from support.tables import customers

IMPORTS = """
import dataclasses, enum
from typing import *
import numpy as np
from msgspec import Meta
from inferry import Audio, Columns, Image, Tensor, batched

class Message(TypedDict):
    role: Literal["it's me", "you"]
    text: str

@dataclasses.dataclass
class Tree:
    children: list["Tree"]
    parent: "Tree | None"
"""
PARAMETERS = [
    "",
    "text: str, repeat: int = 1",
    "data: bytes, count: int, flag: bool",
    "x: np.ndarray",
    "x: Annotated[np.ndarray, Tensor('uint8', (-1, 3, 224, 224))]",
    "x: Annotated[np.ndarray, Tensor('bool', (2, 3))], y: Annotated[np.ndarray, Tensor(float, (-1,))]",
    "messages: list[Message]",
    "message: Message",
    "tree: Tree, pair: tuple[int, str], counts: dict[str, int]",
    "share: Annotated[float, Meta(gt=0, lt=1)], code: Annotated[str, Meta(max_length=2)]",
    "above: Annotated[int, Meta(gt=9)], below: Annotated[int, Meta(ge=0, lt=1)]",
    "table: Annotated[__import__('pandas').DataFrame, Columns(amount=float, country='category')]",
    "table: __import__('pandas').DataFrame",
    "image: Image",
    "image: Image, sound: Audio, text: str",
]


def paste(server, **variables):
    command = server.output.partition("Try it")[2].splitlines()[1]
    ended = subprocess.run(command, shell=True, capture_output=True, env=environment(**variables), check=True)
    if ended.stdout.startswith(b"data: "):
        return [json.loads(event.removeprefix(b"data: ")).get("output") for event in ended.stdout.split(b"\n\n")[:-1]]
    answer = json.loads(ended.stdout)
    assert "predictions" in answer, (command, answer)
    return answer["predictions"]


def python_model(folder, parameters="text: str", name="m"):
    return write_files(folder, {f"{name}.py": f"{IMPORTS}\ndef predict({parameters}) -> str:\n    return 'ok'"})


@pytest.mark.parametrize("parameters", PARAMETERS)
def test_it_calls_a_python_model(tmp_path, parameters):
    with serve(python_model(tmp_path, parameters)) as server:
        assert set(paste(server)) == {"ok"}


@pytest.mark.parametrize(
    "method",
    [
        "generate()",
        "generate(prompt: str, data: bytes, max_tokens: int = 1)",
        "generate(messages: list[Message], image: Image, sound: Audio)",
        "generate(x: Annotated[np.ndarray, Tensor('uint8', (-1, 3, 224, 224))], y: np.ndarray)",
        "stream(chunk: Iterator[bytes], message: Message)",
    ],
)
def test_it_reads_the_events_of_a_model_that_streams(tmp_path, method):
    with serve(write_files(tmp_path, {"m.py": f"{IMPORTS}\ndef {method} -> Iterator[str]: yield from 'ok'"})) as server:
        assert paste(server) == ["o", "k"]


def test_its_made_up_media_can_be_decoded(tmp_path):
    source = """
        import inferry, io, wave

        def predict(image: inferry.Image, sound: inferry.Audio) -> list[int]:
            return [*image.to_numpy().shape, wave.open(io.BytesIO(sound.data)).getnchannels()]
    """
    with serve(write_files(tmp_path, {"m.py": source})) as server:
        assert paste(server) == [[8, 8, 3, 1]]


@pytest.mark.parametrize("kind", ["matrix", "pipeline", "wide", "xgboost", "onnx"])
def test_it_calls_a_model_with_no_code(tmp_path, kind):
    table, labels = customers()
    wide = pd.DataFrame(np.random.default_rng(0).integers(5, 8, (len(table), 20))).add_prefix("c")
    if kind == "xgboost":
        model = xgboost.XGBRegressor(n_estimators=2, enable_categorical=True)
        model.fit(table.astype({"country": "category"}), table.visits).save_model(tmp_path / "m.json")
    elif kind == "onnx":
        graph = '<ir_version: 8, opset_import: ["": 17]> g (int64[N, 4] a, int64[N, 1] b) => (int64[N, 4] c)'
        onnx.save(onnx.parser.parse_model(graph + "{ c = Add(a, b) }"), tmp_path / "m.onnx")
    else:
        steps, rows = {
            "matrix": ([], wide.to_numpy()),
            "pipeline": ([make_column_transformer((OneHotEncoder(), ["country", "member"]))], table),
            "wide": ([OneHotEncoder()], wide),
        }[kind]
        joblib.dump(make_pipeline(*steps, LogisticRegression(max_iter=1000)).fit(rows, labels), tmp_path / "m.joblib")
    with serve(tmp_path) as server:
        assert len(paste(server)) == 1


def test_it_prefers_a_model_that_loaded_and_declares_its_input(tmp_path):
    write_files(tmp_path, {"a.py": "def predict(x): raise ValueError", "b.py": "def predict(:"})
    with serve(python_model(tmp_path, name="zoë's model")) as server:
        assert paste(server) == ["ok"]
        assert "    predict(text: text) -> output: text\n" in server.output


def test_it_carries_the_certificate_and_names_the_key_without_printing_it(tmp_path):
    certificate = tmp_path / "server cert.pem"
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certificate)
    authority.cert_pem.write_to_path(certificate, append=True)
    key = {"INFERRY_API_KEY": "a-key-that-only-this-test-uses"}
    with serve(python_model(tmp_path), "--tls-cert", certificate, env=key) as server:
        assert paste(server, **key) == ["ok"]
        assert key["INFERRY_API_KEY"] not in server.output
