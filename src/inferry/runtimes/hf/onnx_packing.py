"""Edits a text encoder's ONNX graph so that it can run packed rows."""

from inferry.core.errors import LoadError
from inferry.runtimes.onnx_graph import read_model, resolve_weight_files

#: The inputs that the edited graph gains.
POSITIONS, ATTENTION_BIAS = "packed_positions", "packed_attention_bias"
_ELEMENT_TYPES = {POSITIONS: 7, ATTENTION_BIAS: 1}  # These are INT64 and FLOAT.


def graph_for_packing(file: str) -> bytes:
    """Return a graph that is given its positions and its attention mask, which the original derives for padded rows.

    The nodes are found by the form that PyTorch exports, so the caller must compare the two graphs' results. Its
    external weights are relative to the file's real path.
    """
    model = read_model(file)
    nodes = model.graph.node
    producers = {name: node for node in nodes for name in node.output}
    lookups = [each for each in nodes if each.op_type == b"Gather" and b"position_embeddings" in each.input[0]]
    maskings = [producers.get(each.input[0]) for each in nodes if each.op_type == b"Softmax"]
    if len(lookups) != 1 or {each and each.op_type for each in maskings} != {b"Add"}:
        raise LoadError("its graph applies positions or the attention mask in an unknown way")
    lookups[0].input[1] = POSITIONS.encode()
    for node in filter(None, maskings):
        node.input[1] = ATTENTION_BIAS.encode()
    for name, element_type in _ELEMENT_TYPES.items():
        model.graph.input.add(name=name.encode()).type.tensor_type.elem_type = element_type
    resolve_weight_files(model, file)
    return bytes(model.SerializeToString())
