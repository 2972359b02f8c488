"""What a model hands to the server: buffers that it reuses, and values of other types than the API declares."""

import json
import queue

import pytest
import tritonclient.grpc
import tritonclient.http
from support.triton_site import DECOUPLED, WORDS, ensemble, fails, said, triton_site, words

from inferry.triton import pb_utils

HEAD = """
import asyncio

import numpy as np
import triton_python_backend_utils as pb

import inferry

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL
BUFFER = np.full((1, 1), b"", object)
KEPT = pb.Tensor("OUT", BUFFER)

def word(request):
    return request.inputs()[0].as_numpy().item()

def filled(request, name="OUT"):
    BUFFER[0, 0] = word(request)
    return pb.Tensor(name, BUFFER)

def response(text):
    return pb.InferenceResponse([pb.Tensor("OUT", np.array([[text]], object))])

def call(tensor=None, **more):
    inputs = [tensor or pb.Tensor(b"WORD", np.array([[b"called"]], object))]
    return pb.InferenceRequest(**{"model_name": b"echo", "requested_output_names": [b"OUT"], "inputs": inputs, **more})

def out(response):
    return response.error().message() if response.has_error() else response.output_tensors()[0].as_numpy().item()

class TritonPythonModel:
"""
THREE_AT_ONCE = "dynamic_batching { preferred_batch_size: 3 max_queue_delay_microseconds: 50000000 }"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    flags = r"--http-header-forward-pattern=(?-i)^My\pP|^x[[:punct:]]y$|^timeout$"
    with triton_site(tmp_path_factory.mktemp("models"), flags) as site:
        site.model("echo").write().load()
        site.model("parts").write(DECOUPLED).load()
        yield site


def load(site, config, body):
    code = HEAD + "    async def execute(self, requests):\n" + "".join(f"        {line}\n" for line in body)
    return site.model().write(config, {"1/model.py": code}).load()


def three_in_a_stream(site, model):
    """The id and the text of each message, in the order of their arrival."""
    heard = queue.SimpleQueue()
    with tritonclient.grpc.InferenceServerClient(site.server.grpc) as client:
        client.start_stream(
            lambda result, error: heard.put("error" if error else (result.get_response().id, said(result)))
        )
        for text in "abc":
            client.async_stream_infer(model.name, words(text), request_id=text)
        return [heard.get(timeout=60) for _ in range(3)]


REUSES = {
    "each response in turn": ["answers = [pb.InferenceResponse([filled(each)]) for each in requests]"],
    "all tensors first": ["answers = [pb.InferenceResponse([each]) for each in list(map(filled, requests))]"],
    "one tensor for all": [
        "answers = []",
        "for each in requests:",
        "    BUFFER[0, 0] = word(each)",
        "    answers.append(pb.InferenceResponse([KEPT]))",
    ],
    "filled after its tensor is made": [
        "answers = []",
        "for each in requests:",
        "    tensor = pb.Tensor('OUT', BUFFER)",
        "    BUFFER[0, 0] = word(each)",
        "    answers.append(pb.InferenceResponse([tensor]))",
    ],
    "own buffers, filled last": [
        "answers = [response(b'') for _ in requests]",
        "for each, answer in zip(requests, answers):",
        "    answer.output_tensors()[0].as_numpy()[0, 0] = word(each)",
    ],
    "two calls that are made first and share an input": [
        "first, _ = (call(pb.Tensor('WORD', BUFFER)) for _ in range(2))",
        "answers = []",
        "for each in requests:",
        "    BUFFER[0, 0] = word(each)",
        "    answers.append(first.exec())",
    ],
    "the input of calls": [
        "calls = [call(filled(each, 'WORD')).async_exec() for each in requests]",
        "answers = await asyncio.gather(*calls)",
    ],
}


@pytest.mark.parametrize("decoupled", [False, True])
@pytest.mark.parametrize("reuse", REUSES)
def test_each_client_gets_its_own_answer_from_a_reused_buffer(site, reuse, decoupled):
    sending = ["for each, answer in zip(requests, answers):", "    each.get_response_sender().send(answer, FINAL)"]
    body = ["assert len(requests) == 3", *REUSES[reuse], *(sending if decoupled else ["return answers"])]
    model = load(site, (DECOUPLED if decoupled else WORDS) + THREE_AT_ONCE, body)
    assert sorted(three_in_a_stream(site, model)) == [("a", "a"), ("b", "b"), ("c", "c")]
    model.unload()


def test_an_error_keeps_its_place_among_the_answers_of_a_decoupled_batch(site):
    body = [
        "for each in requests:",
        "    failed = pb.InferenceResponse(error=pb.TritonError('no'))",
        "    each.get_response_sender().send(failed if word(each) == b'a' else response(word(each)), FINAL)",
    ]
    model = load(site, DECOUPLED + THREE_AT_ONCE, body)
    for _ in range(20):
        assert three_in_a_stream(site, model) == ["error", ("b", "b"), ("c", "c")]


