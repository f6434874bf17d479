"""Linear layers that read the same input, with their LoRAs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from envhub_trainer.model.guest_lora import Factors, factors_of
from envhub_trainer.model.precision import float32_product


class Projection:
    """It multiplies by a bfloat16 copy of the LoRAs. Their gradients are float32."""

    def __init__(self, modules: Sequence[Any], dtype: torch.dtype) -> None:
        """`dtype` is that of its outputs."""
        self.bases, self._dtype = [getattr(module, "base_layer", module) for module in modules], dtype
        self._adapted = [module for module in modules if hasattr(module, "base_layer")]
        self.loras: list[Factors] = []
        self.ups = [torch.empty_like(factors_of(module).up, dtype=torch.bfloat16) for module in self._adapted]
        """Each with its scale in it."""
        self.ranks = [up.shape[1] for up in self.ups]
        # Not where the base is, which may be the host while vLLM has its turn.
        self.down = self.ups[0].new_empty((sum(self.ranks), self.bases[0].in_features)) if self.ups else torch.empty(0)

    def follow_lora(self, is_on: bool) -> None:
        """Copy the LoRAs' current values, or zeros, to where a CUDA graph reads them."""
        self.loras = [factors_of(module) for module in self._adapted]
        if not self.loras:
            return
        for lora, down, up in zip(self.loras, self.down.split(self.ranks), self.ups, strict=True):
            down.copy_(lora.down)
            up.copy_(lora.up * (lora.scale * is_on))

    def __call__(self, inputs: Tensor) -> tuple[Tensor, ...]:
        """Return each layer's output [nodes, width]."""
        if not torch.is_grad_enabled():
            return self.forward(inputs.bfloat16())[0]
        factors = (factor for lora in self.loras for factor in (lora.down, lora.up))
        outputs: tuple[Tensor, ...] = _Differentiable.apply(self, inputs.bfloat16(), *factors)  # type: ignore[no-untyped-call]
        return outputs

    def forward(self, inputs: Tensor) -> tuple[tuple[Tensor, ...], Sequence[Tensor]]:
        """Return the outputs, and the LoRAs' narrow middles."""
        middles = (inputs @ self.down.T).split(self.ranks, dim=1) if self.ranks else ()
        outputs = []
        for index, base in enumerate(self.bases):
            # An addmm in bfloat16 would be quicker, but Hopper rounds its product first, and drops a small update.
            output = float32_product(inputs, base.weight.T)
            if base.bias is not None:
                output += base.bias
            if middles:
                total = output if self._dtype == output.dtype else torch.empty_like(output, dtype=self._dtype)
                output = torch.add(output, middles[index] @ self.ups[index].T, out=total)
            outputs.append(output.to(self._dtype))
        return tuple(outputs), middles


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, projection: Projection, inputs: Tensor, *factors: Tensor) -> tuple[Tensor, ...]:
        outputs, middles = projection.forward(inputs)
        context.projection = projection
        context.save_for_backward(inputs, *middles)
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        projection, (inputs, *middles) = context.projection, context.saved_tensors
        gradients = tuple(gradient.bfloat16() for gradient in gradients)
        of_inputs, of_factors = None, []
        if projection.loras:
            of_middles = torch.cat([one @ up for one, up in zip(gradients, projection.ups, strict=True)], dim=1)
            of_downs = float32_product(of_middles.T, inputs).split(projection.ranks)
            for lora, gradient, middle, of_down in zip(projection.loras, gradients, middles, of_downs, strict=True):
                of_factors += [of_down, float32_product(gradient.T, middle).mul_(lora.scale)]
        if context.needs_input_grad[1]:
            of_inputs = of_middles @ projection.down if projection.loras else torch.zeros_like(inputs)
            for base, gradient in zip(projection.bases, gradients, strict=True):
                of_inputs.addmm_(gradient, base.weight)
        return None, of_inputs, *of_factors
