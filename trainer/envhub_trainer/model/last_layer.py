"""The last layer's matrices after attention. They see each position alone, so only scored positions matter to them."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

_NAMES = ("self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
_MOST_POSITIONS = 1024


def unfit(base: Any) -> str | None:
    """Why a model's last layer cannot take a natural step."""
    if base.dtype != torch.float32:
        return "16 bits would round away the small differences that it learns from"
    try:
        LastLayer(base)
    except AttributeError:
        return f"{type(base).__name__} has no last layer with {', '.join(_NAMES)}"
    return None


def thinned(rows: Tensor) -> Tensor:
    """Evenly spaced ones, if there are too many."""
    return rows[torch.linspace(0, len(rows) - 1, min(len(rows), _MOST_POSITIONS)).round().long()]


class LastLayer:
    """Their LoRAs, and their inputs in the passes that it is given to."""

    def __init__(self, base: Any) -> None:
        self._modules = attrgetter(*_NAMES)(base.base_model.layers[-1])
        self.factors: list[tuple[Tensor, Tensor]] = [
            (one.lora_A[name].weight, one.lora_B[name].weight) for one in self._modules for name in one.active_adapters
        ]
        self.inputs: list[list[Tensor]] = []
        """For each pass and each matrix, a row for each position, weighted so that squares count its tokens."""

    @contextmanager
    def listening(self) -> Iterator[list[Tensor]]:
        """Gives a list that the model's own forward pass fills with the matrices' inputs."""
        heard: dict[int, Tensor] = {}
        inputs: list[Tensor] = []
        thread = threading.get_ident()

        def hear(index: int, _: Any, given: tuple[Tensor, ...]) -> None:
            if threading.get_ident() == thread:  # The sampler may be using the same modules.
                heard[index] = given[0].detach().flatten(0, -2)
                inputs[:] = [heard[index] for index in sorted(heard)]

        with ExitStack() as hooks:
            for index, module in enumerate(self._modules):
                hooks.enter_context(module.register_forward_pre_hook(partial(hear, index)))
            yield inputs

    def record(self, inputs: Sequence[Tensor], nodes: Tensor, rows: Tensor) -> None:
        """`rows` gives each scored token's place among `nodes`."""
        nodes, weights = thinned(nodes), thinned(torch.bincount(rows)).sqrt()[:, None]
        self.inputs.append([(one[nodes] * weights).cpu() for one in inputs])
