"""One update of the LoRA. The local sampler may run meanwhile, until the weights change."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from envhub.errors import EnvhubError
from envhub.sdk.trajectory import Tokens
from envhub_trainer.learning.batch import Batch, Chunk, inputs
from envhub_trainer.learning.losses import LOSSES, Loss, LossInput, kl_to_base, total_loss
from envhub_trainer.learning.natural import natural_step
from envhub_trainer.learning.scores import Bonus
from envhub_trainer.learning.team import Team
from envhub_trainer.model.hardware import free_unused_memory, is_out_of_memory
from envhub_trainer.model.last_layer import LastLayer, unfit
from envhub_trainer.model.network import Network

_ROUNDING = 1e-4
_NO_BONUS = Bonus()

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Example:
    calls: Sequence[Tokens]
    advantage: float


@dataclass(frozen=True)
class Objective:
    loss: Loss
    clip_low: float
    clip_high: float
    max_tokens: int = 256
    kl_weight: float = 0.0
    entropy_weight: float = 0.0
    spread_weight: float = 0.0
    natural_step: float = 0.0
    """Unless 0, the update is a natural step of this size on the last layer, in place of AdamW's on all."""


class NotFinite(EnvhubError):
    """The step was not applied."""


@dataclass
class _NoRoom(Exception):
    chunk: Chunk


