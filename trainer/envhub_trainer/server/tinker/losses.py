"""Tinker's losses and data, as the learner's. Unlike envhub's own, these losses are sums over tokens."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from tinker.proto import tinker_public_pb2 as proto
from torch import Tensor

from envhub.sdk.trajectory import Tokens
from envhub_trainer.config import LossConfig
from envhub_trainer.learning.datum import Datum, NotFinite
from envhub_trainer.learning.learner import Learner
from envhub_trainer.learning.losses import Loss, LossInput
from envhub_trainer.server.config import Refusal
from envhub_trainer.server.tinker.wire import Array, Example, ModelLimits, Result, loss_result, read_examples


def _cross_entropy(logprobs: Tensor, sampled: Tensor, weights: Tensor) -> Tensor:
    return -weights * logprobs


def _importance_sampling(logprobs: Tensor, sampled: Tensor, advantages: Tensor) -> Tensor:
    return -(logprobs - sampled).exp() * advantages


def _ppo(low: float, high: float, logprobs: Tensor, sampled: Tensor, advantages: Tensor) -> Tensor:
    ratio = (logprobs - sampled).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(low, high) * advantages)


def _cispo(low: float, high: float, logprobs: Tensor, sampled: Tensor, advantages: Tensor) -> Tensor:
    return -(logprobs - sampled).exp().clamp(low, high).detach() * logprobs * advantages


@dataclass(frozen=True)
class _Definition:
    terms: Callable[..., Tensor]
    """It takes the settings, in order, and then a column each of the learner's, the sampler's and the weights."""
    columns: tuple[str, ...] = ("logprobs", "advantages")
    """What a datum has beside its targets. The last is each token's weight."""
    settings: Mapping[str, float] = field(default_factory=dict)


_LOSSES = {
    "cross_entropy": _Definition(_cross_entropy, columns=("weights",)),
    "importance_sampling": _Definition(_importance_sampling),
    "ppo": _Definition(_ppo, settings={"clip_low_threshold": 0.8, "clip_high_threshold": 1.2}),
    "cispo": _Definition(_cispo, settings={"clip_low_threshold": 0.0, "clip_high_threshold": 4.0}),
}


class Pass:
    """A `forward` or a `forward_backward`. Making it refuses bad input, before any model is touched."""

    def __init__(self, request: proto.ForwardBackwardRequest, limits: ModelLimits) -> None:
        if (loss := _LOSSES.get(request.loss_fn)) is None:
            raise Refusal(
                400,
                f"This server has no loss_fn {request.loss_fn[:100]!r}. Choose from {', '.join(_LOSSES)}, or write it "
                "for forward_backward_custom.",
            )
        self._terms = partial(loss.terms, *_settings(request, loss.settings))
        self._examples, self._forward_only = read_examples(request, loss.columns, limits), request.forward_only
        self._data = [_datum(example, loss.columns[-1]) for example in self._examples]

    def run(self, learner: Learner) -> Result:
        """If it raises, the learner's gradient cannot be trusted."""
        if self._forward_only:
            figures = learner.forward(self._data)
        else:
            loss = Loss(self._of_batch, reduce=lambda _, terms: terms.sum())
            figures = learner.forward_backward(self._data, LossConfig().part(LossConfig, loss=loss))
        if figures.get("too_long"):
            longest = max(len(example.ids) for example in self._examples)
            raise Refusal(400, f"A datum of {longest} tokens does not fit in the server's memory.")
        logprobs = learner.last_logprobs.cpu()
        sampled = torch.tensor([value for datum in self._data for call in datum.calls for value in call.logprobs])
        weights = torch.tensor([value for datum in self._data for value in datum.advantages])
        if not math.isfinite(total := self._terms(logprobs, sampled, weights).sum().item()):
            raise NotFinite
        sizes = {f"{name}:sum": figures[name] for name in ("flat_tokens", "tree_tokens") if name in figures}
        return loss_result(_by_example(logprobs, self._examples), {"loss:sum": total} | sizes)

    def _of_batch(self, batch: LossInput) -> Tensor:
        return self._terms(batch.logprobs, batch.sampler_logprobs, batch.advantages)


def _settings(request: proto.ForwardBackwardRequest, defaults: Mapping[str, float]) -> list[float]:
    given = dict(request.loss_fn_config)
    given |= {
        name: math.nan if value.HasField("text") else value.number for name, value in request.loss_fn_config_v2.items()
    }
    if unknown := given.keys() - defaults.keys():
        takes = " and ".join(defaults) or "none"
        raise Refusal(400, f"{request.loss_fn} has no loss_fn_config {min(unknown)[:100]!r}. It takes {takes}.")
    values = [given.get(name, default) for name, default in defaults.items()]
    if values and not 0 <= values[0] <= values[1]:
        raise Refusal(400, "The clip thresholds bound the ratio, so they must be numbers with 0 <= low <= high.")
    return values


def _datum(example: Example, weight: str) -> Datum:
    """Make a call for each column of targets. The calls read the same tokens, which the tree runs once."""
    columns = {name: column.reshape(len(column), -1).T for name, column in example.columns.items()}
    targets, weights = columns["target_tokens"], columns[weight].astype(float)
    # The learner reads all but a call's last sampled token, so that one only holds a place.
    first, rest = example.ids[:1], (*example.ids[1:], 0)
    sampled = columns.get("logprobs", np.zeros(targets.shape)).astype(float)
    calls = [Tokens(first, rest, tuple(logprobs), version=0) for logprobs in sampled.tolist()]
    return Datum(calls, weights.ravel().tolist(), targets=targets.ravel().tolist())


def _by_example(logprobs: Tensor, examples: Sequence[Example]) -> list[Array]:
    """Undo `_datum`'s order, and give each example its targets' shape."""
    shapes = [example.columns["target_tokens"].shape for example in examples]
    parts = logprobs.split([math.prod(shape) for shape in shapes])
    return [part.numpy().reshape(shape[::-1]).T for part, shape in zip(parts, shapes, strict=True)]
