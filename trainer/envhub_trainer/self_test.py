"""`envhub doctor --test`: train a random model on this machine's device, with no download, vLLM or TRL."""

import random
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from envhub.errors import describe
from envhub.sdk.trajectory import Tokens
from envhub_trainer.config import LossConfig
from envhub_trainer.hardware.devices import free_unused_memory, weight_dtype
from envhub_trainer.learning.datum import NOT_SAMPLED, Datum
from envhub_trainer.learning.learner import Learner
from envhub_trainer.model.attention import BLOCKS
from envhub_trainer.model.loading import with_lora
from envhub_trainer.model.network import Network
from envhub_trainer.model.precision import make_mixed
from envhub_trainer.sampling.local import LocalSampler
from envhub_trainer.sampling.sampler import Request

SMALL = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "use_sliding_window": True,
    "sliding_window": 24,
    "layer_types": ["sliding_attention", "full_attention"],
}
"""The settings of a Qwen3 that any machine trains in a moment."""
TOKEN_BUDGET = 8192

# What rounding explains, in float32 and in 16 bits.
_GRADIENT_LIMITS, _SAMPLER_LIMITS = (1e-3, 0.15), (1e-3, 0.05)


@dataclass(frozen=True)
class Workload:
    """Groups of replies. Each group's prompt is a system prompt that all share, and then a task of its own."""

    groups: int
    group_size: int
    system_tokens: int
    task_tokens: int
    reply_tokens: int

    def calls(self, vocabulary: int) -> list[Tokens]:
        """Make them of random tokens, the same each time."""
        draws = random.Random(0)

        def text(length: int) -> tuple[int, ...]:
            return tuple(draws.choices(range(vocabulary), k=length))

        system, logprobs = text(self.system_tokens), (0.0,) * self.reply_tokens
        prompts = [system + text(self.task_tokens) for _ in range(self.groups)]
        return [
            Tokens(prompt, text(self.reply_tokens), logprobs, NOT_SAMPLED)
            for prompt in prompts
            for _ in range(self.group_size)
        ]


_WORKLOAD = Workload(groups=2, group_size=3, system_tokens=30, task_tokens=10, reply_tokens=8)


@dataclass
class PrecisionReport:
    """Of one precision. A figure is None if a failure came before it."""

    dtype: str
    attention: str | None = None
    """`flash`, `blocks`, or `flat` if it takes no trees."""
    gradient_error: float | None = None
    """The distance of a tree's gradient from flat rows', as a share of their length."""
    mean_logprob_gap: float | None = None
    """Between the sampler and the learner, after an update."""
    step_seconds: float | None = None
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def precisions(device: torch.device) -> list[str]:
    """List the values of `dtype` that a device can run."""
    has_bfloat16 = device.type != "cuda" or torch.cuda.is_bf16_supported(False)
    return ["float32", "mixed", "float16", "bfloat16"] if has_bfloat16 else ["float32", "float16"]


def check_precision(
    device: torch.device, dtype: str, shape: Mapping[str, Any] = SMALL, workload: Workload = _WORKLOAD
) -> PrecisionReport:
    """Check trees against flat rows and the sampler against the learner, and time a step. A crash is a problem too."""
    result = PrecisionReport(dtype)
    try:
        _check(result, random_network(shape, device, dtype), workload)
    except Exception as error:
        result.problems.append(describe(error))
    free_unused_memory()
    return result


def random_network(shape: Mapping[str, Any], device: torch.device, dtype: str) -> Network:
    """Build a Qwen3 that runs flat rows, with a LoRA that is not zero. `Network(network.model)` turns it to trees."""
    # At this scale the logits vary by about 1, so that a wrong context shows in them.
    config = AutoConfig.for_model("qwen3", **shape, initializer_range=shape["hidden_size"] ** -0.5)
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, weight_dtype(dtype)))
    if dtype in ("mixed", "float16"):
        make_mixed(model)
    network = with_lora(model, rank=16, alpha=32, seed=0, tree=False)
    with torch.no_grad():
        for parameter in network.parameters().values():
            parameter.add_(torch.randn_like(parameter), alpha=0.01)
    return network


def attention_name(network: Network) -> str:
    return "flat" if not network.takes_trees else "blocks" if network.attention is BLOCKS else "flash"


def _check(result: PrecisionReport, flat: Network, workload: Workload) -> None:
    calls, is_half = workload.calls(flat.config.vocab_size), flat.dtype != torch.float32
    expected = _gradient(flat, calls)
    network = Network(flat.model)
    if network.device.type != "cpu":
        network.checkpoint_activations()
    result.attention = attention_name(network)
    network.prepare_decoding()
    for fallback in network.fallbacks:
        (result.problems if fallback.is_fault or not network.takes_trees else result.notes).append(fallback.text)

    result.gradient_error = error = float((_gradient(network, calls) - expected).norm() / expected.norm())
    if not error <= (limit := _GRADIENT_LIMITS[is_half]):
        result.problems.append(f"A tree's gradient is {error:.1%} off flat rows', and rounding explains {limit:.1%}.")

    learner = Learner(network, TOKEN_BUDGET)
    with closing(LocalSampler(network, lambda ids: "")) as sampler:
        _step(learner, sampler, calls, version=0)  # It warms up, and leaves new weights for the sampler to follow.
        start = time.perf_counter()
        result.mean_logprob_gap = gap = _step(learner, sampler, calls, version=1)
        result.step_seconds = time.perf_counter() - start
    if not gap <= (limit := _SAMPLER_LIMITS[is_half]):
        result.problems.append(
            f"The sampler's log-probabilities are {gap:.3g} off the learner's, and rounding explains {limit:g}."
        )


def _gradient(network: Network, calls: Sequence[Tokens]) -> Tensor:
    data = [Datum.of([call], 1.0) for call in calls]
    _learn(Learner(network, TOKEN_BUDGET), data, LossConfig(loss="cross_entropy"), version=0)
    return torch.cat([value.grad.flatten() for value in network.parameters().values() if value.grad is not None])


def _step(learner: Learner, sampler: LocalSampler, calls: Sequence[Tokens], version: int) -> float:
    """Sample a reply to each call's prompt, and learn from them. Returns the mean gap between sampler and learner."""
    requests = [Request(call.prompt, len(call.sampled), 1.0, seed) for seed, call in enumerate(calls)]
    with ThreadPoolExecutor(len(requests)) as threads:
        replies = list(threads.map(sampler.sample, requests))
    data = [Datum.of([reply], (-1.0) ** index) for index, reply in enumerate(replies)]
    gap = _learn(learner, data, LossConfig(), version)["mean_logprob_gap"]
    with sampler.changing_to(version + 1):
        learner.optim_step()
    return gap


def _learn(learner: Learner, data: Sequence[Datum], loss: LossConfig, version: int) -> dict[str, float]:
    metrics = learner.forward_backward(data, loss, version)
    if "too_long" in metrics:
        raise MemoryError("One sequence does not fit in the device's free memory.")
    return metrics
