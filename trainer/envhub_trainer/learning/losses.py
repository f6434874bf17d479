"""Losses, each a pure function of one record, and the terms that may be added to them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from envhub_trainer.config import LossConfig
from envhub_trainer.learning.batch import Batch
from envhub_trainer.learning.datum import NOT_SAMPLED
from envhub_trainer.learning.scores import Measures
from envhub_trainer.model.layout import upload

_ROUNDING = 1e-4


@dataclass(frozen=True)
class LossInput:
    """Every sampled token of a step's trained episodes. Each tensor has the shape [tokens]."""

    logprobs: Tensor
    """The learner's, with gradient."""
    sampler_logprobs: Tensor
    advantages: Tensor
    """By default, that of the token's episode."""
    episode: Tensor
    """The index of the token's episode, from 0. An episode's turns together count as one sequence."""
    episodes: int
    max_tokens: int
    clip_low: float
    clip_high: float

    def episode_means(self, values: Tensor) -> Tensor:
        """[tokens] to [episodes]."""
        sums = values.new_zeros(self.episodes).index_add(0, self.episode, values)
        # bincount would wait for a GPU.
        return sums / self.episode.new_zeros(self.episodes).index_add(0, self.episode, torch.ones_like(self.episode))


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
    """GSPO-token: the sequence's ratio with each token's own gradient, so that advantages may differ by token."""
    fixed = batch.logprobs.detach()
    log_ratio = batch.episode_means(fixed - batch.sampler_logprobs)[batch.episode]
    return _clipped(batch, log_ratio + (batch.logprobs - fixed))


def _capped_weight(batch: LossInput) -> Tensor:
    weight = (batch.logprobs - batch.sampler_logprobs).exp().clamp(max=1 + batch.clip_high).detach()
    return -weight * batch.advantages * batch.logprobs


def _cross_entropy(batch: LossInput) -> Tensor:
    return -batch.advantages * batch.logprobs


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
    "cross_entropy": Loss(_cross_entropy, _by_token),
}


def find_loss(loss: str | LossFunction | Loss) -> Loss:
    """Find a built-in loss by name, or wrap the user's function, which returns a scalar or one term for each token."""
    if isinstance(loss, Loss):
        return loss
    return LOSSES[loss] if isinstance(loss, str) else Loss(loss, _by_token, tokenwise=False)


def kl_to_base(batch: LossInput, base_logprobs: Tensor) -> Tensor:
    """Estimate the KL divergence (k3) for each token. The importance weight makes its gradient that of the true KL."""
    difference = base_logprobs - batch.logprobs
    return (difference.exp() - difference - 1) * (batch.logprobs - batch.sampler_logprobs).exp()


def total_loss(loss: Loss, batch: LossInput, bonus: Tensor, base_logprobs: Tensor | None, kl_weight: float) -> Tensor:
    total = loss.reduce(batch, loss.terms(batch)) - bonus.mean()
    if base_logprobs is not None:
        total = total + kl_weight * loss.reduce(batch, kl_to_base(batch, base_logprobs))
    return total


class Objective:
    """A loss and its added terms, on one batch. `scores` are always the [3, tokens] of `Batch.score`."""

    def __init__(self, config: LossConfig, batch: Batch, min_clip: float) -> None:
        """`min_clip` widens a default range that rounding alone would leave."""
        self._config, self._batch, self._loss = config, batch, find_loss(config.loss)
        given = zip((config.clip_low, config.clip_high), self._loss.clip, strict=True)
        self._clip = [max(default, min_clip) if clip is None else clip for clip, default in given]
        self.measures = Measures(bool(config.entropy_weight), bool(config.spread_weight))
        self._not_sampled = upload(batch.versions == NOT_SAMPLED, batch.targets.device)
        self.tokenwise, self.needs_reference = self._loss.tokenwise, bool(config.kl_weight)
        self.imitates = config.loss == "cross_entropy"

    def value(self, scores: Tensor, reference: Tensor | None) -> Tensor:
        """`reference` holds the log-probabilities of the model that the KL term pulls towards."""
        config, (logprobs, entropy, spread) = self._config, scores
        bonus = config.entropy_weight * entropy + config.spread_weight * spread * self._batch.explores
        return total_loss(self._loss, self._input(logprobs), bonus, reference, config.kl_weight)

    def statistics(self, scores: Tensor, reference: Tensor | None) -> tuple[dict[str, float], float]:
        """Return the figures to report, and the slope: the loss's fall if each token moves by 1 as it is pulled."""
        logprobs = scores[0].clone().requires_grad_()
        figures = {"loss": self.value(scores, reference).item()}
        if reference is not None:
            figures["kl"] = kl_to_base(self._input(scores[0]), reference).mean().item()
        plain = total_loss(self._loss, self._input(logprobs), torch.zeros_like(logprobs), None, 0.0)
        (pull,) = torch.autograd.grad(plain, logprobs)
        figures["clip_fraction"] = ((pull == 0) & (self._batch.advantages != 0)).float().mean().item()
        return figures, pull.abs().sum().item() + self._config.entropy_weight + self._config.spread_weight

    def _input(self, logprobs: Tensor) -> LossInput:
        batch, sampled = self._batch, self._batch.sampler_logprobs
        # Rounding depends on what else was being sampled. Left in the ratios, it would make runs unrepeatable.
        sampled = torch.where(self._not_sampled | ((logprobs - sampled).abs() < _ROUNDING), logprobs.detach(), sampled)
        sizes = batch.episodes, self._config.max_tokens
        return LossInput(logprobs, sampled, batch.advantages, batch.episode, *sizes, *self._clip)
