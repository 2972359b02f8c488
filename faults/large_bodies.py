"""One large request at a time, in each form that is costly to convert, beside probes and another model's requests."""

import base64
import json
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import grpc
import msgspec
import numpy as np
from support.server import REPOSITORY, serve, write_files

from faults.harness import MB, Result
from inferry.compat.graphpipe import codec
from inferry.core.tensors import MAX_BYTES_ELEMENTS, RawTensor, join_strings
from inferry.wire.json import MAX_VALUES
from inferry.wire.protobuf import message_class

_MAX_WAIT_MS = 250
_MODELS = {
    "other.py": "def predict(x: int) -> int:\n    return x",
    "echo.py": "import numpy as np\ndef predict(x: np.ndarray) -> np.ndarray:\n    return x",
    "table.py": "import pandas as pd\ndef predict(table: pd.DataFrame) -> pd.DataFrame:\n    return table",
    "count.py": "import inferry\n@inferry.batched(max_size=2**30)\n"
    "def predict(x: list[int]) -> list[int]:\n    return x",
    "audio.py": "import inferry\ndef predict(x: inferry.Audio) -> int:\n    return len(x.data)",
}
_Request, _Response = (message_class(f"inference.ModelInfer{kind}") for kind in ("Request", "Response"))


async def large_bodies(random, megabytes=250):
    """Each body has that size, or the most values that a request may have."""
    result, waits = Result(f"bodies and responses of up to {megabytes} MB, in {len(_FORMS)} forms"), {}
    generator = np.random.default_rng(random.getrandbits(32))
    with tempfile.TemporaryDirectory() as scratch:
        settings = {name.replace(".py", ".toml"): "timeout_s = 600" for name in _MODELS}
        with serve(write_files(Path(scratch), _MODELS | settings)) as server:
            for form in _FORMS:
                command = [sys.executable, "-m", "faults.bystander", server.http, "other"]
                with subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=REPOSITORY
                ) as bystander:
                    bystander.stdout.readline()
                    is_right = form(server, generator, megabytes * MB)
                    waits[form.__name__.strip("_").replace("_", " ")] = [*map(int, bystander.communicate()[0].split())]
                result.sent, result.answered, result.wrong = (
                    result.sent + 1,
                    result.answered + 1,
                    result.wrong + (not is_right),
                )
                result.expect(bystander.returncode == 0, "an answer for every probe and every other request")
    for index, kind in enumerate(("probe", "call of another model")):
        name = max(waits, key=lambda name, index=index: waits[name][index])
        wait = waits[name][index]
        result.measure(f"slowest {kind} {wait} ms, beside {name}", wait < _MAX_WAIT_MS, f"under {_MAX_WAIT_MS} ms")
    return [result]


def _post(server, path, body, headers=None):
    reply = server.post(path, body if isinstance(body, bytes) else msgspec.json.encode(body), headers)
    assert reply.status == 200, reply.body[:500]
    return reply.body


def _infer_over_grpc(server, request):
    with grpc.insecure_channel(server.grpc, [("grpc.max_receive_message_length", -1)]) as channel:
        return _Response.FromString(
            channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(request.SerializeToString())
        )


def _numbers(generator, size):
    return generator.random(min(size // 20, MAX_VALUES - 100)).tolist()


def _strings(generator, size):
    count = min(size // 20, MAX_BYTES_ELEMENTS)
    return [b"%d" % each * (size // count // 8 - 1) for each in generator.integers(10**7, 10**8, count).tolist()]


def _json_with_a_null(server, generator, size):
    numbers = [*_numbers(generator, size), None]
    body = {"inputs": [{"name": "x", "datatype": "FP64", "shape": [len(numbers)], "data": numbers}]}
    *got, last = json.loads(_post(server, "/v2/models/echo/infer", body))["outputs"][0]["data"]
    return got == numbers[:-1] and last != last


def _rows_of_json(server, generator, size):
    numbers = generator.integers(0, 1000, min(size // 40, MAX_BYTES_ELEMENTS)).tolist()
    rows = [{"id": number, "name": f"name {number}", "gap": number or None} for number in numbers]
    return msgspec.json.decode(_post(server, "/v1/models/table:predict", {"instances": rows}))["predictions"] == rows


def _csv(server, generator, size):
    cells = generator.integers(10**6, 10**7, (min(size // 80, MAX_BYTES_ELEMENTS - 1), 8)).tolist()
    text = "a,b,c,d,e,f,g,h\n" + "".join("x{},x{},x{},x{},{},{},{},{}\n".format(*row) for row in cells)
    rows = msgspec.json.decode(_post(server, "/v1/models/table:predict", text.encode()))["predictions"]
    return [[row["a"], row["h"]] for row in rows] == [[f"x{row[0]}", row[7]] for row in cells]


def _generate(server, generator, size):
    numbers = _numbers(generator, size)
    return msgspec.json.decode(_post(server, "/v2/models/echo/generate", {"x": numbers}))["output"] == numbers


def _binary_strings(server, generator, size):
    data = join_strings(strings := _strings(generator, size))
    tensor = {"name": "x", "datatype": "BYTES", "shape": [len(strings)], "parameters": {"binary_data_size": len(data)}}
    header = msgspec.json.encode({"inputs": [tensor], "parameters": {"binary_data_output": True}})
    headers = {"Inference-Header-Content-Length": len(header)}
    return _post(server, "/v2/models/echo/infer", header + data, headers).endswith(data)


def _grpc_strings(server, generator, size):
    strings = _strings(generator, size)
    tensor = {"name": "x", "datatype": "BYTES", "shape": [len(strings)], "contents": {"bytes_contents": strings}}
    return _infer_over_grpc(server, _Request(model_name="echo", inputs=[tensor])).raw_output_contents == [
        join_strings(strings)
    ]


def _grpc_numbers_to_convert(server, generator, size):
    numbers = generator.integers(0, 1000, min(size // 8, MAX_VALUES), np.int32)
    tensor = {"name": "x", "datatype": "INT32", "shape": [len(numbers)]}
    request = _Request(model_name="count", inputs=[tensor], raw_input_contents=[numbers.tobytes()])
    return _infer_over_grpc(server, request).raw_output_contents == [numbers.astype(np.int64).tobytes()]


def _graphpipe_strings(server, generator, size):
    strings = _strings(generator, size * 3 // 4)
    request = codec.InferRequest([RawTensor("BYTES", (len(strings),), strings)], [], [], "")
    [tensor], _ = codec.decode_response(_post(server, "/graphpipe/echo", b"".join(codec.encode_request(request))))
    return tensor.data == strings


def _base64_audio(server, generator, size):
    file = b"RIFF" + struct.pack("<I", size) + b"WAVE" + generator.bytes(size * 3 // 4)
    reply = _post(server, "/v1/models/audio:predict", {"instances": [base64.b64encode(file).decode()]})
    return json.loads(reply)["predictions"] == [len(file)]


_FORMS = (
    *(_json_with_a_null, _rows_of_json, _csv, _generate, _binary_strings),
    *(_grpc_strings, _grpc_numbers_to_convert, _graphpipe_strings, _base64_audio),
)