@pytest.fixture(scope="module")
def evaluating(site):
    body = [
        "try:",
        "    result = eval(word(requests[0]))",
        "except Exception as error:",
        "    result = type(error).__name__",
        "return [response(result if isinstance(result, bytes) else str(result))]",
    ]
    return load(site, WORDS, body)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("out(call(request_id=b'r', model_version=np.int64(1), timeout=np.array([9999999])).exec())", "called"),
        ("out(call(model_name=np.str_('echo'), flags=np.uint8(0), parameters={np.str_('k'): 1}).exec())", "called"),
        (r"call(model_name=b'\xff').exec().has_error()", "True"),
        ("pb.is_model_ready(b'echo', b'1')", "True"),
        ("pb.TritonError(b'why').message()", "why"),
        ("pb.MetricFamily(b'n', b'd', pb.MetricFamily.GAUGE).Metric({b'k': b'v'}).set(np.float32(1))", "None"),
        ("inferry.model(b'echo', version=b'1', timeout=np.float32(60)).predict([['x']])['OUT'].item()", "x"),
        ("inferry.model('echo', priority=np.int8(0)).predict(**{np.str_('WORD'): [['x']]})['OUT'].item()", "x"),
        ("call(model_name=1).exec()", "TypeError"),
        ("call(request_id=None).exec()", "TypeError"),
        ("call(requested_output_names='OUT').exec()", "TypeError"),
        ("call(timeout=-1).exec()", "TypeError"),
        ("call(parameters={'k': [1]}).exec()", "TritonModelException"),
        ("pb.Tensor(1, BUFFER)", "TypeError"),
        ("pb.InferenceResponse(error=ValueError())", "TypeError"),
        ("pb.Logger.log('x', 2**63)", "TypeError"),
        ("pb.is_model_ready(None)", "TypeError"),
        ("pb.load_model('echo', files={1: b''})", "TypeError"),
        ("pb.unload_model(1)", "TypeError"),
        ("inferry.model(1)", "TypeError"),
        ("inferry.model('echo', timeout=float('nan'))", "ValueError"),
        ("list(inferry.model('echo').infer([['x']], id=1))", "TypeError"),
        ("list(inferry.model('echo').infer([['x']], outputs=[1]))", "TypeError"),
        ("list(inferry.model('echo').infer([['x']], parameters={1: 1}))", "TypeError"),
    ],
)
def test_a_value_is_taken_or_raises_in_the_model_and_the_worker_lives(evaluating, expression, expected):
    before = evaluating.ask("__import__('os').getpid()")
    assert evaluating.ask(expression) == expected
    assert evaluating.ask("__import__('os').getpid()") == before


def test_a_cancelled_iterator_ends_with_an_error(site, evaluating):
    stream = "call(pb.Tensor('WORD', np.array([['a,b']], object)), model_name='parts').exec(decoupled=True)"
    steps = "[out(next(it)), it.cancel(), [int(each.error().code()) for each in it]]"
    with site.model("parts").holding("b"):
        assert evaluating.ask(f"(lambda it: {steps})({stream})") == str(
            [b"a", None, [int(pb_utils.TritonError.CANCELLED)]]
        )
    assert evaluating.ask(f"(lambda it: [len(list(it)), it.cancel(), list(it)])({stream})") == "[3, None, []]"


def test_forwarded_headers_match_as_re2_and_keep_their_names(site):
    headers = {"My-Key": "1", "my-other": "2", "x_y": "3", "timeout": "soon"}
    result = site.http.infer("echo", words("parameters", module=tritonclient.http), headers=headers)
    assert json.loads(said(result)) == {"My-Key": "1", "x_y": "3", "timeout": "soon"}


@pytest.mark.parametrize("route", ["generate", "generate_stream"])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b'{"WORD": "a", "WORD": "b"}', b"expected it once"),
        (b'{"WORD": "a", "W\\u004fRD": "b", "k": NaN}', b"expected it once"),
        (b'{"parameters": {"WORD": "a", "WORD": "b"}}', b"expected it once"),
        (b'{"WORD": "a", "parameters": 3}', b"expected an object"),
        (b'{"WORD": "raise"}', b"cannot take that"),
    ],
)
def test_generate_gives_400_for_a_bad_body_and_for_a_models_error(site, route, body, message):
    reply = site.server.post(f"/v2/models/echo/{route}", body)
    assert (reply.status, message in reply.body) == (400, True)


def test_a_failure_on_generate_counts_as_the_models(site):
    model = site.model().write().load()
    assert site.server.post(f"/v2/models/{model.name}/generate", b'{"WORD": "raise"}').status == 400
    lines = site.server.get("/metrics").body.decode().splitlines()
    [line] = [each for each in lines if f'failure{{model="{model.name}"' in each and "BACKEND" in each]
    assert float(line.split()[-1]) == 1


def controls(*pairs):
    entry = 'control_input {{ name: "{}" control {{ kind: CONTROL_SEQUENCE_{} int32_false_true: [0, 1] }} }}'
    return WORDS + f"sequence_batching {{ {' '.join(entry.format(*pair) for pair in pairs)} }}"


@pytest.mark.parametrize(
    ("config", "message", "status"),
    [
        (WORDS + 'batch_input { target_name: "n" data_type: TYPE_FP32 source_input: "x" }', "source_input", "400"),
        (WORDS + 'batch_input { target_name: "n" data_type: TYPE_INT8 source_input: "WORD" }', "data_type", "400"),
        (WORDS + 'batch_output { target_name: "n" source_input: "WORD" }', "target_name", "400"),
        (WORDS + 'batch_output { target_name: ["OUT", "OUT"] source_input: "WORD" }', "each once", "400"),
        (WORDS.replace("dims: 1", "dims: [2, -1] reshape { shape: [1, -1, 2] }", 1), "between variable", "400"),
        (WORDS + "instance_group { kind: KIND_CPU gpus: 0 }", "cannot list gpus", "400"),
        (controls(("a", "START"), ("a", "END")), "more than one control", "500"),
        (controls(("a", "START"), ("b", "START")), "more than one tensor", "500"),
        (ensemble(("echo", "WORD", "OUT"), ("echo", "WORD", "SPARE")), "'SPARE' is not used", "500"),
    ],
)
def test_a_configuration_that_triton_refuses_fails_with_its_status(site, config, message, status):
    model = site.model().write(config)
    with fails(message, rf"\[{status}"):
        site.http.load_model(model.name)
