"""A server of Triton models in explicit mode, and a Python model that does what each request's word says."""

import concurrent.futures
import contextlib
import queue
import re
import uuid

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from support.managed import Tagged, managed
from support.server import wait_for, write_files

WORDS = """
backend: "python"
max_batch_size: 4
input { name: "WORD" data_type: TYPE_STRING dims: 1 }
output { name: "OUT" data_type: TYPE_STRING dims: 1 }
"""
DECOUPLED = WORDS + "model_transaction_policy { decoupled: true }\n"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}

# It notes each call's words, and waits at a word while the test holds that.
_MODEL = """
import json, os, pathlib, time

import numpy as np
import triton_python_backend_utils as pb_utils

TAG = {tag!r}
DESK = pathlib.Path(os.environ["TEST_DESK"])

def response(*texts):
    return pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.array(texts, object).reshape(-1, 1))])

class TritonPythonModel:
    def initialize(self, args):
        self.name, self.args, self.said = args["model_name"], args, {{}}
        self.decoupled = pb_utils.using_decoupled_model_transaction_policy(json.loads(args["model_config"]))
        if TAG == "broken":
            raise OSError("the weights are missing")

    def note(self, text):
        with (DESK / self.name).open("a") as notes:
            notes.write(text + "\\n")

    def execute(self, requests):
        tensors = [pb_utils.get_input_tensor_by_name(request, "WORD").as_numpy() for request in requests]
        words = [[word.decode() for word in tensor.flat] for tensor in tensors]
        self.note(" | ".join(map(" ".join, words)))
        if self.decoupled:
            for request, (word,) in zip(requests, words):
                self.stream(request, word)
            return None
        return [response(*(self.answer(request, word) for word in own)) for request, own in zip(requests, words)]

    def answer(self, request, word):
        while (DESK / f"{{self.name}} {{word}}").exists():
            if request.is_cancelled():
                self.note(f"cancelled {{word}}")
                break
            time.sleep(0.005)
        if word == "die" or (word == "die-once" and (DESK / self.name).read_text().count(word) == 1):
            os._exit(4)
        if word == "raise":
            raise ValueError("cannot take that")
        if request.correlation_id():
            before = [] if request.flags() & 1 else self.said[request.correlation_id()]
            self.said[request.correlation_id()] = before = [*before, word]
            return TAG + "+".join(before)
        known = {{"pid": str(os.getpid()), "parameters": request.parameters(), "args": json.dumps(self.args)}}
        return known.get(word, TAG + word)

    def stream(self, request, word):
        sender = request.get_response_sender()
        if word == "flood":
            for count in range(1, 201):
                sender.send(response(bytes(1 << 20)))
                self.note(f"sent {{count}}")
        else:
            for part in word.split(","):
                sender.send(response(self.answer(request, part)))
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def finalize(self):
        self.note("finalize")
"""


def source(tag=""):
    """Its answers start with the tag. With the tag `broken` it fails to load."""
    return _MODEL.format(tag=tag)


def ensemble(*steps, head=WORDS):
    """Each step is a model or its name, and the ensemble's tensors for its `WORD` and its `OUT`; or else text."""

    def written(model, given, made):
        maps = f'input_map {{ key: "WORD" value: "{given}" }} output_map {{ key: "OUT" value: "{made}" }}'
        return f'model_name: "{getattr(model, "name", model)}" model_version: -1 {maps}'

    listed = ", ".join(f"{{ {step if isinstance(step, str) else written(*step)} }}" for step in steps)
    return head.replace('backend: "python"', 'platform: "ensemble"') + f"ensemble_scheduling {{ step [{listed}] }}"


def fails(message="", status=""):
    """`status` is gRPC's name for it, or HTTP's number."""
    return pytest.raises(InferenceServerException, match=rf"(?s)^(\[[\w.]*)?{status}.*{message}")


def tensors(arrays, module=tritonclient.grpc):
    inputs = []
    for name, array in arrays.items():
        inputs.append(module.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    return inputs


def words(*texts, module=tritonclient.grpc):
    return tensors({"WORD": np.array(texts, object).reshape(-1, 1)}, module)


def said(result, name="OUT"):
    return " ".join(text.decode() for text in result.as_numpy(name).flat)


class Pending(concurrent.futures.Future):
    def text(self):
        return said(self.result(60))


class TritonModel(Tagged):
    def write(self, config=WORDS, files=None):
        """With no `files`, it has the model of words, unless it is an ensemble."""
        if files is None:
            files = {} if "ensemble_scheduling" in config else {"1/model.py": source()}
        write_files(self.folder, {**({} if config is None else {"config.pbtxt": config}), **files})
        return self

    def load(self, **more):
        self.site.grpc.load_model(self.name, **more)
        return self

    def unload(self, **more):
        self.site.grpc.unload_model(self.name, **more)

    @property
    def config(self):
        return self.site.http.get_model_config(self.name)

    @property
    def ready(self):
        return self.site.grpc.is_model_ready(self.name)

    @property
    def queued(self):
        metrics = self.site.server.get("/metrics").body.decode()
        return sum(map(float, re.findall(rf'pending_request_count{{model="{self.name}".*}} (\S+)', metrics)))

    def infer(self, outputs=None, **arrays):
        return self.site.grpc.infer(self.name, tensors(arrays), outputs=outputs)

    def ask(self, *texts, **controls):
        return said(self.site.grpc.infer(self.name, words(*texts), client_timeout=60, **controls))

    def send(self, *texts, inputs=None, **controls):
        """Returns at once. The caller can `leave`."""
        pending = Pending()

        def done(result, error):
            pending.set_exception(error) if error else pending.set_result(result)

        pending.leave = self.site.grpc.async_infer(self.name, inputs or words(*texts), done, **controls).cancel
        return pending

    def start(self, word, **controls):
        """`send`, which returns once the model has the word."""
        count = self.notes.count(word)
        pending = self.send(word, **controls)
        self.wait_for(word, count + 1)
        return pending

    def enqueue(self, *texts, **controls):
        """`send`, which returns once the request waits for its turn."""
        count = self.queued
        pending = self.send(*texts, **controls)
        wait_for(lambda: self.queued > count, "the request to queue")
        return pending

    @contextlib.contextmanager
    def streaming(self, word, **controls):
        """Gives a function for the next response's text, which is `None` at the end. Leaving cancels the call."""
        heard = queue.Queue()

        def following():
            result, error = heard.get(timeout=60)
            if error is not None:
                raise error
            return said(result) if result.get_response().outputs else None

        with tritonclient.grpc.InferenceServerClient(self.site.server.grpc) as client:
            client.start_stream(lambda result, error: heard.put((result, error)))
            try:
                client.async_stream_infer(self.name, words(word), enable_empty_final_response=True, **controls)
                yield following
            finally:
                client.stop_stream(cancel_requests=True)


@contextlib.contextmanager
def triton_site(models, *flags, mode="explicit", env=None):
    """`site.grpc` and `site.http` are tritonclient's."""
    usual = ("--allow-metrics=false", f"--model-control-mode={mode}")
    with (
        managed(f"--model-repository={models}", *usual, *flags, env={**NO_GPU, **(env or {})}) as site,
        tritonclient.grpc.InferenceServerClient(site.server.grpc) as site.grpc,
        tritonclient.http.InferenceServerClient(site.server.http) as site.http,
    ):
        site.models = models
        site.model = lambda name=None: TritonModel(site, name or f"m{uuid.uuid4().hex[:8]}")
        yield site
