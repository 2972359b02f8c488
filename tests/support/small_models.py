"""ONNX models that load in milliseconds, and may share a worker."""

import re

from onnx import TensorProto, helper


def _model(nodes, inputs, outputs, constants=()):
    graph = helper.make_graph(nodes, "graph", inputs, outputs, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()


def _value(name, datatype=TensorProto.DOUBLE, shape=(None,)):
    return helper.make_tensor_value_info(name, datatype, shape)


def adder(amount, name="x"):
    """Adds `amount` to each number."""
    constant = helper.make_tensor("amount", TensorProto.DOUBLE, [], [amount])
    return _model([helper.make_node("Add", [name, "amount"], ["y"])], [_value(name)], [_value("y")], [constant])


def counter():
    """Counts up to its one input, at about a million a second, and so runs for as long as a test wants."""
    step = helper.make_graph(
        [helper.make_node("Identity", ["going"], ["still_going"]), helper.make_node("Add", ["sum", "one"], ["next"])],
        "step",
        [_value("turn", TensorProto.INT64, []), _value("going", TensorProto.BOOL, []), _value("sum", shape=[1])],
        [_value("still_going", TensorProto.BOOL, []), _value("next", shape=[1])],
        [helper.make_tensor("one", TensorProto.DOUBLE, [1], [1])],
    )
    constants = [
        helper.make_tensor("zero", TensorProto.DOUBLE, [1], [0]),
        helper.make_tensor("yes", TensorProto.BOOL, [], [1]),
    ]
    loop = helper.make_node("Loop", ["count", "yes", "zero"], ["y"], body=step)
    return _model([loop], [_value("count", TensorProto.INT64, [1])], [_value("y", shape=[1])], constants)


def answer(server, model, value=0, headers=None):
    """Return the model's answer for one value, or else the status."""
    reply = server.post(f"/v1/models/{model}:predict", {"instances": [value]}, headers)
    return reply.json["predictions"][0] if reply.status == 200 else reply.status


def metric(server, series, headers=None):
    """Return the value of a series, or `None` if there is none."""
    found = re.search(rf"^{re.escape(series)} (\S+)$", server.get("/metrics", headers).body.decode(), re.MULTILINE)
    return found and float(found[1])
