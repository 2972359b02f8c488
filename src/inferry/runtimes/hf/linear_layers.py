"""Runs a model's linear layers on oneDNN where that is faster than PyTorch's default library.

The default on x86 is Intel's MKL, which takes twice as long on AMD processors. Both compute in float32 from the same
weights, so their results differ only by rounding.
"""

import functools
import timeit
from typing import Any

import torch

#: A smaller gain may be noise in the measurement.
_MIN_SPEEDUP = 1.25


def speed_up_linear_layers(model: Any) -> None:
    for layer in model.modules():
        is_plain = type(layer) is torch.nn.Linear and type(layer.weight) is torch.nn.Parameter
        if is_plain and layer.weight.is_cpu and layer.weight.dtype == torch.float32 and _is_onednn_faster():
            layer.forward = functools.partial(_forward, layer.weight.detach(), layer.bias)


def _forward(weight: Any, bias: Any, inputs: Any) -> Any:
    if not inputs.numel():  # An expert of a mixture may get no token.
        return torch.nn.functional.linear(inputs, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


@functools.cache
def _is_onednn_faster() -> bool:
    weight, inputs = torch.ones(1024, 512), torch.ones(64, 512)
    calls = (lambda: torch.nn.functional.linear(inputs, weight), lambda: _forward(weight, None, inputs))
    try:
        default, onednn = (min(timeit.repeat(call, number=2, repeat=10)) for call in calls)
    except (AttributeError, RuntimeError):  # This build of PyTorch has no oneDNN.
        return False
    return default > _MIN_SPEEDUP * onednn
