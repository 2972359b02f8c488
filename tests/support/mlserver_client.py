"""Calls a server with MLServer's own codecs, and prints what each case gave. It runs in MLServer's environment."""

import datetime
import json
import sys
import urllib.error
import urllib.request

import grpc
import numpy as np
import pandas as pd
from mlserver.codecs import Base64Codec, DatetimeCodec, NumpyCodec, NumpyRequestCodec, PandasCodec, StringCodec
from mlserver.codecs.string import StringRequestCodec
from mlserver.grpc import converters, dataplane_pb2_grpc
from mlserver.types import InferenceRequest, InferenceResponse, Parameters, RequestInput, RequestOutput

ROWS = np.array([[5.1, 3.5, 1.4, 0.2], [6.9, 3.2, 5.7, 2.3]])
FLOWERS = pd.DataFrame(ROWS, columns=["sepal length", "sepal_width", "petal_length", "petal_width"])
PEOPLE = pd.DataFrame(
    {
        "age": [30, 60],
        "income": [40.5, np.nan],
        "score": np.array([0.25, 0.5], "float32"),
        "plan": pd.Series(["free", "pro"], dtype=object),  # The codec predates the string dtype.
        "active": [True, False],
    }
)
MOMENTS = [datetime.datetime(2025, 3, 1, 12), datetime.datetime(2025, 3, 4)]
CODECS = {"np": NumpyCodec, "str": StringCodec, "base64": Base64Codec, "datetime": DatetimeCodec}


def asking(request, *outputs, **parameters):
    request.outputs = [RequestOutput(name=name) for name in outputs] or None
    if parameters:
        given = request.parameters.model_dump(exclude_none=True) if request.parameters else {}
        request.parameters = Parameters(**given, **parameters)
    return request


def plain(rows, name="predict", datatype="FP64"):
    tensor = RequestInput(name=name, datatype=datatype, shape=list(rows.shape), data=rows.ravel().tolist())
    return InferenceRequest(inputs=[tensor])


def untyped(request):
    request.parameters = None
    for each in request.inputs:
        each.parameters = None
    return request


def cases(use_bytes):
    """Yield each case's name, its model, with any version after a slash, and its request."""

    def frame(table):
        table = table.fillna(0) if use_bytes else table  # The codec's null cannot be sent over gRPC.
        return PandasCodec.encode_request(table, use_bytes=use_bytes)

    def inputs(**by_name):
        encoded = [codec.encode_input(name, value, use_bytes=use_bytes) for name, (codec, value) in by_name.items()]
        return InferenceRequest(id="mine", inputs=encoded)

    for model in ("iris", "xgboost-classifier", "xgboost-booster", "lightgbm", "catboost", "mlflow-tensor"):
        yield "np", model, NumpyRequestCodec.encode_request(ROWS)
        yield "no content type", model, plain(ROWS)
        yield "too few columns", model, plain(ROWS[:, :3])
    yield "float32", "iris", plain(ROWS, datatype="FP32")
    yield "pd", "iris", frame(FLOWERS)
    yield "two outputs", "iris", asking(plain(ROWS), "predict", "predict_proba")
    yield "an unknown output", "iris", asking(plain(ROWS), "other")
    yield "an unknown parameter", "iris", asking(plain(ROWS), other=1)
    yield "probabilities", "xgboost-classifier", asking(plain(ROWS), "predict_proba")
    for version in ("v1.0", "v1.1", "v9"):
        yield "a version", f"iris/{version}", plain(ROWS)
    yield "an unknown model", "other", plain(ROWS)
    for model in ("churn", "mlflow-churn"):
        yield "pd", model, frame(PEOPLE)
        yield "columns in another order", model, frame(PEOPLE[PEOPLE.columns[::-1]])
        yield "an extra column", model, frame(PEOPLE.assign(id=[1, 2]))
        yield "a missing column", model, frame(PEOPLE.drop(columns="age"))
        yield "the settings' content types", model, untyped(frame(PEOPLE))
    yield "labels", "churn", asking(frame(PEOPLE), "predict")
    yield "str", "texts", StringRequestCodec.encode_request(["good", "bad"], use_bytes=use_bytes)
    visits = inputs(day=(DatetimeCodec, MOMENTS), visits=(NumpyCodec, np.array([3, 1])))
    yield "datetime", "weekdays", asking(visits, content_type="pd")
    tags = frame(pd.DataFrame({"x": [1.5], "tags": [["a", "b"]]}))
    yield "pd_json and params", "mlflow-scaler", asking(tags, factor=3)
    everything = inputs(
        numbers=(NumpyCodec, ROWS),
        words=(StringCodec, ["a", "ü"]),
        files=(Base64Codec, [b"\x00\xff", b"abc"]),
        moments=(DatetimeCodec, MOMENTS),
    )
    yield "every codec", "echo", asking(everything, "numbers", "words", "files", "moments", greeting="hello")
    yield "an InferenceError", "echo", inputs(refused=(StringCodec, ["a"]))
    yield "an exception", "echo", inputs(broken=(StringCodec, ["a"]))
    yield "decode_args", "doubler", inputs(values=(NumpyCodec, ROWS))
    yield "batching", "batched", inputs(values=(NumpyCodec, ROWS))
    text = RequestInput(name="words", datatype="BYTES", shape=[5], data=[b"hello" if use_bytes else "hello"])
    yield "a text's length as its shape", "echo", InferenceRequest(inputs=[text])


def over_http(address, model, request):
    path = f"http://{address}/v2/models/{model.replace('/', '/versions/')}/infer"
    headers = {"Content-Type": "application/json", "X-Team": "red"}
    try:
        with urllib.request.urlopen(urllib.request.Request(path, request.model_dump_json().encode(), headers)) as reply:
            return InferenceResponse.model_validate_json(reply.read())
    except urllib.error.HTTPError as error:
        return {400: "INVALID_ARGUMENT", 404: "NOT_FOUND", 500: "INTERNAL"}.get(error.code, error.code)


def over_grpc(address, model, request):
    name, _, version = model.partition("/")
    message = converters.ModelInferRequestConverter.from_types(request, name, version)
    with grpc.insecure_channel(address) as channel:
        try:
            reply = dataplane_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(
                message, metadata=[("x-team", "red")]
            )
        except grpc.RpcError as error:
            return error.code().name
    return converters.ModelInferResponseConverter.to_types(reply)


def described(response):
    """Return a response with each output decoded by the codec that it names."""
    if not isinstance(response, InferenceResponse):
        return response
    outputs = []
    for output in response.outputs:
        content_type = output.parameters and output.parameters.content_type
        codec = CODECS.get(content_type)
        if output.datatype == "BYTES" and codec is NumpyCodec:  # That codec takes bytes to be single characters.
            codec = StringCodec
        values = codec.decode_output(output) if codec else output.data.root
        values = np.ravel(values).tolist() if isinstance(values, np.ndarray) else values
        outputs.append([output.name, output.shape, output.datatype[:2], content_type, values])
    parameters = response.parameters.model_dump(exclude_none=True) if response.parameters else {}
    return [response.model_name, response.model_version or "1", parameters, outputs]


if __name__ == "__main__":
    outcomes = {}
    for protocol, call, address in (("HTTP", over_http, sys.argv[1]), ("gRPC", over_grpc, sys.argv[2])):
        for name, model, request in cases(use_bytes=protocol == "gRPC"):
            outcomes[f"{model}, {name}, {protocol}"] = described(call(address, model, request))
    print(json.dumps(outcomes, default=str))
