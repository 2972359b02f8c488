"""Chooses the device that a worker computes on."""

import ctypes

from inferry.core.errors import LoadError
from inferry.core.settings import ModelSpec


def device_of(spec: ModelSpec) -> str:
    """Return `cpu`, `mps` or `cuda:N`. The setting `cuda` with no index spreads the model's workers over the GPUs."""
    setting = spec.settings.device or "cpu"
    device = setting if isinstance(setting, str) else setting[spec.worker_index % len(setting)]
    if not device.startswith("cuda"):
        return device
    count, index = gpu_count(), device.partition(":")[2]
    if not count or int(index or 0) >= count:
        raise LoadError(f"device is {device!r}, but this process can see {count} NVIDIA GPUs")
    return f"cuda:{int(index) if index else spec.worker_index % count}"


def gpu_count() -> int:
    """Ask the NVIDIA driver, which respects CUDA_VISIBLE_DEVICES and needs no framework."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value
