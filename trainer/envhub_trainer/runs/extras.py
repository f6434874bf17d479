"""Checking for the heavy packages without importing them."""

from importlib.util import find_spec

from envhub.errors import missing_extra


def require_training(job: str = "Training") -> None:
    if not all(map(find_spec, ("torch", "transformers", "peft", "trl", "httpx"))):
        raise missing_extra(job, "train")
