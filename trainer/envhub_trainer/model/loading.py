"""Loading a model from the Hugging Face Hub or a folder, and giving it a LoRA."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging as transformers_logging

from envhub.errors import InputError, redact
from envhub_trainer.model.network import Network
from envhub_trainer.tokens.renderer import Renderer


def load(name: str, device: torch.device, dtype: str, template: Mapping[str, Any]) -> tuple[Any, Renderer]:
    """The base model, and the renderer for its chat template with the options `template`."""
    if Path(name, "adapter_config.json").exists():
        raise InputError(f"{name} holds a LoRA adapter, not a whole model. To start from a run, give --model run:NAME.")
    if Path(name).is_dir() and not Path(name, "config.json").exists():
        raise InputError(f"Cannot load the model {name!r}: that folder has no config.json.")
    with _quietly(name):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype), trust_remote_code=False)
    ends = model.generation_config.eos_token_id
    return model.to(device), Renderer(tokenizer, template, [ends] if isinstance(ends, int) else ends or ())


def with_lora(model: Any, rank: int, alpha: float, seed: int, tree: bool = True) -> Network:
    """Add a fresh LoRA on every linear layer but the output head."""
    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules="all-linear", task_type="CAUSAL_LM")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            return Network(get_peft_model(model, config), tree)
        except (ValueError, AttributeError) as error:
            kind = type(model).__name__
            raise InputError(
                f"PEFT cannot put a LoRA on every linear layer of {kind}. Choose another model."
            ) from error


def with_adapter(model: Any, folder: Path | None) -> Network:
    """For sampling only."""
    if folder is None:
        return Network(model)
    with _quietly(str(folder)):
        return Network(PeftModel.from_pretrained(model, str(folder)))


@contextmanager
def _quietly(name: str) -> Iterator[None]:
    """Keep download bars, drop the bar for reading weights, and turn a failure into one message."""
    previous = transformers_logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
    try:
        yield
    except Exception as error:  # The Hub's client, tokenizers and safetensors each raise their own kinds.
        reason = redact(next(iter(str(error).strip().splitlines()), type(error).__name__))[:200]
        raise InputError(
            f"Cannot load the model {name!r}. Give a Hugging Face id or a model's folder. A gated model needs "
            f"`hf auth login`.\nCause: {reason}"
        ) from error
    finally:
        transformers_logging.set_tqdm_hook(previous)
