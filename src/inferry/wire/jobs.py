"""The codecs of the jobs API over HTTP and gRPC, for both the client and the server."""

from typing import Any, get_args

import msgspec
from msgspec.structs import replace

from inferry.core.errors import Error, InvalidInput
from inferry.core.failure import Failure
from inferry.core.jobs import JobState, JobStatus
from inferry.core.request import Request, Response
from inferry.core.tensors import Buffer
from inferry.wire import client_grpc, inference_grpc, instances, raw
from inferry.wire.json import decode as decode_json
from inferry.wire.protobuf import extract_field, field_header, message_class, parse

SERVICE = "inferry.jobs.v1.Jobs"
GetRequest = message_class("inferry.jobs.v1.GetJobRequest")
CancelRequest = message_class("inferry.jobs.v1.CancelJobRequest")
PurgeRequest = message_class("inferry.jobs.v1.PurgeJobRequest")
_PutRequest = message_class("inferry.jobs.v1.PutJobRequest")
_Job = message_class("inferry.jobs.v1.Job")
_REQUEST, _RESULT = 2, 3


class _InputsOnly(msgspec.Struct):
    """Finds the `inputs` key of a body without decoding its value."""

    inputs: msgspec.Raw = msgspec.Raw()


_INPUTS_ONLY = msgspec.json.Decoder(_InputsOnly)
_OBJECT = msgspec.json.Decoder(dict[str, Any])


def has_tensors(body: Buffer) -> bool:
    """Return whether a JSON body is in the format of the Open Inference Protocol."""
    try:
        return bool(_INPUTS_ONLY.decode(body).inputs)
    except (msgspec.DecodeError, RecursionError, UnicodeError):  # The body has NaN or a BOM, or is invalid.
        return "inputs" in decode_json(_OBJECT, body)


def to_json(model: str, status: JobStatus) -> bytes:
    message: dict[str, Any] = {"id": status.id, "model": model, "state": status.state}
    if (result := status.result) is not None:
        as_rows = status.form == "rows"
        message["result"] = msgspec.Raw(instances.encode_response(result)) if as_rows else _tensors(result)
    if status.failure is not None:
        message |= {"error": status.failure.message, "error_type": status.failure.error}
    return msgspec.json.encode(message)


def encode_put(model: str, version: str, id: str, request: Request) -> bytes:
    inner = client_grpc.encode_request(model, version, request, exact=True)
    return b"".join([_PutRequest(id=id).SerializeToString(), field_header(_REQUEST, len(inner)), inner])


def decode_put(data: Buffer) -> tuple[str, str, str, Request]:
    """Return the job's id, the model's name and version, and the request."""
    rest, requests = extract_field(data, _REQUEST)
    id = parse(_PutRequest, rest).id
    if len(requests) != 1:
        raise InvalidInput(f"expected one request, got {len(requests)}")
    return id, *inference_grpc.decode_request(requests[0])


def encode_job(status: JobStatus, *, exact: bool) -> list[Buffer]:
    cause = {} if status.failure is None else {"error": status.failure.message, "error_type": status.failure.error}
    parts: list[Buffer] = [_Job(id=status.id, state=status.state, **cause).SerializeToString()]
    if status.result is not None:
        result = inference_grpc.encode_response(status.result, exact)
        parts += [field_header(_RESULT, sum(map(len, result))), *result]
    return parts


def decode_job(data: Buffer, *, purged: bool = False) -> JobStatus:
    try:
        rest, results = extract_field(data, _RESULT)
        job = parse(_Job, rest)
    except Error as error:
        raise raw.malformed_response(error) from None
    if job.state not in get_args(JobState) or len(results) != (job.state == "done" and not purged):
        raise raw.malformed_response("a job's state and its result do not agree")
    result = client_grpc.decode_response(results[0]) if results else None
    failure = Failure(job.error_type, job.error) if job.state == "failed" else None
    return JobStatus(job.id, job.state, "tensors", result, failure)


def _tensors(response: Response) -> dict[str, Any]:
    """Format a result as `/infer` does, but as valid JSON: NaN is null, and non-text bytes are `{"b64": ...}`."""
    outputs = []
    for name, tensor in response.outputs.items():
        data = instances.json_values(replace(tensor, content=""))
        outputs.append({"name": name, "datatype": tensor.datatype, "shape": tensor.shape, "data": data})
    id_field = {"id": response.id} if response.id else {}
    return {"model_name": response.model, "model_version": response.version, **id_field, "outputs": outputs}
