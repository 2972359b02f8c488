"""TorchScript in a Triton repository, and PyTorch's tensors in Triton's Python models."""

import io

import ml_dtypes
import numpy as np
import pytest
import torch
from support.triton_site import fails, tensors, triton_site
from torch import Tensor, nn

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

A, B = np.array([[5, 7]], np.float32), np.array([[1, 2]], np.float32)
DLPACK = """
import torch
import triton_python_backend_utils as pb_utils
from torch.utils.dlpack import from_dlpack, to_dlpack

class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        a, half = (pb_utils.get_input_tensor_by_name(request, name) for name in ("a", "half"))
        a, half = from_dlpack(a.to_dlpack()), torch.from_dlpack(half)
        return [pb_utils.InferenceResponse([
            pb_utils.Tensor.from_dlpack("capsule", to_dlpack(a.add_(1))),
            pb_utils.Tensor.from_dlpack("turned", a.repeat(2, 1).T.requires_grad_()),
            pb_utils.Tensor.from_dlpack("doubled", 2 * half),
        ])]
"""


class Pair(nn.Module):
    def forward(self, first: Tensor, second: Tensor):
        return first - second, first * second


class Keyed(nn.Module):
    def forward(self, given: dict[str, Tensor]):
        return {"product": given["a"] * given["b"], "less": given["a"] - given["b"]}


class Summing(nn.Module):
    def forward(self, x: Tensor, start: Tensor, before: Tensor):
        return x + before + start, x + before


def scripted(module):
    torch.jit.save(torch.jit.script(module), file := io.BytesIO())
    return {"1/model.pt": file.getvalue()}


def listed(role, names, data_type="FP32", dims=2):
    return "".join(f'{role} {{ name: "{name}" data_type: TYPE_{data_type} dims: {dims} }}\n' for name in names)


def config(inputs, outputs):
    return 'platform: "pytorch_libtorch" max_batch_size: 2\n' + listed("input", inputs) + listed("output", outputs)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with triton_site(tmp_path_factory.mktemp("models")) as site:
        yield site


@pytest.mark.parametrize(
    ("module", "inputs", "outputs"),
    [
        (Pair, {"INPUT__1": B, "INPUT__0": A}, {"OUTPUT__1": A * B, "OUTPUT__0": A - B}),
        (Pair, {"second": B, "first": A}, {"product__1": A * B}),
        (Pair, {"z": A, "y": B}, {"less": A - B, "product": A * B}),
        (Keyed, {"b": B, "a": A}, {"less": A - B, "product": A * B}),
    ],
    ids=["numbered", "by argument", "in order", "dict"],
)
def test_tensors_find_their_places_by_tritons_conventions(site, module, inputs, outputs):
    model = site.model().write(config(inputs, outputs), scripted(module())).load()
    result = model.infer(**inputs)
    assert [each.name for each in result.get_response().outputs] == list(outputs)
    for name, expected in outputs.items():
        np.testing.assert_array_equal(result.as_numpy(name), expected)
    assert (model.config["backend"], model.config["default_model_filename"]) == ("pytorch", "model.pt")


def test_controls_and_state_are_numbered_like_any_tensor(site):
    sequences = """
        sequence_batching {
          max_sequence_idle_microseconds: 3600000000
          control_input { name: "START__1" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 100] } }
          state { input_name: "STATE__2" output_name: "STATE__1" data_type: TYPE_FP32 dims: 2 }
        }
    """
    model = site.model().write(config(["X__0"], ["Y__0"]) + sequences, scripted(Summing())).load()
    for x, starts, expected in [(A, True, A + 100), (B, False, A + B)]:
        result = model.send(inputs=tensors({"X__0": x}), sequence_id=1, sequence_start=starts).result(60)
        np.testing.assert_array_equal(result.as_numpy("Y__0"), expected)


@pytest.mark.parametrize(
    ("text", "files", "message"),
    [
        (config("abc", "y"), None, r"forward takes \['first', 'second'\]"),
        (config("a", "y"), None, r"forward takes \['first', 'second'\]"),
        (config(["a__0", "b__0"], "y"), None, r"forward takes \['first', 'second'\]"),
        ('backend: "pytorch"', None, "its configuration must list them"),
        (config("ab", "y"), {"1/model.pt": b"weights"}, "the file is not TorchScript"),
    ],
    ids=["too many", "too few", "one place twice", "none", "file"],
)
def test_a_configuration_that_does_not_fit_fails_the_load(site, text, files, message):
    with fails(message):
        site.model().write(text, files or scripted(Pair())).load()


def test_tensors_pass_through_dlpack_both_ways(site):
    text = listed("input", "a", dims=[1, 2]) + listed("input", ["half"], "BF16") + listed("output", ["doubled"], "BF16")
    model = site.model().write(text + listed("output", ["capsule", "turned"], dims=[-1, 2]), {"1/model.py": DLPACK})
    result = model.load().infer(a=A, half=np.array([1.5, -3], ml_dtypes.bfloat16))
    assert (result.as_numpy("capsule").tolist(), result.as_numpy("turned").tolist()) == ([[6, 8]], [[6, 6], [8, 8]])
    assert result.as_numpy("doubled").tolist() == [3, -6]
