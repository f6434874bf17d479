"""Policy losses, each a pure function of one record."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor


@dataclass(frozen=True)
class LossInput:
    """Every sampled token of a step's trained episodes. Each tensor has the shape [tokens]."""

    logprobs: Tensor
    """The learner's, with gradient."""
    sampler_logprobs: Tensor
    advantages: Tensor
    """The advantage of the token's episode."""
    episode: Tensor
    """The index of the token's episode, from 0. An episode's turns together count as one sequence."""
    episodes: int
    max_tokens: int
    clip_low: float
    clip_high: float

    def episode_means(self, values: Tensor) -> Tensor:
        """[tokens] to [episodes]."""
        sums = values.new_zeros(self.episodes).index_add(0, self.episode, values)
        return sums / torch.bincount(self.episode, minlength=self.episodes)


LossFunction: TypeAlias = Callable[[LossInput], Tensor]


@dataclass(frozen=True)
class Loss:
    terms: LossFunction
    """One term for each token."""
    reduce: Callable[[LossInput, Tensor], Tensor]
    clip: tuple[float, float] = (0.2, 0.2)
    tokenwise: bool = True
    """A token's gradient depends on no other token's log-probability."""


def _clipped(batch: LossInput, log_ratio: Tensor) -> Tensor:
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - batch.clip_low, 1 + batch.clip_high)
    return -torch.minimum(ratio * batch.advantages, clipped * batch.advantages)


def _token_ratio(batch: LossInput) -> Tensor:
    return _clipped(batch, batch.logprobs - batch.sampler_logprobs)


def _sequence_ratio(batch: LossInput) -> Tensor:
    return _clipped(batch, batch.episode_means(batch.logprobs - batch.sampler_logprobs)[batch.episode])


def _capped_weight(batch: LossInput) -> Tensor:
    weight = (batch.logprobs - batch.sampler_logprobs).exp().clamp(max=1 + batch.clip_high).detach()
    return -weight * batch.advantages * batch.logprobs


def _by_episode(batch: LossInput, terms: Tensor) -> Tensor:
    return batch.episode_means(terms).mean()


def _by_token(batch: LossInput, terms: Tensor) -> Tensor:
    return terms.mean()


def _by_constant(batch: LossInput, terms: Tensor) -> Tensor:
    return terms.sum() / (batch.episodes * batch.max_tokens)


LOSSES = {
    "grpo": Loss(_token_ratio, _by_episode),
    "dapo": Loss(_token_ratio, _by_token, clip=(0.2, 0.28)),
    "dr_grpo": Loss(_token_ratio, _by_constant),
    "gspo": Loss(_sequence_ratio, _by_episode, clip=(3e-4, 4e-4), tokenwise=False),
    "cispo": Loss(_capped_weight, _by_token, clip=(1.0, 4.0)),
}


def find_loss(loss: str | LossFunction) -> Loss:
    """A built-in loss by name, or the user's function, which returns a scalar or one term for each token."""
    return LOSSES[loss] if isinstance(loss, str) else Loss(loss, _by_token, tokenwise=False)


def kl_to_base(batch: LossInput, base_logprobs: Tensor) -> Tensor:
    """The k3 estimate for each token. The importance weight makes its gradient that of the true KL."""
    difference = base_logprobs - batch.logprobs
    return (difference.exp() - difference - 1) * (batch.logprobs - batch.sampler_logprobs).exp()


def total_loss(loss: Loss, batch: LossInput, bonus: Tensor, base_logprobs: Tensor | None, kl_weight: float) -> Tensor:
    total = loss.reduce(batch, loss.terms(batch)) - bonus.mean()
    if base_logprobs is not None:
        total = total + kl_weight * loss.reduce(batch, kl_to_base(batch, base_logprobs))
    return total
