"""The clients that people already have, unmodified, against a real server."""

import asyncio
import contextlib
import inspect

import grpc
import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.grpc.aio
import tritonclient.http
import tritonclient.http.aio
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from support.net import MODELS, channel, failure, model
from support.server import FRONTS, serve, write_files
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import inferry

ARRAYS = {
    "BOOL": np.array([[True, False]]),
    **{
        np_to_triton_dtype(kind): np.array([[np.iinfo(kind).min, 1], [0, np.iinfo(kind).max]], kind)
        for kind in (np.uint8, np.uint16, np.uint32, np.uint64, np.int8, np.int16, np.int32, np.int64)
    },
    **{
        np_to_triton_dtype(kind): np.array([0.96, np.finfo(kind).max, np.finfo(kind).smallest_subnormal, -0.0], kind)
        for kind in (np.float16, np.float32, np.float64)
    },
    "BYTES": np.array([["naïve 日本語 🙂".encode(), b""], [b"ends in NUL\0", b'\0"null\\']], object),
    "not finite": np.array([np.nan, np.inf, -np.inf, 555557.5], np.float32),
    "not finite FP16": np.array([np.nan, -np.inf], np.float16),
    "[0]": np.zeros(0, np.float32),
    "[2,0]": np.zeros((2, 0), np.int64),
    "no strings": np.zeros((0, 3), object),
    "rank 5": np.arange(48, dtype=np.int16).reshape(2, 1, 4, 3, 2),
}
BINARY_ARRAYS = {
    "BF16": np.array([1.5, -3e38, np.inf], ml_dtypes.bfloat16),
    "not UTF-8": np.array([b"\xff\xfe\0", b"\0"], object),
    "shared memory": np.random.default_rng(0).random((3, 224, 224), np.float32),
    "beyond the windows": np.arange(3_000_000, dtype=np.int32),
    "long strings": np.array([b"a" * 100_000, b"", b"b" * 50_000], object),
}
CONTENTS = {"BOOL": "bool", "INT64": "int64", "UINT64": "uint64", "FP32": "fp32", "FP64": "fp64", "BYTES": "bytes"}
CONTENTS |= {f"{kind.upper()}{bits}": kind for kind in ("int", "uint") for bits in (8, 16, 32)}
APIS = {
    "http": tritonclient.http,
    "http.aio": tritonclient.http.aio,
    "grpc": tritonclient.grpc,
    "grpc.aio": tritonclient.grpc.aio,
}
only_http = pytest.mark.parametrize("client", ["http", "http.aio", "http asgi", "http.aio asgi"], indirect=True)


class Client:
    """Any of the four, called the same way."""

    def __init__(self, kind, server, runner):
        self.api, self.is_http, self._runner = APIS[kind], kind.startswith("http"), runner
        address = server.http if self.is_http else server.grpc

        async def connect():
            return self.api.InferenceServerClient(address)

        self._client = runner.run(connect()) if kind.endswith("aio") else self.api.InferenceServerClient(address)

    def __getattr__(self, name):
        def call(*arguments, **keywords):
            result = getattr(self._client, name)(*arguments, **keywords)
            return self._runner.run(result) if inspect.iscoroutine(result) else result

        return call

    def metadata(self, method, *arguments):
        return getattr(self, method)(*arguments, **({} if self.is_http else {"as_json": True}))

    def input(self, name, array, **keywords):
        made = self.api.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
        return made.set_data_from_numpy(array, **keywords)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("models"), MODELS)
    with serve(folder) as listener, serve(folder, front="asgi") as asgi:
        yield {"listener": listener, "asgi": asgi}


@pytest.fixture(params=FRONTS)
def server(request, servers):
    return servers[request.param]


@pytest.fixture(scope="module", params=[*APIS, "http asgi", "http.aio asgi"])
def client(request, servers):
    kind, _, front = request.param.partition(" ")
    with asyncio.Runner() as runner, contextlib.closing(Client(kind, servers[front or "listener"], runner)) as client:
        yield client


@pytest.fixture
def calls(servers):
    with channel(servers["listener"].grpc) as opened:
        yield opened


def assert_same(got, sent):
    assert (got.dtype, got.shape) == (sent.dtype, sent.shape)
    if sent.dtype == object:
        assert [each.encode() if isinstance(each, str) else each for each in got.flat] == list(sent.flat)
    else:
        assert got.tobytes() == sent.tobytes()


