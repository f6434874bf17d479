"""One decoder layer, forwards and backwards."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from envhub_trainer.model.attention import window_of
from envhub_trainer.model.cpu.attention import Heads, TreeAttention
from envhub_trainer.model.cpu.projection import Projection


class Rotation:
    """The rotary embedding of some nodes."""

    def __init__(self, cos: Tensor, sin: Tensor) -> None:
        self.cos, self.sin = (table[:, None, : table.shape[1] // 2] for table in (cos, sin))

    def turn(self, heads: Tensor, sign: int = 1) -> None:
        """In place, on [nodes, heads, width]. The opposite `sign` is the inverse, and so carries a gradient back."""
        first, second = heads.chunk(2, dim=-1)
        crossed = first * self.sin
        first.mul_(self.cos).addcmul_(second, self.sin, value=-sign)
        second.mul_(self.cos).add_(crossed, alpha=sign)


class Layer:
    """All that the backward pass needs of a node is one row of activations, in the parts that `_widths` has."""

    def __init__(self, module: Any, projection: Callable[[list[Any]], Projection]) -> None:
        attention, mlp = module.self_attn, module.mlp
        self._qkv = projection([attention.q_proj, attention.k_proj, attention.v_proj])
        self._output = projection([attention.o_proj])
        self._gate_up = projection([mlp.gate_proj, mlp.up_proj])
        self._down = projection([mlp.down_proj])
        self.projections = [self._qkv, self._output, self._gate_up, self._down]
        self._first_norm, self._second_norm = module.input_layernorm.weight, module.post_attention_layernorm.weight
        self._epsilon = module.input_layernorm.variance_epsilon
        (queries, keys, _), width, hidden = self._qkv.widths, attention.head_dim, len(self._first_norm)
        self._heads = Heads(keys // width, queries // keys, width, attention.scaling, window_of(attention, {}))
        self._turned = queries + keys
        self._head_norm = None
        if hasattr(attention, "q_norm"):
            scales = attention.q_norm.weight.repeat(queries // width), attention.k_norm.weight.repeat(keys // width)
            self._head_norm = torch.cat(scales).view(-1, width)
        unnormed = 0 if self._head_norm is None else self._turned
        self._widths = [queries + 2 * keys, unnormed, hidden, queries, hidden, sum(self._gate_up.widths)]
        self.width = sum(self._widths)
        self.pair_columns = slice(queries, queries + 2 * keys)

    def forward(
        self,
        state: Tensor,
        activations: Tensor,
        rotation: Rotation,
        attention: TreeAttention,
        all_pairs: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """The next state. It fills `activations`, from which `all_pairs` gives the whole tree's keys and values."""
        projected, unnormed, before, mixed, middle, gate_up = activations.split(self._widths, dim=1)
        before.copy_(state)
        self._qkv.forward(self._normed(state, self._first_norm), projected)
        turned = self._by_head(projected)
        if self._head_norm is not None:
            self._by_head(unnormed).copy_(turned)
            turned.copy_(self._normed(turned, None) * self._head_norm)
        rotation.turn(turned)
        attention.forward(self._heads, projected[:, : mixed.shape[1]], all_pairs(activations), mixed)
        self._output.forward(mixed, middle, state)
        gate, up = self._gate_up.forward(self._normed(middle, self._second_norm), gate_up).chunk(2, dim=1)
        return self._down.forward(silu(gate).mul_(up), torch.empty_like(state), middle)

    def inputs_after_attention(self, activations: Tensor) -> list[Tensor]:
        """Of the output, gate, up and down matrices."""
        *_, mixed, middle, gate_up = activations.split(self._widths, dim=1)
        (gate, up), normed = gate_up.chunk(2, dim=1), self._normed(middle, self._second_norm)
        return [mixed, normed, normed, silu(gate).mul_(up)]

    def backward(
        self, gradient: Tensor, activations: Tensor, rotation: Rotation, attention: TreeAttention, is_first: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """The gradient of the state before, which the first layer has no use for, and those of the LoRAs' factors.

        The MLP's part runs in the type of `activations`. Norms and the residual stream stay in float32.
        """
        projected, unnormed, before, mixed, middle, gate_up = activations.split(self._widths, dim=1)
        (gate, up), of_gate_up = gate_up.chunk(2, dim=1), gate_up.new_empty(gate_up.shape)
        (of_gate, of_up), opened = of_gate_up.chunk(2, dim=1), silu(gate)
        of_product, of_down = self._down.backward(opened * up, gradient)
        torch.mul(of_product, opened, out=of_up)
        torch.ops.aten.silu_backward.grad_input(of_product.mul_(up), gate, grad_input=of_gate)

        norm = _Norm(middle, self._second_norm, self._epsilon)
        of_normed, of_mlp = self._gate_up.backward(norm.output(), of_gate_up)
        gradient = norm.backward(of_normed).add_(gradient)

        of_mixed, of_output = self._output.backward(mixed, gradient)
        of_projected = attention.backward(self._heads, projected.float(), mixed.float(), of_mixed.float())
        rotation.turn(of_turned := self._by_head(of_projected), -1)
        if self._head_norm is not None:
            of_turned.copy_(_Norm(self._by_head(unnormed), self._head_norm, self._epsilon).backward(of_turned))

        norm = _Norm(before, self._first_norm, self._epsilon)
        of_normed, of_qkv = self._qkv.backward(norm.output(), of_projected, to_inputs=not is_first)
        if not is_first:
            gradient = norm.backward(of_normed).add_(gradient)
        return gradient, [*of_qkv, *of_output, *of_mlp, *of_down]

    def _by_head(self, projected: Tensor) -> Tensor:
        """The queries and the keys, as [nodes, heads, width]."""
        return projected[:, : self._turned].view(len(projected), -1, self._heads.width)

    def _normed(self, state: Tensor, scale: Tensor | None) -> Tensor:
        return rms_norm(state, state.shape[-1:], scale, self._epsilon)


class _Norm:
    def __init__(self, inputs: Tensor, scale: Tensor, epsilon: float) -> None:
        inputs = inputs.float()
        self._inverse = inputs.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
        self._unit, self._scale = inputs * self._inverse, scale

    def output(self) -> Tensor:
        return self._unit * self._scale

    def backward(self, gradient: Tensor) -> Tensor:
        """It may overwrite `gradient`."""
        gradient = gradient.float()
        along = (gradient.mul_(self._scale) * self._unit).mean(-1, keepdim=True)
        return gradient.addcmul_(self._unit, along, value=-1).mul_(self._inverse)
