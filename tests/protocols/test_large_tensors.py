"""Tensors that are large enough to take the paths with fewer copies come back whole, by every way in."""

from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest
from support.server import serve, write_files

import inferry
from inferry import graphpipe
from inferry.core.failure import Failure
from inferry.core.tensors import LARGE, RawTensor
from inferry.ipc import channel
from inferry.ipc.messages import WorkResult

MODELS = {
    "turn.py": """
        import numpy as np
        import inferry

        @inferry.batched
        def predict(x: np.ndarray) -> dict[str, np.ndarray]:
            x += 1
            return {"back": x[:, ::-1], "first": x[:, :1], "same": x}
    """,
    "hoard.py": """
        import os
        import numpy as np

        kept, children = [], []

        def predict(x: np.ndarray, act: str = "keep") -> np.ndarray:
            assert x.flags.aligned
            if act == "keep":
                kept.append(x[:, ::1000])
            if act == "fork":
                wait, go = os.pipe()
                if not (child := os.fork()):
                    os.read(wait, 1)
                    os._exit(int(x.max()))
                children.append((child, go))
            if act == "join":
                child, go = children.pop()
                os.write(go, b"!")
                return np.array([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])])
            if act == "spoil" and not os.path.exists(mark := __file__ + ".tmp"):
                open(mark, "w").close()
                x[:] = 0
                os.abort()
            return np.array([each.max() for each in (*kept, x)])
    """,
    "outer.py": """
        import numpy as np
        import inferry

        def predict(x: np.ndarray) -> dict[str, np.ndarray]:
            return inferry.model("turn").predict(x=x)
    """,
    "theirs/config.pbtxt": """
        backend: "python"
        input { name: "x" data_type: TYPE_FP32 dims: [1, -1] }
        output [
            { name: "back" data_type: TYPE_FP32 dims: [1, -1] },
            { name: "first" data_type: TYPE_FP32 dims: [1, 1] },
            { name: "same" data_type: TYPE_FP32 dims: [1, -1] }
        ]
    """,
    "theirs/1/model.py": """
        import triton_python_backend_utils as pb_utils

        class TritonPythonModel:
            def execute(self, requests):
                x = requests[0].inputs()[0].as_numpy()
                x += 1
                outputs = {"back": x[:, ::-1], "first": x[:, :1], "same": x}
                return [pb_utils.InferenceResponse([pb_utils.Tensor(*each) for each in outputs.items()])]
    """,
}
X = np.arange(LARGE // 4 + 3, dtype=np.float32)[None]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(write_files(tmp_path_factory.mktemp("large"), MODELS)) as server:
        yield server


def verify(outputs, x=X):
    for name, expected in {"back": x[:, ::-1], "first": x[:, :1], "same": x}.items():
        assert np.array_equal(outputs[name], expected + 1), name


@pytest.mark.parametrize("name", ["turn", "outer", "theirs"])
@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_each_of_several_callers_gets_its_own(server, scheme, name):
    with inferry.Client(f"{scheme}://{getattr(server, scheme)}") as client, ThreadPoolExecutor(4) as pool:
        model = client.model(name)
        list(pool.map(lambda offset: verify(model.predict(x=X + offset), X + offset), range(4)))


def test_as_a_job_as_json_and_over_graphpipe(server):
    with inferry.Client(f"http://{server.http}") as client:
        verify(client.model("turn").submit({"x": X}).result(60))
    [row] = server.predict("theirs", X.tolist()).json["predictions"]
    verify({name: np.array(values).reshape(1, -1) for name, values in row.items()})
    names = ["back", "first", "same"]
    outputs = graphpipe.execute_multi(f"http://{server.http}/graphpipe/turn", [X], ["x"], names)
    verify(dict(zip(names, outputs, strict=True)))


def test_a_model_may_keep_or_change_an_input_that_was_not_copied_for_it(server):
    def call(value, act):
        url = f"http://{server.http}/graphpipe/hoard"
        return graphpipe.execute_multi(url, [np.full_like(X, value)], config={"act": act})[0].tolist()

    assert [call(value, "keep") for value in (3, 2, 1)] == [[3, 3], [3, 2, 2], [3, 2, 1, 1]]
    call(4, "fork")
    assert call(5, "join") == [4]
    assert call(6, "spoil") == [6]


@pytest.mark.parametrize("step", [4099, LARGE + 8, LARGE + 12, 10 * LARGE])
def test_attachments_reach_their_answers_however_the_channel_is_cut(step):
    one, two = (RawTensor("UINT8", (LARGE,), bytes([value]) * LARGE) for value in (1, 2))
    answers = [
        WorkResult(1, {"a": one, "b": RawTensor("INT8", (1,), b"x")}),
        WorkResult(2, failure=Failure("ModelError", "no")),
    ]
    messages = [
        channel.WorkResults([*answers, WorkResult(3, {"a": two})]),
        channel.WorkResults([WorkResult(4, {"a": two})]),
    ]
    data = b"".join(part for message in messages for part in channel.frames(message))
    reader = channel.Reader(channel.ToFront)
    read = [message for start in range(0, len(data), step) for message in reader.feed(data[start : start + step])]
    assert (msgspec.msgpack.encode(read) == msgspec.msgpack.encode(messages)) is True