def test_probes_tell_what_is_ready(client):
    assert (client.is_server_live(), client.is_server_ready()) == (True, True)
    asked = [("scale", ""), ("scale", "1"), ("scale", "2"), ("absent", "")]
    assert [client.is_model_ready(*each) for each in asked] == [True, True, False, False]


def test_metadata_describes_the_server_and_each_signature(client):
    about = client.metadata("get_server_metadata")
    assert (about["name"], about["version"]) == ("inferry", inferry.__version__)
    assert "binary_tensor_data" in about["extensions"]
    for name, fields in {
        "scale": [("x", "FP32", [-1, 2]), ("output", "FP32", [-1, 2])],
        "words": [("text", "BYTES", [-1]), ("count", "INT64", [-1]), ("loud", "BYTES", [-1]), ("size", "INT64", [-1])],
    }.items():
        about = client.metadata("get_model_metadata", name)
        assert (about["name"], about["versions"], about["platform"]) == (name, ["1"], "python")
        found = about["inputs"] + about["outputs"]
        assert [(each["name"], each["datatype"], list(map(int, each["shape"]))) for each in found] == fields


@pytest.mark.parametrize("name", ARRAYS | BINARY_ARRAYS)
def test_a_binary_tensor_comes_back_whole(client, name):
    array = (ARRAYS | BINARY_ARRAYS)[name]
    assert_same(client.infer("echo", [client.input("x", array)]).as_numpy("output"), array)


@only_http
@pytest.mark.parametrize("name", ARRAYS)
def test_a_json_tensor_comes_back_whole(client, name):
    outputs = [client.api.InferRequestedOutput("output", binary_data=False)]
    result = client.infer("echo", [client.input("x", ARRAYS[name], binary_data=False)], outputs=outputs)
    assert "data" in result.get_output("output")
    assert_same(result.as_numpy("output"), ARRAYS[name])


@only_http
def test_json_and_binary_tensors_mix_in_one_request(client):
    inputs = [client.input("count", np.array([2]), binary_data=False), client.input("text", np.array(["é"], object))]
    outputs = [client.api.InferRequestedOutput(name, binary_data=name == "size") for name in ("size", "loud")]
    result = client.infer("words", inputs, outputs=outputs)
    assert (result.get_output("loud")["data"], result.as_numpy("size").tolist()) == (["ÉÉ"], [1])
    assert "data" not in result.get_output("size")


@pytest.mark.parametrize("name", [name for name in ARRAYS if "FP16" not in name])
def test_typed_contents_come_back_as_raw_ones(calls, name):
    array = ARRAYS[name]
    datatype = np_to_triton_dtype(array.dtype)
    contents = {f"{CONTENTS[datatype]}_contents": array.ravel().tolist()}
    inputs = [{"name": "x", "datatype": datatype, "shape": array.shape, "contents": contents}]
    stub = service_pb2_grpc.GRPCInferenceServiceStub(calls)
    response = stub.ModelInfer(service_pb2.ModelInferRequest(model_name="echo", inputs=inputs))
    assert_same(tritonclient.grpc.InferResult(response).as_numpy("output"), array)


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
@pytest.mark.parametrize("name", ["INT8", "shared memory", "long strings"])
def test_compression_changes_no_answer(client, algorithm, name):
    array = (ARRAYS | BINARY_ARRAYS)[name]
    ways = ("request_", "response_") if client.is_http else ("",)
    keywords = {f"{way}compression_algorithm": algorithm for way in ways}
    assert_same(client.infer("echo", [client.input("x", array)], **keywords).as_numpy("output"), array)


@pytest.mark.parametrize(
    ("accepted", "used"),
    [("gzip, deflate, br", "gzip"), ("gzip;q=0.5, deflate", "deflate"), ("br", None), ("gzip;q=0", None)],
)
def test_an_answer_is_compressed_as_the_caller_prefers(server, accepted, used):
    body = {"inputs": [{"name": "x", "datatype": "INT8", "shape": [1], "data": [1]}]}
    reply = server.post("/v2/models/echo/infer", body, {"Accept-Encoding": accepted})
    assert (reply.status, reply.headers["content-encoding"]) == (200, used)


