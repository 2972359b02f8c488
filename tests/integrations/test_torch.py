"""PyTorch's files, served and compared with the modules called directly."""

import contextlib
import pathlib
import typing
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
import tritonclient.grpc
from support.server import serve, write_files
from torch import nn
from torch.export import Dim

import inferry

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:.*LeafSpec")

torch.manual_seed(0)
NET = nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Tanh(), nn.Linear(4, 2)).eval()
HALF = nn.Linear(3, 2).bfloat16()
LOOKUP = nn.Embedding(5, 2)
PICTURES = nn.Conv2d(3, 1, 2).eval()
X = torch.randn(5, 3)


class Named(nn.Module):
    def forward(self, X, factor, *, attentionMask):
        return {"total": (X * attentionMask).sum(1) * factor, "parts": (X.argmax(1), X > 0), "nothing": None}


class Pair(nn.Module):
    def forward(self, x):
        return x.add_(1), x.sum()


class Centre(nn.Module):
    """Each row less the mean of all rows, which shows what shared its call."""

    def forward(self, x):
        return x - x.mean(0)


class Extremes(typing.NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


class Scripted(nn.Module):
    def forward(self, x, bias: torch.Tensor | None, scale: float = 2.0, flip: bool = False, mode: str = "plain"):
        if mode != "plain":
            raise ValueError("no such mode")
        y = (-x if flip else x) * scale
        y = y if bias is None else y + bias
        return Extremes(y.amin(1), y.amax(1))


class Listed(nn.Module):
    def forward(self, xs: list[torch.Tensor]):
        return xs[0]


class Trap:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    rows = {0: Dim("rows")}

    def export(name, module, arguments, shapes=None, keywords=None):
        with (folder / name).open("wb") as file:
            torch.export.save(torch.export.export(module, arguments, keywords, dynamic_shapes=shapes), file)

    export("net.pt2", NET, (X,), [rows])
    export("fixed.pt", NET, (X,))
    export("half.pt2", HALF, (X.bfloat16(),), [rows])
    export("named.pt2", Named(), (X, 3), [rows, None, rows], {"attentionMask": X.clone()})
    export("pair.pt2", Pair(), (X.clone(),), [{0: Dim("few", max=8)}])
    export("joined.pt2", Centre(), (X,), [rows])
    torch.jit.trace(NET, X).save(folder / "traced.pt")
    torch.jit.trace(LOOKUP, torch.tensor([1])).save(folder / "lookup.pt")
    torch.jit.freeze(torch.jit.trace(PICTURES, torch.ones(1, 3, 2, 2))).save(folder / "pictures.pt")
    torch.jit.script(Scripted()).save(folder / "scripted.pt")
    torch.jit.script(Listed()).save(folder / "listed.pt")
    weights = {**NET.state_dict(), "trap": Trap(folder / "unpickled")}
    torch.save(weights, folder / "weights.pth")
    torch.save(weights, folder / "legacy.pt", _use_new_zipfile_serialization=False)
    files = {
        "joined.toml": "max_batch_size = 4\nmax_wait_ms = 60000",
        "rigid.pt2": (folder / "fixed.pt").read_bytes(),
        "rigid.toml": "max_batch_size = 4",
    }
    return write_files(folder, files)


@pytest.fixture(scope="module")
def server(folder):
    """The models that load. One that fails is tried again and again, and each try imports PyTorch."""
    failing = ("listed", "weights", "legacy", "rigid")
    with serve(*(file for file in folder.glob("*.pt*") if file.stem not in failing)) as server:
        yield server


def infer(server, model, parameters=None, **arrays):
    inputs = []
    for name, array in arrays.items():
        datatype = "BF16" if array.dtype == ml_dtypes.bfloat16 else tritonclient.utils.np_to_triton_dtype(array.dtype)
        inputs.append(tritonclient.grpc.InferInput(name, array.shape, datatype).set_data_from_numpy(array))
    with contextlib.closing(tritonclient.grpc.InferenceServerClient(server.grpc)) as client:
        result = client.infer(model, inputs, parameters=parameters)
    return {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}


def assert_equal(served, **direct):
    assert served.keys() == direct.keys()
    for name, tensor in direct.items():
        torch.testing.assert_close(torch.tensor(served[name]), tensor.detach())


def test_an_exported_program_declares_its_datatypes_and_free_axes(server):
    metadata = server.get("/v2/models/net").json
    assert metadata["inputs"] == [{"name": "input", "datatype": "FP32", "shape": [-1, 3]}]
    assert metadata["outputs"] == [{"name": "output", "datatype": "FP32", "shape": [-1, 2]}]


@pytest.mark.parametrize(("model", "rows"), [("net", 1), ("net", 5), ("fixed", 5), ("traced", 1), ("traced", 5)])
def test_a_file_answers_as_its_module_does(server, model, rows):
    assert_equal(infer(server, model, input=X[:rows].numpy()), output=NET(X[:rows]))
    assert_equal({"y": server.predict(model, X[:rows].tolist()).json["predictions"]}, y=NET(X[:rows]))


def test_arguments_keep_their_names_and_nested_results_are_named_by_their_keys(server):
    mask = (X[:3] > 0).float()
    direct = Named()(X[:3], 3, attentionMask=mask)
    served = infer(server, "named", X=X[:3].numpy(), attentionMask=mask.numpy())
    assert_equal(served, total=direct["total"], parts_0=direct["parts"][0], parts_1=direct["parts"][1])


def test_a_tuple_is_numbered_and_a_program_may_change_its_input(server):
    assert_equal(infer(server, "pair", x=X.numpy()), output_0=X + 1, output_1=(X + 1).sum())


def test_bfloat16_travels_as_bytes_or_as_json(server):
    direct = HALF(X.bfloat16()).float()
    served = infer(server, "half", input=X.numpy().astype(ml_dtypes.bfloat16))
    assert_equal({"y": served["output"].astype(np.float32)}, y=direct)
    assert_equal({"y": server.predict("half", X.tolist()).json["predictions"]}, y=direct)


def test_callers_share_a_call_where_max_batch_size_is_set(server):
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda row: server.predict("joined", [row]).json["predictions"][0], X[:4].tolist()))
    assert_equal({"y": rows}, y=Centre()(X[:4]))


