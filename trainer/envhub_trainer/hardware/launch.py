"""How this process was launched, and whether it can train. Nothing here loads torch."""

import os
from importlib.util import find_spec

from envhub.errors import InputError, missing_extra


def processes() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1


def leads() -> bool:
    return processes() == 1 or os.environ.get("RANK") == "0"


def require_one_process(job: str) -> None:
    if processes() > 1:
        raise InputError(f"{job} runs in one process. Start it without torchrun or accelerate.")


def require_training(job: str = "Training") -> None:
    if not all(map(find_spec, ("torch", "transformers", "peft", "trl", "httpx", "llguidance"))):
        raise missing_extra(job, "train")
