"""What the benchmarks ran on."""

import platform
import re
import time
from importlib.metadata import version
from pathlib import Path

import torch

from envhub_trainer.hardware import devices


def quickest_dtype() -> str:
    """The type in which this machine multiplies fastest."""
    device = devices.pick_device("auto")
    if device.type == "cpu" and devices.cpu_has_bfloat16():
        return "bfloat16"
    return devices.weight_dtype(devices.pick_dtype("auto", device))


def describe() -> dict[str, object]:
    device, info = devices.pick_device("auto"), Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    processor = named[1] if named else platform.processor()
    return {
        "device": torch.cuda.get_device_name() if device.type == "cuda" else processor,
        "threads": torch.get_num_threads(),
        "dtype": quickest_dtype(),
        **{name: version(name) for name in ("torch", "transformers", "trl")},
    }


def matmul_rate() -> float:
    """FLOP a second, in the best of several large square products."""
    device = devices.pick_device("auto")
    size, dtype = 2048 if device.type == "cpu" else 8192, getattr(torch, quickest_dtype())
    matrix, seconds = torch.randn(size, size, device=device, dtype=dtype), []
    for _ in range(6):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)