def test_an_answer_is_that_of_calling_the_model_with_the_same_options(client):
    x = np.random.default_rng(1).random((1000, 2), np.float32)
    controls = {"model_version": "1", "request_id": "é-1", "priority": 1, "timeout": 60_000_000}
    result = client.infer("scale", [client.input("x", x)], parameters={"factor": 0.3}, **controls)
    assert_same(result.as_numpy("output"), model("scale")(x, factor=0.3))
    about = result.get_response() if client.is_http else result.get_response(as_json=True)
    assert (about["model_name"], about["model_version"], about["id"]) == ("scale", "1", "é-1")


def test_only_the_outputs_asked_for_come(client):
    inputs = [client.input("text", np.array([["a"], ["né"]], object)), client.input("count", np.array([[1], [2]]))]
    result = client.infer("words", inputs, outputs=[client.api.InferRequestedOutput("size")])
    assert (result.as_numpy("size").tolist(), result.as_numpy("loud")) == ([1, 2], None)


def test_errors_have_the_status_and_the_words_that_programs_match(client):
    for name, statuses, words in (
        ("absent", ("404", "StatusCode.NOT_FOUND"), "Request for unknown model: 'absent' is not found"),
        ("scale", ("400", "StatusCode.INVALID_ARGUMENT"), "unexpected shape for input 'x'"),
    ):
        with pytest.raises(InferenceServerException) as caught:
            client.infer(name, [client.input("x", np.zeros((1, 3), np.float32))])
        assert caught.value.status() == statuses[not client.is_http]
        assert caught.value.message().startswith(words)


@pytest.mark.parametrize(
    ("server", "kind"), [("listener", "http.aio"), ("listener", "grpc.aio"), ("asgi", "http.aio")], indirect=["server"]
)
def test_large_requests_at_once_each_get_their_own_answer(server, kind):
    async def ask(client, x):
        inputs = [APIS[kind].InferInput("x", list(x.shape), "INT32").set_data_from_numpy(x)]
        assert_same((await client.infer("echo", inputs)).as_numpy("output"), x)

    async def main():
        async with APIS[kind].InferenceServerClient(getattr(server, kind[:4])) as client:
            await asyncio.gather(*(ask(client, np.full(3000 * number, number, np.int32)) for number in range(64)))

    asyncio.run(main())


def test_a_body_of_bare_bytes_is_the_one_input(server):
    x = np.arange(6, dtype=np.float32)
    reply = server.post("/v2/models/scale/infer", x.tobytes(), {"Inference-Header-Content-Length": "0"})
    size = int(reply.headers["inference-header-content-length"])
    result = tritonclient.http.InferResult.from_response_body(reply.body, header_length=size)
    assert_same(result.as_numpy("output"), x.reshape(3, 2) * 2)


def test_grpc_health_knows_the_server_and_each_model(calls):
    stub, ask = health_pb2_grpc.HealthStub(calls), health_pb2.HealthCheckRequest
    for service in ("", "inference.GRPCInferenceService", "scale"):
        assert stub.Check(ask(service=service)).status == health_pb2.HealthCheckResponse.SERVING
    assert failure(stub.Check, ask(service="absent")) == ("NOT_FOUND", "there is no service or model 'absent'")
    assert next(stub.Watch(ask(service="absent"))).status == health_pb2.HealthCheckResponse.SERVICE_UNKNOWN


def test_a_health_watch_sees_the_shutdown_and_does_not_hold_it_up(tmp_path):
    with serve(write_files(tmp_path, MODELS) / "echo.py") as server, grpc.insecure_channel(server.grpc) as calls:
        watch = health_pb2_grpc.HealthStub(calls).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        assert server.stop() == 0
        assert [each.status for each in watch] == [health_pb2.HealthCheckResponse.NOT_SERVING]


def test_reflection_gives_descriptors_that_agree_with_tritons(calls):
    database = ProtoReflectionDescriptorDatabase(calls)
    services = ["grpc.health.v1.Health", "grpc.reflection.v1.ServerReflection", "inference.GRPCInferenceService"]
    assert list(database.get_services()) == [*services, "inferry.admin.v1.Admin", "inferry.jobs.v1.Jobs"]
    pool = DescriptorPool(database)
    ours = [pool.FindServiceByName(name) for name in services][-1]

    def fields(message):
        return frozenset((f.name, f.number, f.type, f.message_type and fields(f.message_type)) for f in message.fields)

    for method in ours.methods:
        theirs = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods_by_name[method.name]
        assert fields(method.input_type) == fields(theirs.input_type)
        assert fields(method.output_type) >= fields(theirs.output_type)
    with pytest.raises(KeyError):
        pool.FindMessageTypeByName("no.Such")
