"""One decoder layer, in three parts: before attention, attention, and after it."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from envhub_trainer.model.cuda.projection import Projection
from envhub_trainer.model.layout import Layout

_SAME_INPUT = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)


class Rotation(NamedTuple):
    """The rotary embedding of some nodes. Each table is [nodes, 1, width]."""

    cos: Tensor
    sin: Tensor
    """With its first half negated."""

    @classmethod
    def of(cls, cos: Tensor, sin: Tensor) -> "Rotation":
        """From transformers' tables, which are [1, nodes, width]."""
        first, second = sin[0, :, None].chunk(2, dim=-1)
        return cls(cos[0, :, None], torch.cat([-first, second], dim=-1))

    def turned(self, heads: Tensor) -> Tensor:
        return torch.addcmul(heads * self.cos, heads.roll(heads.shape[-1] // 2, -1), self.sin)


class Layer:
    def __init__(self, module: Any, attend: Callable[..., tuple[Tensor, None]]) -> None:
        """`attend` has transformers' interface for attention."""
        self._module, self._attention, self._attend = module, module.self_attn, attend
        qkv, output, gate_up, down = by_input(module)
        self._qkv, self._output, self._down = (Projection(one, torch.float32) for one in (qkv, output, down))
        self._gate_up = Projection(gate_up, torch.bfloat16)
        self.projections = self._qkv, self._output, self._gate_up, self._down
        heads = sum(base.out_features for base in self._qkv.bases)
        self.bytes_kept: int = 12 * module.mlp.hidden_size + 8 * heads + 8 * module.mlp.intermediate_size
        """Of each node, for the backward pass: two states in float32 and their norms in bfloat16, the heads in both
        types with attention's output, and four of the MLP's tensors in bfloat16."""

    def __call__(self, state: Tensor, rotation: Rotation, layout: Layout) -> Tensor:
        """Return the next state [nodes, width]."""
        return self.after(state, self.attend(*self.before(state, rotation), layout=layout))

    def before(self, state: Tensor, rotation: Rotation) -> list[Tensor]:
        """Return the queries, keys and values, each [nodes, heads, width] in bfloat16."""
        projected = self._qkv(normed(state, self._module.input_layernorm))
        query, key, value = (part.view(len(state), -1, self._attention.head_dim) for part in projected)
        if hasattr(self._attention, "q_norm"):
            query, key = normed(query, self._attention.q_norm), normed(key, self._attention.k_norm)
        return [part.bfloat16() for part in (rotation.turned(query), rotation.turned(key), value)]

    def attend(self, *heads: Tensor, layout: Layout) -> Tensor:
        """Return the mixed values [nodes, heads * width]."""
        by_head = (part.transpose(0, 1)[None] for part in heads)
        return self._attend(self._attention, *by_head, None, self._attention.scaling, layout)[0][0].flatten(1)

    def after(self, state: Tensor, mixed: Tensor) -> Tensor:
        state = state + self._output(mixed)[0]
        gate, up = self._gate_up(normed(state, self._module.post_attention_layernorm))
        return state + self._down(silu(gate) * up)[0]


def by_input(module: Any) -> list[list[Any]]:
    """Group a layer's linear modules by the input that they read."""
    return [[attrgetter(name)(module) for name in names] for names in _SAME_INPUT]


def normed(state: Tensor, norm: Any) -> Tensor:
    return rms_norm(state, state.shape[-1:], norm.weight, norm.variance_epsilon)
