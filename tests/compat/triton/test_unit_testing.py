"""`inferry.triton`, with which a Triton model's author tests it with no server."""

import runpy
import subprocess
import sys

import numpy as np
import pytest
from support.server import write_files

import inferry.triton
from inferry.triton import pb_utils

MODEL = """
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def initialize(self, args):
        family = pb_utils.MetricFamily(name=args["metric"], description="Rows", kind=pb_utils.MetricFamily.COUNTER)
        self.rows = family.Metric(labels={"model": "m"})
        pb_utils.Logger.log_warn("loaded")

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        if (x := pb_utils.get_input_tensor_by_name(request, "X")) is None:
            return pb_utils.InferenceResponse(error=pb_utils.TritonError("no X", pb_utils.TritonError.INVALID_ARG))
        self.rows.increment(len(x.as_numpy()))
        return pb_utils.InferenceResponse([pb_utils.Tensor("Y", 2 * x.as_numpy())])
"""


def test_a_model_is_imported_and_called(tmp_path, monkeypatch, caplog):
    for name in ("triton_python_backend_utils", "c_python_backend_utils"):
        monkeypatch.setitem(sys.modules, name, None)
    inferry.triton.install()
    model = runpy.run_path(str(write_files(tmp_path, {"model.py": MODEL}) / "model.py"))["TritonPythonModel"]()
    model.initialize({"metric": "unit_test_rows"})
    requests = [pb_utils.InferenceRequest(inputs=[pb_utils.Tensor(name, np.arange(3))]) for name in "XZ"]
    good, bad = model.execute(requests)
    assert pb_utils.get_output_tensor_by_name(good, "Y").as_numpy().tolist() == [0, 2, 4]
    assert (good.has_error(), bad.error().message(), bad.error().code()) == (
        False,
        "no X",
        pb_utils.TritonError.INVALID_ARG,
    )
    assert (model.rows.value(), "loaded" in caplog.text) == (3, True)


def test_a_request_holds_what_it_is_given():
    start = pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START
    request = pb_utils.InferenceRequest(request_id="r", correlation_id="c", flags=start, parameters={"k": 1})
    assert (request.request_id(), request.correlation_id(), request.flags()) == ("r", "c", start)
    assert (request.parameters(), request.is_cancelled()) == ('{"k":1}', False)


def test_a_sender_collects_its_responses():
    request, response = pb_utils.InferenceRequest(), pb_utils.InferenceResponse()
    request.get_response_sender().send(response)
    request.get_response_sender().send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    sender = request.get_response_sender()
    assert (sender.responses, sender.closed) == ([response], True)
    with pytest.raises(pb_utils.TritonModelException, match="has been closed"):
        sender.send(response)


def test_what_needs_a_server_says_so():
    for call in (pb_utils.InferenceRequest(model_name="other").exec, lambda: pb_utils.is_model_ready("other")):
        with pytest.raises(pb_utils.TritonModelException, match="needs a server"):
            call()


def test_it_brings_no_server_with_it():
    program = (
        "import sys, inferry.triton; inferry.triton.install(); import c_python_backend_utils as it; it.Tensor; "
        "assert not {'inferry.engine', 'inferry.net', 'torch'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("label", ["__name__", "le"])
def test_a_label_that_would_spoil_the_page_of_metrics_is_refused(label):
    family = pb_utils.MetricFamily("sizes", "", pb_utils.MetricFamily.HISTOGRAM)
    with pytest.raises(pb_utils.TritonModelException, match="Prometheus's own"):
        family.Metric({label: "x"}, buckets=[1])
