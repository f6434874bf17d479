"""A natural-gradient step on the last layer's LoRAs.

Tasks that read alike give a layer almost the same input: in tic-tac-toe, boards differ by a tenth of its length or
less. A gradient then lies along what they share, so AdamW shifts all replies together and is slow to tell tasks apart.
Here the gradient is whitened by the batch's inputs, which gives the differences as much say. The layers below must
stand still, since their drift would swamp those differences.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from envhub_trainer.config import OptimizerConfig
from envhub_trainer.learning.optimizers import Optimizer
from envhub_trainer.model.engine import LAST_MATRICES, last_matrices
from envhub_trainer.model.network import Network, Output
from envhub_trainer.model.precision import is_mixed, product_dtype

_DAMPING, _LEAST_DAMPING = 1.5, 1e-7
_ROUNDING = 1e-11
_LARGEST_CHANGE = 0.05
_MOST_POSITIONS = 1024


class NaturalGradient(Optimizer):
    """It trains the matrices after the last attention. They see each position alone, so only scored ones matter."""

    def __init__(self, network: Network, config: OptimizerConfig) -> None:
        super().__init__(network, config)
        matrices = last_matrices(network.base)
        self._factors = [
            (matrix.lora_A[name].weight, matrix.lora_B[name].weight)
            for matrix in matrices
            for name in matrix.active_adapters
        ]
        self.parameters = [factor for pair in self._factors for factor in pair]
        self._passes: list[Sequence[Tensor]] = []
        self._slope = 0.0

    @staticmethod
    def why_unfit(network: Network) -> str | None:
        """Say why a model cannot take a natural step, if it cannot."""
        if product_dtype(network.base) != torch.float32 and not is_mixed(network.base):
            return "states in 16 bits would round away the small differences that it learns from"
        try:
            last_matrices(network.base)
        except AttributeError:
            return f"{type(network.base).__name__} has no last layer with {', '.join(LAST_MATRICES)}"
        return None

    def forward(self, sequences: Sequence[tuple[int, ...]], counts: Sequence[int]) -> tuple[Output, list[Tensor]]:
        """The note has each matrix's inputs: a row for each position, weighted so that squares count its tokens."""
        with self._network.engine.last_layer_only() as inputs:
            output = self._network.forward(sequences, counts)
        nodes, weights = _thinned(output.nodes), _thinned(torch.bincount(output.rows)).sqrt()[:, None]
        return output, [(rows[nodes] * weights).cpu() for rows in inputs]

    def accumulate(self, notes: Sequence[Any], slope: float) -> None:
        self._passes += notes
        self._slope += slope

    def step(self, grad_norm: Tensor) -> dict[str, float]:
        natural_step(self._factors, self._passes, self._config.natural_step * self._slope)
        return {"natural_step": self._config.natural_step}


def _thinned(rows: Tensor) -> Tensor:
    """Return at most `_MOST_POSITIONS` evenly spaced rows."""
    return rows[torch.linspace(0, len(rows) - 1, min(len(rows), _MOST_POSITIONS)).round().long()]


class _Svd(NamedTuple):
    """A matrix's inputs, with their singular values and directions."""

    rows: Tensor
    sizes: Tensor
    directions: Tensor


@torch.no_grad()
def natural_step(factors: Sequence[tuple[Tensor, Tensor]], passes: Sequence[Sequence[Tensor]], gain: float) -> None:
    """Lower the loss by `gain`, to first order, with an equal share from each matrix."""
    svd = None
    for (down, up), parts in zip(factors, zip(*passes, strict=True), strict=True):
        rows = _thinned(torch.cat(parts)).double()
        if svd is None or not torch.equal(rows, svd.rows):  # The gate and up matrices read the same input.
            svd = _Svd(rows, *torch.linalg.svd(rows, full_matrices=False)[1:])
        given = [tensor.cpu().double() for tensor in (down, up, down.grad, up.grad) if tensor is not None]
        for factor, change in zip((down, up), _changes(svd, gain / len(factors), *given), strict=True):
            factor.sub_(change.to(factor.dtype).to(factor.device))


def _changes(svd: _Svd, gain: float, down: Tensor, up: Tensor, of_down: Tensor, of_up: Tensor) -> tuple[Tensor, Tensor]:
    """Compute what to take from each factor. It does not depend on how the two share the size of their product."""
    rows, sizes, directions = svd
    powers, lowered = sizes.square(), rows @ down.T
    # A position that two passes share is there twice, and adds a direction of mere rounding.
    damping = max(_DAMPING * powers[powers >= _ROUNDING * powers[0]].median(), _LEAST_DAMPING * powers[0])
    whitened = (of_down @ directions.T / (powers + damping)) @ directions
    fisher = whitened @ of_down.T
    for_down = _inverse(fisher, 1) @ whitened * (fisher.trace() / up.square().sum()).nan_to_num(0)
    for_up = of_up @ _inverse(lowered.T @ lowered + damping * down @ down.T, _LEAST_DAMPING)
    slope = (of_down * for_down).sum() + (of_up * for_up).sum()
    moved = (rows @ for_down.T @ up.T + lowered @ for_up.T).norm() / rows.norm()
    # A policy that is sure of itself has next to no slope, and would otherwise be thrown anywhere.
    length = min(gain / slope, _LARGEST_CHANGE / moved) if slope > 0 else 0.0
    # The product of the two changes can outweigh a small LoRA, so `down` is fitted to the new `up`.
    new_up = up - length * for_up
    return length * _inverse(new_up.T @ new_up, 1e-3) @ new_up.T @ up @ for_down, length * for_up


def _inverse(matrix: Tensor, damping: float) -> Tensor:
    """Invert with damping. A zero matrix, such as a new LoRA's, gives zero."""
    damped = matrix + damping * matrix.diagonal().mean() * torch.eye(len(matrix))
    inverse: Tensor = torch.linalg.pinv(damped, hermitian=True)
    return inverse
