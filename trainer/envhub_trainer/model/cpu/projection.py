"""Linear layers that read the same input, as one matrix with their LoRAs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from envhub_trainer.model.cpu.product import product
from envhub_trainer.model.guest_lora import factors_of
from envhub_trainer.model.precision import half_product


class Projection(ABC):
    def __init__(self, modules: Sequence[Any]) -> None:
        self._bases = [getattr(module, "base_layer", module) for module in modules]
        self._adapted = [module for module in modules if hasattr(module, "base_layer")]
        self.widths = [base.out_features for base in self._bases]
        self._bias = None if self._bases[0].bias is None else torch.cat([base.bias for base in self._bases])
        self.take_new_factors()

    def take_new_factors(self) -> None:
        self._loras = [factors_of(module) for module in self._adapted]
        self.factors = [factor for lora in self._loras for factor in (lora.down, lora.up)]

    @abstractmethod
    def follow_lora(self, is_on: bool) -> None:
        """Take on the LoRAs' current values, or leave them out."""

    @abstractmethod
    def forward(self, inputs: Tensor, out: Tensor, residual: Tensor | None = None) -> Tensor:
        """Fill `out` with the layers' outputs side by side, plus `residual`."""

    @abstractmethod
    def to_inputs(self, gradient: Tensor) -> Tensor:
        """Return the gradient of the inputs."""

    def halve_base(self) -> None:
        """Hold the layers' own weights in bfloat16, where that loses nothing."""
        for weight in (base.weight for base in self._bases):
            if weight.dtype == torch.float32 and torch.equal((half := weight.bfloat16()).float(), weight):
                weight.data = half

    def to_factors(self, inputs: Tensor, gradient: Tensor) -> list[Tensor]:
        """Return the gradients of `factors`."""
        pairs = list(zip(self._loras, gradient.split(self.widths, dim=1), strict=True))
        lowered = (inputs @ torch.cat([lora.down for lora in self._loras]).T).chunk(len(pairs), dim=1)
        of_downs = (torch.cat([part @ lora.up for lora, part in pairs], dim=1).T @ inputs).chunk(len(pairs))
        gradients = []
        for (lora, part), low, of_down in zip(pairs, lowered, of_downs, strict=True):
            gradients += [of_down * lora.scale, (low.T @ part).T * lora.scale]
        return gradients


class MergedProjection(Projection):
    """In float32, the LoRAs are added into a copy of the weights, and then cost nothing."""

    def __init__(self, modules: Sequence[Any]) -> None:
        super().__init__(modules)
        self._weight = torch.empty(sum(self.widths), self._bases[0].in_features)

    def follow_lora(self, is_on: bool) -> None:
        for index, part in enumerate(self._weight.split(self.widths)):
            part.copy_(self._bases[index].weight)
            if is_on and self._loras:
                lora = self._loras[index]
                part.addmm_(lora.up, lora.down, alpha=lora.scale)

    def forward(self, inputs: Tensor, out: Tensor, residual: Tensor | None = None) -> Tensor:
        product(inputs, self._weight, out, residual)
        return out if self._bias is None else out.add_(self._bias)

    def to_inputs(self, gradient: Tensor) -> Tensor:
        return gradient @ self._weight


class MixedProjection(Projection):
    """Adding the LoRAs into 16-bit weights would round a small update away, so they run beside them, in float32."""

    def __init__(self, modules: Sequence[Any]) -> None:
        super().__init__(modules)
        self._weight = torch.cat([base.weight for base in self._bases])
        for base, part in zip(self._bases, self._weight.split(self.widths), strict=True):
            base.weight.data = part
        self._lora: tuple[Tensor, Tensor] | None = None

    def follow_lora(self, is_on: bool) -> None:
        self._lora = None
        if is_on and self._loras:
            up = torch.block_diag(*(lora.up * lora.scale for lora in self._loras))  # type: ignore[no-untyped-call, unused-ignore]
            self._lora = torch.cat([lora.down for lora in self._loras]), up

    def forward(self, inputs: Tensor, out: Tensor, residual: Tensor | None = None) -> Tensor:
        frozen = half_product(inputs, self._weight.T)
        if self._lora:
            down, up = self._lora
            frozen.addmm_(inputs @ down.T, up.T)
        if self._bias is not None:
            frozen.add_(self._bias)
        return out.copy_(frozen) if residual is None else torch.add(frozen, residual, out=out)

    def to_inputs(self, gradient: Tensor) -> Tensor:
        result = half_product(gradient, self._weight)
        if self._lora:
            down, up = self._lora
            result.addmm_(gradient @ up, down)
        return result