class Learner:
    def __init__(self, network: Network, token_budget: int, from_base: bool = True, team: Team | None = None) -> None:
        """The KL term pulls towards the base model, or else towards the LoRA as it is now."""
        self.network, self.token_budget, self._team = network, token_budget, team or Team()
        self._lora = list(network.parameters().values())
        self.optimizer = torch.optim.AdamW(self._lora, betas=(0.9, 0.99), weight_decay=0.0)
        self._natural: Callable[[], None] | None = None
        self._team.spread(self._lora)
        self._start = None if from_base else [value.detach().clone() for value in self._lora]

    def backward(self, goal: Objective, examples: Sequence[Example], version: int) -> dict[str, float]:
        """Compute the gradient, and return statistics, which have no `loss` if no episode fitted in memory.

        `version` is that of the weights now.
        """
        # A user's loss may be a lambda, which cannot be sent. Every process has its own copy.
        sent = vars(goal) if goal.loss in LOSSES.values() else vars(goal) | {"loss": None}
        self._together("backward", sent, examples, version)

        def attempt(batch: Batch, kept: list[int]) -> dict[str, float]:
            return self._gradient(goal, batch, [examples[index].advantage for index in kept], version)

        return self._in_memory([example.calls for example in examples], attempt)

    def imitate(self, conversations: Sequence[Sequence[Tokens]]) -> dict[str, float]:
        """Compute the gradient of the replies' mean negative log-likelihood, and return statistics."""

        def attempt(batch: Batch, _: list[int]) -> dict[str, float]:
            logprobs, _bonus = self._through(batch, lambda _, live, __: -live.sum() / len(batch.targets))
            return {"loss": -logprobs.mean().item(), "flat_tokens": batch.flat_tokens, "tree_tokens": batch.tree_tokens}

        if "loss" not in (statistics := self._in_memory(conversations, attempt)):
            raise EnvhubError("No conversation of this batch fits in memory. Lower max_context, to leave them out.")
        return statistics

    def step(self, learning_rate: float, max_grad_norm: float) -> float:
        """Apply the gradient, and return its norm before clipping."""
        with self.network.exclusive():
            norm = torch.nn.utils.clip_grad_norm_(self._lora, math.inf if self._natural else max_grad_norm)
            if not norm.isfinite():
                raise NotFinite("The gradient is not finite, so it was not applied. Lower the learning rate.")
            for group in self.optimizer.param_groups:
                group["lr"] = learning_rate
            (self._natural or self.optimizer.step)()
            self._forget_gradient()
        return norm.item()

    def compare(self, calls: Sequence[Tokens], version: int) -> dict[str, float]:
        """The gaps to the sampler alone, for a step that has nothing to learn from."""
        self._together("compare", calls, version)
        return self._in_memory([calls], lambda batch, _: _gaps(batch, self._through(batch)[0], version))

    def logprobs(self, ids: Sequence[int], base: bool = False) -> list[float]:
        """Of each token after the first, with the LoRA or without."""
        self._together("logprobs", ids, base)
        with self.network.exclusive(), self.network.with_lora_as(None) if base else nullcontext():
            return self.network.logprobs(ids)

    @cached_property
    def _takes_natural_steps(self) -> bool:
        if reason := unfit(self.network.base):
            log.warning("natural_step is left out, and AdamW goes on: %s.", reason)
        return not reason

    def _forget_gradient(self) -> None:
        self.optimizer.zero_grad()
        self._natural = None

    def _together(self, *order: Any) -> None:
        self._team.order(*order)
        self._team.spread(self._lora)

    def _in_memory(
        self, episodes: Sequence[Sequence[Tokens]], attempt: Callable[[Batch, list[int]], dict[str, float]]
    ) -> dict[str, float]:
        """Out of memory, halve the budget for good. If one sequence alone is too much, leave out those as long."""
        kept, statistics = list(range(len(episodes))), dict[str, float]()
        while kept:
            self._forget_gradient()
            try:
                batch = Batch([episodes[index] for index in kept], self.network, self.token_budget, self._team.size)
                statistics = attempt(batch, kept)
                break
            except _NoRoom as full:
                size, longest = full.chunk.size, max(map(len, full.chunk.sequences))
            free_unused_memory()
            if size > longest:
                self.token_budget = min(self.token_budget, size) // 2
                log.warning("Out of memory. The token budget is now %d.", self.token_budget)
            else:
                kept = [index for index in kept if all(len(inputs(call)) < size for call in episodes[index])]
        return statistics | ({"too_long": len(episodes) - len(kept)} if len(kept) < len(episodes) else {})

    def _gradient(self, goal: Objective, batch: Batch, by_episode: list[float], version: int) -> dict[str, float]:
        sampled, base = batch.sampler_logprobs, None
        advantages = sampled.new_tensor(by_episode)[batch.episode]

        def record(logprobs: Tensor) -> LossInput:
            # Rounding depends on what else was being sampled. Left in the ratios, it would make runs unrepeatable.
            theirs = torch.where((logprobs - sampled).abs() < _ROUNDING, logprobs.detach(), sampled)
            sizes = len(by_episode), goal.max_tokens, goal.clip_low, goal.clip_high
            return LossInput(logprobs, theirs, advantages, batch.episode, *sizes)

        def whole(logprobs: Tensor, bonus: Tensor) -> Tensor:
            return total_loss(goal.loss, record(logprobs), bonus, base, goal.kl_weight)

        def with_live(at: Tensor, logprobs: Tensor, bonus: Tensor) -> Tensor:
            return whole(others.index_copy(0, at, logprobs), torch.zeros_like(others).index_copy(0, at, bonus))

        if goal.kl_weight:
            with self.network.exclusive(), self.network.with_lora_as(self._start):
                base = self._through(batch)[0]
        # The loss always sees the whole batch, with one chunk live and the others constant. Their values matter to
        # the live chunk's gradient only if the loss couples tokens, and then they are computed first.
        others = self._through(batch)[0] if not goal.loss.tokenwise and len(batch.chunks) > 1 else sampled
        last = LastLayer(self.network.base) if goal.natural_step and self._takes_natural_steps else None
        logprobs, bonus = self._through(batch, with_live, Bonus(goal.entropy_weight, goal.spread_weight), last)
        tokens = {"flat_tokens": batch.flat_tokens, "tree_tokens": batch.tree_tokens}
        statistics = {"loss": whole(logprobs, bonus).item(), **tokens} | _gaps(batch, logprobs, version)
        if base is not None:
            statistics["kl"] = kl_to_base(record(logprobs), base).mean().item()
        plain = total_loss(goal.loss, record(logprobs.requires_grad_()), torch.zeros_like(bonus), None, 0.0)
        (pull,) = torch.autograd.grad(plain, logprobs)
        if last:
            passes = [one for share in self._team.gather(last.inputs) for one in share]
            # The loss falls by this much if every token's log-probability moves by the step's size, as it is pulled.
            gain = goal.natural_step * (pull.abs().sum().item() + goal.entropy_weight + goal.spread_weight)
            self._natural = partial(natural_step, last.factors, passes, gain)
            statistics["natural_step"] = goal.natural_step
        return statistics | {"clip_fraction": ((pull == 0) & (advantages != 0)).float().mean().item()}

    def _through(
        self,
        batch: Batch,
        loss: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None,
        bonus: Bonus = _NO_BONUS,
        last: LastLayer | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The log-probability and the bonus at every sampled token.

        With a `loss`, which takes a chunk's places and those two, its gradient is accumulated too: for the whole
        LoRA, or for `last`.
        """
        scores, failed = batch.sampler_logprobs.new_zeros((2, len(batch.targets))), None
        # Shards finish their backward pass together only if it reaches every layer.
        only = [factor for pair in last.factors for factor in pair] if last and not self.network.is_sharded else None
        for chunk, counts in self._team.share(batch.chunks, self.network.is_sharded):
            try:
                with torch.set_grad_enabled(loss is not None):
                    live = torch.stack(batch.score(chunk, bonus, last if counts else None))
                    if loss:
                        (loss(chunk.tokens, live[0], live[1]) * counts).backward(inputs=only)
                    live = live.detach()  # Layers that the backward pass skipped still hold their activations.
            except (RuntimeError, MemoryError) as error:
                if (
                    not is_out_of_memory(error) or self.network.is_sharded
                ):  # Shards cannot skip a pass and stay in step.
                    raise
                failed = next(index for index, one in enumerate(batch.chunks) if one is chunk)
                break
            if counts:
                scores[:, chunk.tokens] = live
        if failures := [index for index in self._team.gather(failed) if index is not None]:
            raise _NoRoom(batch.chunks[failures[0]])
        self._team.add_up([scores])
        if loss and self._team.size > 1:
            for parameter in self._lora:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            self._team.add_up(parameter.grad for parameter in self._lora if parameter.grad is not None)
        return scores[0], scores[1]


def _gaps(batch: Batch, logprobs: Tensor, version: int) -> dict[str, float]:
    gaps = (logprobs - batch.sampler_logprobs)[(batch.versions == version) & ~batch.reused].abs()
    return {"logprob_gap": gaps.max().item(), "mean_logprob_gap": gaps.mean().item()} if len(gaps) else {}
