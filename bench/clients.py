"""What one call costs its caller, from an array to an array, with Inferry's client and with tritonclient."""

import contextlib
import time

import numpy as np
import tritonclient.grpc
import tritonclient.http

import inferry
from bench.targets import OURS

_TURNS, _CALLS = 10, 200


def microseconds_a_call(workload, protocol, port):
    """The processor time of all the caller's threads, by client. The two take short turns."""
    row, address = workload.samples[:1], f"127.0.0.1:{port}"
    module = tritonclient.grpc if protocol == "grpc" else tritonclient.http
    with (
        inferry.Client(f"{protocol}://{address}") as client,
        contextlib.closing(module.InferenceServerClient(address)) as theirs,
    ):
        model = client.model(workload.name)

        def our_call():
            return model.predict(x=row)["output"]

        def their_call():
            tensor = module.InferInput("x", list(row.shape), "FP32")
            tensor.set_data_from_numpy(row)
            return theirs.infer(workload.name, [tensor]).as_numpy("output")

        spent = {our_call: 0.0, their_call: 0.0}
        for _ in range(_TURNS):
            for call in spent:
                np.testing.assert_array_equal(call(), row)
                started = time.process_time()
                for _ in range(_CALLS):
                    call()
                spent[call] += time.process_time() - started
    ours, theirs = (seconds / (_TURNS * _CALLS) * 1e6 for seconds in spent.values())
    return {OURS: ours, "tritonclient": theirs}
