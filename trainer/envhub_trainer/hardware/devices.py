"""What this machine can train."""

import gc
import os
import re
import shutil
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch

from envhub.errors import InputError

SMALLEST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# GiB of free GPU memory: 16-bit weights, the sampler's cache, and one checkpointed batch.
_MODELS_BY_MEMORY = ((18, "Qwen/Qwen3-4B-Instruct-2507"), (9, "Qwen/Qwen2.5-1.5B-Instruct"))


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() and not _lacks_kernels() else "cpu"
    device = torch.device(name)
    if (device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count()) or (
        device.type == "mps" and not torch.backends.mps.is_available()
    ):
        raise InputError(f"torch finds no {name} device here. Leave `device` out, or set it to cpu.")
    return device


def why_no_gpu() -> str | None:
    """Say why `auto` leaves this machine's GPU unused, and how to mend that. None if it has none, or it is used."""
    if torch.cuda.is_available():
        if not _lacks_kernels():
            return None
        cause = f"torch {torch.__version__} has no kernels for {torch.cuda.get_device_name(0)}"
        cure = "Install a build of torch for an older CUDA"
    elif torch.backends.mps.is_available():
        cause, cure = "envhub has not been measured on Apple's MPS", "Try it in training with -o device=mps"
    elif not shutil.which("nvidia-smi"):
        return None
    elif os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        cause, cure = "CUDA_VISIBLE_DEVICES hides it", "Unset that"
    elif not torch.version.cuda:
        cause, cure = f"torch {torch.__version__} is built without CUDA", "Install a CUDA build of torch"
    else:
        cause = f"torch cannot start CUDA {torch.version.cuda}"
        cure = "If nvidia-smi fails or shows an older CUDA, update the driver, or install torch's build for that CUDA"
    return f"The GPU is not used: {cause}. {cure}."


def _lacks_kernels() -> bool:
    built = [int(number) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    major, minor = torch.cuda.get_device_capability(0)
    return 10 * major + minor < min(built, default=0)


def host_memory() -> tuple[int, int]:
    """Return the bytes that are available now, and the most that there could be, within a container's limit."""
    memory = psutil.virtual_memory()
    most = memory.total + psutil.swap_memory().total
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # With no limit the file is absent, or says "max".
            most = min(most, int(Path(limit).read_text()))
    return min(memory.available, most), most


def pick_dtype(name: str, device: torch.device, began_in: str | None = None) -> str:
    """Resolve `auto`. A run that resumes keeps the precision that it `began_in`, where that suits the device."""
    if name != "auto":
        return name
    if device.type != "cuda":
        return "float32"
    if torch.cuda.is_bf16_supported(False):
        return "bfloat16" if began_in == "bfloat16" else "mixed"
    return "float32" if began_in == "float32" else "float16"


def weight_dtype(precision: str) -> str:
    """Name the type in which a precision holds the base model's weights."""
    return "bfloat16" if precision == "mixed" else precision


@cache
def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Tell whether oneDNN has products in this type on this CPU. It may imitate 16 bits, at float32's speed."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float32:
        return torch.backends.cpu.get_cpu_capability().startswith("AVX")
    mkldnn = torch.ops.mkldnn
    return bool(mkldnn._is_mkldnn_bf16_supported() if dtype == torch.bfloat16 else mkldnn._is_mkldnn_fp16_supported())


def cpu_has_bfloat16() -> bool:
    """Tell whether this CPU has instructions for bfloat16 products: AVX-512 BF16, which comes with AMX too."""
    return cpu_multiplies(torch.bfloat16) and bool(torch.cpu._is_avx512_bf16_supported())


def free_memory(device: torch.device) -> int | None:
    """In bytes, on a CUDA device."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None


def unused_memory(device: torch.device) -> int:
    """Count the free bytes of a CUDA device, with those that torch holds and does not use. Other devices have none."""
    if (free := free_memory(device)) is None:
        return 0
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def pick_model(free_bytes: int | None, dtype: str) -> str:
    gibibytes = (free_bytes or 0) / 2**30 / (2 if dtype == "float32" else 1)
    return next((model for needed, model in _MODELS_BY_MEMORY if gibibytes >= needed), SMALLEST_MODEL)


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA has an exception for it. On a CPU and on MPS, only the message tells."""
    said = str(error).lower()
    return (
        isinstance(error, torch.OutOfMemoryError | MemoryError) or "out of memory" in said or "allocate memory" in said
    )


def free_unused_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
