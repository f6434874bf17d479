"""A natural-gradient step on the last layer's LoRAs.

Tasks that read alike give a layer almost the same input: in tic-tac-toe, boards differ by a tenth of its length or
less. A gradient then lies along what they share, so AdamW shifts all replies together and is slow to tell tasks apart.
Here the gradient is whitened by the batch's inputs, which gives the differences as much say. The layers below must
stand still, since their drift would swamp those differences.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from envhub_trainer.model.last_layer import thinned

_DAMPING, _LEAST_DAMPING = 1.5, 1e-7
_ROUNDING = 1e-11
_LARGEST_CHANGE = 0.05


class _Spread(NamedTuple):
    """A matrix's inputs, with their singular values and directions."""

    rows: Tensor
    sizes: Tensor
    directions: Tensor


@torch.no_grad()
def natural_step(factors: Sequence[tuple[Tensor, Tensor]], passes: Sequence[Sequence[Tensor]], gain: float) -> None:
    """Lower the loss by `gain`, to first order, with an equal share from each matrix. `LastLayer` records `passes`."""
    spread = None
    for (down, up), parts in zip(factors, zip(*passes, strict=True), strict=True):
        rows = thinned(torch.cat(parts)).double()
        if spread is None or not torch.equal(rows, spread.rows):  # The gate and up matrices read the same input.
            spread = _Spread(rows, *torch.linalg.svd(rows, full_matrices=False)[1:])
        given = [one.cpu().double() for one in (down, up, down.grad, up.grad) if one is not None]
        for factor, change in zip((down, up), _changes(spread, gain / len(factors), *given), strict=True):
            factor.sub_(change.to(factor.dtype).to(factor.device))


def _changes(
    spread: _Spread, gain: float, down: Tensor, up: Tensor, of_down: Tensor, of_up: Tensor
) -> tuple[Tensor, Tensor]:
    """What to take from each factor. It does not depend on how the two share the size of their product."""
    rows, sizes, directions = spread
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
    """Zero for a zero matrix, such as a new LoRA's."""
    damped = matrix + damping * matrix.diagonal().mean() * torch.eye(len(matrix))
    inverse: Tensor = torch.linalg.pinv(damped, hermitian=True)
    return inverse
