"""Attention over a token tree, plugged into transformers' attention interface."""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from envhub_trainer.model.layout import Block, Layout

IMPLEMENTATION = "envhub_tree"


class Unsupported(Exception):
    """The model's attention needs something that a tree cannot give."""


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
    window, is_long = window_of(module, options), envhub_layout.is_long

    def attend(block: Block, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = _select(key, block.keys), _select(value, block.keys)
        mask = block.mask(window, query.dtype, keep=not is_long)
        return _attend(query, keys, values, mask, scaling, options.get("softcap"))

    run = partial(checkpoint, attend, use_reentrant=False) if is_long and torch.is_grad_enabled() else attend
    queries = query.split([len(block.branch) for block in envhub_layout.blocks], dim=2)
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


def window_of(module: Any, options: dict[str, Any]) -> int | None:
    # A converted checkpoint may carry a sliding_window that its architecture never builds a mask for.
    if not hasattr(sys.modules[type(module).__module__], "create_sliding_window_causal_mask"):
        return None
    if "sliding_window" in options:
        return options["sliding_window"]  # type: ignore[no-any-return]
    kinds = getattr(module.config, "layer_types", None)
    slides = not kinds or kinds[module.layer_idx] == "sliding_attention"
    return getattr(module.config, "sliding_window", None) if slides else None


AttentionInterface.register(IMPLEMENTATION, _tree_attention)
