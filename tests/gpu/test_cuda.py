"""Models on a CUDA GPU, beside the same models on the CPU. Nothing is downloaded. Without a GPU, every test fails."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
from support import text_models
from support.server import serve, wait_for, write_files

pytestmark = pytest.mark.timeout(900)

DEVICES = {"cpu": "cpu", "gpu": "cuda:0"}
GB = 2**30
ALLOCATOR = f"""
import torch
import inferry

class Allocator(inferry.Model):
    def load(self):
        self.weights = torch.ones({GB}, dtype=torch.uint8, device=self.device)

    @inferry.batched(max_size=8)
    def predict(self, size: list[int]) -> list[int]:
        return [int(torch.ones(each, dtype=torch.uint8, device=self.device).sum()) for each in size]
"""


def save_program(folder):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 4)).eval()
    program = torch.export.export(net, (torch.ones(2, 16),), dynamic_shapes=({0: torch.export.Dim("rows")},))
    torch.export.save(program, folder / "model.pt2")


def save_graph(folder):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        net (float[rows, 16] x) => (float[rows, 4] y) { product = MatMul(x, weights)  y = Tanh(product) }
    """)
    weights = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32) / 4
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    onnx.save(model, folder / "model.onnx")


MODELS = {
    "torch": save_program,
    "onnx": save_graph,
    "embed": text_models.sentence_model,
    "chat": text_models.chat_model,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Serves each model as NAME-cpu and as NAME-gpu."""
    root = tmp_path_factory.mktemp("models")
    for name, save in MODELS.items():
        for suffix, device in DEVICES.items():
            write_files(folder := root / f"{name}-{suffix}", {"inferry.toml": f'device = "{device}"'})
            save(folder)
    with serve(root) as server:
        yield server


@pytest.fixture
def allocator(tmp_path):
    write_files(tmp_path, {"allocator/model.py": ALLOCATOR, "allocator/inferry.toml": f'device = "{DEVICES["gpu"]}"'})
    with serve(tmp_path, "--model-control-mode=explicit", "--load-model=allocator") as server:
        yield server


def predictions(server, model, instances, **more):
    reply = server.predict(model, instances, **more)
    assert reply.status == 200, reply.body
    return reply.json["predictions"]


@pytest.mark.parametrize("model", ["torch", "onnx", "embed"])
def test_a_model_agrees_with_the_cpu(server, model):
    texts = ["the cat sat on the mat", "a dog", "this is the example ."]
    rows = texts if model == "embed" else np.random.default_rng(1).normal(size=(32, 16)).tolist()
    on_cpu, on_gpu = (predictions(server, f"{model}-{suffix}", rows) for suffix in DEVICES)
    # ONNX Runtime multiplies in TensorFloat-32, which has 10 bits of mantissa.
    np.testing.assert_allclose(on_gpu, on_cpu, atol=5e-3 if model == "onnx" else 1e-4)


def test_generation_agrees_with_the_cpu_alone_and_in_a_batch(server):
    def generate(model, prompt):
        return predictions(server, model, [prompt], parameters={"max_tokens": 12})

    prompts = [" ".join(text_models.WORDS[:count]) for count in range(1, 9)]
    expected = [generate("chat-cpu", prompt) for prompt in prompts]
    assert [generate("chat-gpu", prompt) for prompt in prompts] == expected
    with ThreadPoolExecutor(len(prompts)) as pool:
        assert list(pool.map(lambda prompt: generate("chat-gpu", prompt), prompts)) == expected
    assert "without continuous batching" not in server.output


def test_running_out_of_memory_fails_one_request_and_the_worker_goes_on(allocator):
    [worker], (_, total) = allocator.workers(), torch.cuda.mem_get_info()
    sizes = [1, 2, 3, 2 * total, 5, 6, 7, 8]
    with ThreadPoolExecutor(len(sizes)) as pool:
        replies = list(pool.map(lambda size: allocator.predict("allocator", [size]), sizes))
    assert [reply.status for reply in replies] == [500 if size > total else 200 for size in sizes]
    assert "out of memory" in allocator.output
    assert predictions(allocator, "allocator", [GB // 16]) == [GB // 16]
    assert allocator.workers() == [worker]


def test_unloading_frees_the_memory(allocator):
    free, _ = torch.cuda.mem_get_info()
    assert allocator.post("/v2/repository/models/allocator/unload", {}).status == 200
    wait_for(lambda: torch.cuda.mem_get_info()[0] >= free + GB, "the weights to be freed")
