"""Muon (Jordan et al., 2024): momentum, made orthogonal, so that each of a LoRA's directions learns at one pace.

`torch.optim.Muon` takes the matrices one by one in bfloat16, which most CPUs lack. Here those of one shape go together.
"""

import math
from collections import defaultdict

import torch
from torch import Tensor

from envhub_trainer.config import OptimizerConfig
from envhub_trainer.learning.optimizers import Optimizer
from envhub_trainer.model.network import Network

MOMENTUM = 0.8
_UPDATE_SIZE = 0.2
"""An update's root mean square at a rate of 1. It is about AdamW's, so that the two take like rates."""
_NEWTON_SCHULZ_STEPS, _NEWTON_SCHULZ_COEFFICIENTS = 5, (3.4445, -4.7750, 2.0315)


class Muon(Optimizer):
    def __init__(self, network: Network, config: OptimizerConfig, state: torch.optim.Optimizer) -> None:
        """`state` keeps the momentum, which outlasts the step and goes into checkpoints."""
        super().__init__(network, config)
        self._state = state

    @torch.no_grad()
    def step(self, grad_norm: Tensor) -> dict[str, float]:
        weights = [weight for weight in self._network.parameters().values() if weight.grad is not None]
        torch.nn.utils.clip_grads_with_norm_(weights, self._config.max_grad_norm, grad_norm)
        by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for weight in weights:
            by_shape[weight.shape].append(weight)
        for shape, alike in by_shape.items():
            updates = _orthogonal(torch.stack([self._look_ahead(weight) for weight in alike]))
            rate = self._config.learning_rate * _UPDATE_SIZE * math.sqrt(max(shape))
            for weight, update in zip(alike, updates, strict=True):
                weight.sub_(update, alpha=rate)
        return {}

    def _look_ahead(self, weight: Tensor) -> Tensor:
        """Add the gradient to the momentum, and return Nesterov's direction."""
        assert weight.grad is not None
        if not (state := self._state.state[weight]):
            state |= {"step": torch.tensor(0.0), "momentum": torch.zeros_like(weight)}  # torch loads none without step.
        state["step"] += 1
        return weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM)


def _orthogonal(matrices: Tensor) -> Tensor:
    """Bring the singular values of each matrix near 1. Those of 0 stay."""
    if matrices.size(-2) > matrices.size(-1):
        return _orthogonal(matrices.mT).mT
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrices = torch.nn.functional.normalize(matrices.flatten(-2), dim=-1).view_as(matrices)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), matrices, beta=linear)
    return matrices
