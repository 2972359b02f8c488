"""What every PyTorch model from the hub needs: a dtype for its device, and its true limit on tokens."""

from typing import Any

from inferry.runtimes.base import require
from inferry.runtimes.hf.settings import HubSettings

#: A tokenizer that knows no limit reports a far larger number than this.
NO_LIMIT = 10**9


def dtype_for(device: str, settings: HubSettings, *, is_large: bool = False) -> str:
    """Return the dtype to load with. `auto` is the one that the weights were saved in.

    On a CPU, half precision is several times slower unless the processor has instructions for it. Even then, it rounds
    so coarsely that a text depends on its batch, so only a model whose memory matters more keeps it.
    """
    torch = require("torch", "hf")
    if settings.dtype is not None:
        return settings.dtype
    if device == "cpu":
        has_instructions = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        return "bfloat16" if is_large and has_instructions else "float32"
    is_emulated = device.startswith("cuda") and torch.cuda.get_device_capability(device) < (8, 0)
    return "float32" if is_emulated else "auto"


def token_limit(model: Any, tokenizer: Any = None) -> int:
    """Return the most tokens in one sequence. RoBERTa and its relatives number positions from after the padding id."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or NO_LIMIT
    for name, module in model.named_modules():
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            limit = min(limit, module.num_embeddings - module.padding_idx - 1)
    return int(min(limit if limit > 0 else NO_LIMIT, getattr(tokenizer, "model_max_length", NO_LIMIT)))
