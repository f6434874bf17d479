"""Attention over a token tree, plugged into transformers' attention interface.

Queries go in blocks, and each block sees only the keys that are ancestors of its tokens. So no mask spans the whole
tree, and unrelated branches cost each other little. Over long sequences the blocks' masks would still add up to a dense
one, so there each is built, used and dropped, and again in the backward pass.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from envhub_trainer.tokens.tree import Branch, TokenTree

IMPLEMENTATION = "envhub_tree"
_BLOCK = 256
_MASK_ENTRIES_KEPT = 1 << 23


class Unsupported(Exception):
    """The model's attention needs something that a tree cannot give."""


class NodeCache:
    """Tensors with one row for each node of a tree: every layer's keys and values, and the last hidden states."""

    def __init__(self) -> None:
        self._tensors: dict[Any, Tensor] = {}

    def write(self, name: Any, start: int, values: Tensor) -> Tensor:
        """Store `values` [..., nodes, width] from node `start` on, and return all nodes so far."""
        end = start + values.shape[-2]
        stored = self._tensors.get(name)
        if stored is None or stored.shape[-2] < end:
            grown = values.new_empty((*values.shape[:-2], max(256, end + end // 2), values.shape[-1]))
            if stored is not None:
                grown[..., :start, :] = stored[..., :start, :]
            stored = self._tensors[name] = grown
        stored[..., start:end, :] = values
        return stored[..., :end, :]

    def read(self, name: Any, nodes: list[int]) -> Tensor:
        return self._tensors[name][..., nodes, :]

    def keep(self, nodes: list[int]) -> None:
        """Renumber: node `nodes[i]` becomes node i, and the others are forgotten."""
        for name in self._tensors:
            self._tensors[name] = self.read(name, nodes)


@dataclass
class _Block:
    keys: Tensor | slice
    related: Tensor  # [branches, keys]: the key is on that branch's path
    branch: Tensor  # [queries]
    query_depths: Tensor  # [queries, 1]
    key_depths: Tensor  # [keys]
    _masks: dict[int | None, Tensor] = field(default_factory=dict)

    def mask(self, window: int | None, dtype: torch.dtype, keep: bool) -> Tensor:
        """Additive, so that all layers can share it: given booleans, each would keep a float copy of its own."""
        if window in self._masks:
            return self._masks[window]
        visible = self.related[self.branch] & (self.key_depths <= self.query_depths)
        if window is not None:
            visible &= self.key_depths > self.query_depths - window
        mask = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
        return self._masks.setdefault(window, mask) if keep else mask


class Layout:
    """One forward pass over the fresh nodes of `branches`, which are consecutive. Earlier nodes are in `cache`."""

    def __init__(
        self, tree: TokenTree, branches: Sequence[Branch], device: torch.device, cache: NodeCache | None = None
    ) -> None:
        branches = [branch for branch in branches if branch.fresh]
        self.cache = cache
        self.start, end = branches[0].path[-branches[0].fresh], branches[-1].path[-1] + 1
        self.ids = torch.tensor([tree.tokens[self.start : end]], device=device)
        self.positions = torch.tensor([tree.depths[self.start : end]], device=device)
        paths = [np.asarray(branch.path) for branch in branches]
        owners = np.repeat(np.arange(len(branches)), [branch.fresh for branch in branches])
        self.blocks = [self._block(paths, owners, first, device) for first in range(0, len(owners), _BLOCK)]
        self.is_long = _BLOCK * sum(len(block.key_depths) for block in self.blocks) > _MASK_ENTRIES_KEPT

    def _block(self, paths: list[Any], owners: Any, first: int, device: torch.device) -> _Block:
        owners = owners[first : first + _BLOCK]
        queries = slice(first, first + len(owners))
        seen = [path[path < self.start + queries.stop] for path in paths[owners[0] : owners[-1] + 1]]
        keys = np.unique(np.concatenate(seen))
        related = np.zeros((len(seen), len(keys)), dtype=bool)
        depths = np.empty(len(keys), dtype=np.int64)
        for row, path in enumerate(seen):
            columns = np.searchsorted(keys, path)
            related[row, columns], depths[columns] = True, np.arange(len(path))
        consecutive = keys[-1] - keys[0] + 1 == len(keys)
        return _Block(
            slice(int(keys[0]), int(keys[-1]) + 1) if consecutive else torch.as_tensor(keys, device=device),
            torch.as_tensor(related, device=device),
            torch.as_tensor(owners - owners[0], device=device),
            self.positions[0, queries, None],
            torch.as_tensor(depths, device=device),
        )


def _tree_attention(
    module: Any,
    query: Tensor,  # [1, heads, nodes, width]
    key: Tensor,  # [1, key heads, nodes, width]
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    envhub_layout: Layout | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if envhub_layout is None or any(options.get(name) is not None for name in ("s_aux", "position_bias")):
        raise Unsupported
    if envhub_layout.cache is not None:
        key = envhub_layout.cache.write(("key", id(module)), envhub_layout.start, key)
        value = envhub_layout.cache.write(("value", id(module)), envhub_layout.start, value)
    window, is_long = _window(module, options), envhub_layout.is_long

    def attend(block: _Block, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = _select(key, block.keys), _select(value, block.keys)
        mask = block.mask(window, query.dtype, keep=not is_long)
        return _attend(query, keys, values, mask, scaling, options.get("softcap"))

    run = partial(checkpoint, attend, use_reentrant=False) if is_long and torch.is_grad_enabled() else attend
    queries = query.split(_BLOCK, dim=2)
    outputs = [run(block, part, key, value) for block, part in zip(envhub_layout.blocks, queries, strict=True)]
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1), None


def _select(tensor: Tensor, nodes: Tensor | slice) -> Tensor:
    return tensor[:, :, nodes] if isinstance(nodes, slice) else tensor.index_select(2, nodes)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None, cap: float | None) -> Tensor:
    if cap is None and query.device.type == "cpu":
        return scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=scale, enable_gqa=True)
    # With a mask, CUDA's fused kernels want as many key heads as query heads.
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    if cap is None:
        return scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=scale)
    scores = query @ key.transpose(2, 3) * (query.shape[-1] ** -0.5 if scale is None else scale)
    return (torch.tanh(scores / cap) * cap + mask).softmax(-1, dtype=torch.float32).to(value.dtype) @ value


def _window(module: Any, options: dict[str, Any]) -> int | None:
    # A converted checkpoint may carry a sliding_window that its architecture never builds a mask for.
    if not hasattr(sys.modules[type(module).__module__], "create_sliding_window_causal_mask"):
        return None
    if "sliding_window" in options:
        return options["sliding_window"]  # type: ignore[no-any-return]
    kinds = getattr(module.config, "layer_types", None)
    slides = not kinds or kinds[module.layer_idx] == "sliding_attention"
    return getattr(module.config, "sliding_window", None) if slides else None


AttentionInterface.register(IMPLEMENTATION, _tree_attention)
