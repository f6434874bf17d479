"""Tree attention in one or two flash attention calls a layer, with no mask and no wait for the device.

It calls the two operators behind `torch.nn.attention.varlen`. That function passes no gradient through the log-sum-exp,
which merging two calls needs, and it would keep every gathered key for the backward pass.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from envhub_trainer.model.attention import AttentionSpec, Unsupported, register
from envhub_trainer.model.cuda.spans import Spans, plan_calls
from envhub_trainer.model.layout import Layout

_WIDEST_HEAD = 256
_OLDEST_GPU = (8, 0)
_FEW_KEYS_IN_DECODING = 16_384


def require_flash(specs: Iterable[AttentionSpec], device: torch.device, dtype: torch.dtype) -> None:
    """Raise `Unsupported` unless flash attention can run layers like these."""
    if dtype not in FLASH:
        raise Unsupported("flash attention needs 16 bits, such as dtype=mixed")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < _OLDEST_GPU:
        raise Unsupported("flash attention needs an Ampere GPU or a newer one")
    if device.type == "cuda" and not torch.backends.cuda.is_flash_attention_available():
        raise Unsupported("this build of torch has no flash attention")
    for spec in specs:
        if spec.cap is not None:
            raise Unsupported("torch's flash attention cannot cap scores, as this model does")
        if spec.width != spec.value_width or spec.width > _WIDEST_HEAD or spec.width % 8:
            raise Unsupported(
                f"flash attention needs keys and values of one width, a multiple of 8 up to {_WIDEST_HEAD}, and this "
                f"model has {spec.width} and {spec.value_width}"
            )


def attend_with_flash(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, spec: AttentionSpec, dtype: torch.dtype
) -> Tensor:
    """It is a `Kernel`, once given the `dtype` of its products."""
    if spec.window not in layout.plans:
        few_keys = 0 if layout.cache is None else _FEW_KEYS_IN_DECODING
        layout.plans[spec.window] = plan_calls(layout.branches, spec.window, query.device, few_keys)
    by_node = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    output: Tensor = _Flash.apply(*by_node, layout.plans[spec.window], spec.scale, dtype)  # type: ignore[no-untyped-call]
    return output[None]


class _Flash(torch.autograd.Function):
    """Tensors are [nodes, heads, width], but for the log-sum-exp of the scores, which is [heads, nodes]."""

    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, value: Tensor, calls: list[Spans], scale: float, dtype: torch.dtype
    ) -> Tensor:
        inputs = [tensor.to(dtype) for tensor in (query, key, value)]
        (output, logsumexp, *random_state), *others = (_forward(spans, inputs, scale) for spans in calls)
        for spans, (part, part_logsumexp, *_) in zip(calls[1:], others, strict=True):
            # A softmax over two sets of keys is the mean of their own, weighted by their sums of exponentials.
            total = torch.logaddexp(_take(logsumexp, spans.queries, 1), part_logsumexp)
            weight = (part_logsumexp - total).exp_().T[:, :, None]
            merged = _take(output, spans.queries).float().lerp_(part.float(), weight)
            _put(output, spans.queries, merged.to(dtype))
            _put(logsumexp, spans.queries, total, 1)
        context.save_for_backward(*inputs, output, logsumexp, *random_state)
        context.calls, context.scale = calls, scale
        return output.to(query.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Given the merged output and log-sum-exp, each call's backward pass yields its share of the gradients."""
        query, key, value, output, logsumexp, *random_state = context.saved_tensors
        peak = None
        if query.dtype == torch.float16:  # Gradients would underflow its narrow range.
            peak = gradient.abs().amax().float().clamp_(min=1e-30)
            gradient = gradient / peak
        gradient = gradient.to(query.dtype)

        def shares_of(spans: Spans) -> Any:
            return torch.ops.aten._flash_attention_backward(
                _take(gradient, spans.queries),
                *_gather(spans, [query, key, value]),
                _take(output, spans.queries),
                _take(logsumexp, spans.queries, 1),
                *_sequences(spans),
                *random_state,
                **_options(spans, context.scale),
            )

        if peak is None and len(context.calls) == 1 and context.calls[0].keys is None:  # Nothing is shared.
            return *shares_of(context.calls[0]), None, None, None
        # A prompt's keys get a share from every branch, which 16 bits would add up badly.
        sums = [tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in (query, key, value)]
        for spans in context.calls:
            shares = shares_of(spans)
            for total, index, share in zip(sums, (spans.queries, spans.keys, spans.keys), shares, strict=True):
                if index is None:
                    total.add_(share)
                else:
                    total.index_add_(0, index, share.float())
        return *(total if peak is None else total.mul_(peak) for total in sums), None, None, None


def _forward(spans: Spans, inputs: list[Tensor], scale: float) -> tuple[Tensor, ...]:
    """Return the output, the log-sum-exp, and two tensors of random state that the backward operator asks for."""
    results = torch.ops.aten._flash_attention_forward(
        *_gather(spans, inputs), *_sequences(spans), return_debug_mask=False, **_options(spans, scale)
    )
    return tuple(results[:4])


def _gather(spans: Spans, inputs: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = inputs
    return _take(query, spans.queries), _take(key, spans.keys), _take(value, spans.keys)


def _sequences(spans: Spans) -> tuple[Any, ...]:
    """The operators' arguments from `cum_seq_q` to `is_causal`. A window implies its own causal mask."""
    dropout, is_causal = 0.0, spans.is_causal and spans.window is None
    return spans.query_starts, spans.key_starts, spans.most_queries, spans.most_keys, dropout, is_causal


def _options(spans: Spans, scale: float) -> dict[str, Any]:
    """The operators' window leaves out the query's own position, and transformers' counts it."""
    left, right = (-1, -1) if spans.window is None else (spans.window - 1, 0)
    return {"scale": scale, "window_size_left": left, "window_size_right": right}


def _take(tensor: Tensor, index: Tensor | None, dim: int = 0) -> Tensor:
    return tensor.contiguous() if index is None else tensor.index_select(dim, index)


def _put(tensor: Tensor, index: Tensor | None, values: Tensor, dim: int = 0) -> None:
    if index is None:
        tensor.copy_(values)
    else:
        tensor.index_copy_(dim, index, values)


FLASH = {
    dtype: register(f"envhub_tree_fused_{name}", partial(attend_with_flash, dtype=dtype), dtype)
    for name, dtype in (("bfloat16", torch.bfloat16), ("float16", torch.float16))
}
"""For each type of product. Transformers would treat a name with "flash" in it as one of its own."""