def test_torchscript_takes_whole_numbers_as_floats_or_as_indices_as_it_needs(server):
    assert_equal({"y": server.predict("traced", [[1, 2, 3]]).json["predictions"]}, y=NET(torch.tensor([[1.0, 2, 3]])))
    assert_equal({"y": server.predict("lookup", [4, 0]).json["predictions"]}, y=LOOKUP(torch.tensor([4, 0])))
    picture = torch.arange(12).reshape(1, 3, 2, 2)
    for given in picture, picture.double():
        assert_equal(infer(server, "pictures", input=given.numpy()), output=PICTURES(picture.float()))


def test_a_scripted_module_has_options_optional_inputs_and_named_results(server):
    assert_equal(infer(server, "scripted", x=X.numpy()), **Scripted()(X, None)._asdict())
    served = infer(server, "scripted", {"scale": 0.5, "flip": True}, x=X.numpy(), bias=X[0].numpy())
    assert_equal(served, **Scripted()(X, X[0], 0.5, True)._asdict())


def test_a_scripted_module_that_raises_gives_its_cause_but_not_its_source(server):
    reply = server.predict("scripted", [[1.0]], parameters={"mode": "other"})
    assert reply.status == 500
    assert "no such mode" in reply.error
    assert "def forward" not in reply.error


@pytest.mark.parametrize(
    ("model", "instances"),
    [
        ("net", [[1, 2]]),
        ("net", [1, 2, 3]),
        ("fixed", [[1, 2, 3]]),
        ("pair", [[1, 2, 3]] * 9),
        ("traced", [[1.5, 2]]),
        ("traced", [[1, 2]]),
        ("traced", [["a", "b", "c"]]),
        ("lookup", [5]),
        ("lookup", [0.5]),
        ("pictures", [[1.5]]),
        ("pictures", np.ones((1, 2, 2, 2)).tolist()),
        ("pictures", np.ones((1, 3, 1, 1)).tolist()),
        ("scripted", [1.5]),
        ("scripted", [{"x": [1.5, 2], "bias": [1.5, 2, 3]}]),
    ],
)
def test_an_input_that_does_not_fit_is_a_400(server, model, instances):
    reply = server.predict(model, instances)
    assert reply.status == 400, reply.body


def test_axes_that_must_be_equal_and_are_not_are_refused(server):
    with pytest.raises(tritonclient.utils.InferenceServerException, match=r"INVALID_ARGUMENT.*refused its inputs"):
        infer(server, "named", X=X.numpy(), attentionMask=X[:2].numpy())


@pytest.mark.parametrize(
    ("file", "device", "cause"),
    [
        ("weights.pth", None, "load it in a model.py, or save it again with torch.export.save"),
        ("legacy.pt", None, "load it in a model.py, or save it again with torch.export.save"),
        ("listed.pt", None, "argument 'xs' is a List[Tensor]; serve it from a model.py"),
        ("rigid.pt2", None, "max_batch_size needs a first axis of any size"),
        ("net.pt2", "cuda", "can see 0 NVIDIA GPUs"),
    ],
)
def test_a_file_that_cannot_be_served_fails_with_advice_and_is_never_unpickled(
    folder, file, device, cause, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(inferry.Error) as caught, inferry.Server(folder / file, device=device):
        pass
    assert cause in str(caught.value)
    assert not (folder / "unpickled").exists()


@pytest.mark.parametrize("training", [False, True])
def test_a_program_exported_in_training_mode_is_warned_of(tmp_path, training):
    torch.export.save(torch.export.export(nn.Dropout().train(training), (X,)), tmp_path / "drop.pt2")
    with serve(tmp_path) as server:
        assert ("drop was exported in training mode" in server.output) == training


def test_a_python_model_takes_and_returns_torch_tensors(tmp_path):
    source = """
        from typing import Annotated
        import inferry, torch

        @inferry.batched
        def predict(x: Annotated[torch.Tensor, inferry.Tensor(shape=(-1, 2))]) -> torch.Tensor:
            return x.mul_(2).requires_grad_()
    """
    with serve(write_files(tmp_path, {"double.py": source})) as server:
        assert server.predict("double", [[1.5, 2]]).json == {"predictions": [[3, 4]]}
        assert server.predict("double", [[0.1, 0]]).json["predictions"][0][0] == float(np.float32(0.2))
        tensor = {"name": "x", "datatype": "BF16", "shape": [1, 2], "data": [1.5, 2]}
        [output] = server.post("/v2/models/double/infer", {"inputs": [tensor]}).json["outputs"]
        assert (output["datatype"], output["data"]) == ("BF16", [3, 4])
        assert "expected numbers" in server.predict("double", [["a", "b"]]).error
