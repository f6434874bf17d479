"""A model that learns in this process."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from envhub.sdk.trajectory import Tokens, Trajectory
from envhub.store.episodes import Played
from envhub_trainer.learning.learner import Example, Learner, NotFinite, Objective
from envhub_trainer.learning.losses import find_loss
from envhub_trainer.runs.checkpoints import Checkpoints
from envhub_trainer.runs.config import RunConfig, TrainConfig, UpdateConfig
from envhub_trainer.runs.position import Position
from envhub_trainer.sampling.agreement import require_small_gap
from envhub_trainer.sampling.policy import ModelPolicy
from envhub_trainer.sampling.sampler import FLOAT32_GAP, Sampler
from envhub_trainer.tokens.renderer import Renderer


@dataclass(frozen=True)
class LocalStudent:
    model: str
    config: RunConfig
    renderer: Renderer
    sampler: Sampler
    learner: Learner
    checkpoints: Checkpoints

    def policy(self, temperature: float, lane: int = 0) -> ModelPolicy:
        config = self.config
        return ModelPolicy(self.renderer, self.sampler, temperature, config.max_tokens, config.max_context, lane)

    def learn(self, config: TrainConfig, played: Sequence[Played], version: int) -> dict[str, Any]:
        examples = [Example(_tokens(one.trajectory), one.advantage) for one in played if one.advantage is not None]
        limit = self.sampler.gap_limit
        with self.sampler.learners_turn():
            if not examples:
                calls = _tokens(next(one.trajectory for one in played if one.trajectory.calls))
                require_small_gap(metrics := self.learner.compare(calls, version), limit)
                return metrics
            try:
                return update(self.learner, config, examples, version, limit, self.sampler.changing_to(version + 1))
            except NotFinite:
                return {"not_finite": 1}

    def save(self, position: Position) -> None:
        self.checkpoints.save(position, self.learner)

    def publish(self, position: Position, best: int | None) -> None:
        self.sampler.publish(position.step, self.checkpoints.folder(position.step))
        self.checkpoints.prune({best, *self.sampler.versions_in_use()})

    def preserve(self, position: Position) -> None:
        """It is there already."""

    def export(self, position: Position) -> Path:
        return self.checkpoints.export(position.step)


def update(
    learner: Learner,
    config: UpdateConfig,
    examples: Sequence[Example],
    version: int,
    gap_limit: float,
    changing: AbstractContextManager[object] | None = None,
) -> dict[str, float]:
    """One GRPO step, unless the sampler and the learner disagree. The weights move inside `changing`."""
    loss = find_loss(config.loss)
    # GSPO's range is narrower than 16-bit rounding, which would clip a third of the episodes at random.
    narrowest = gap_limit / 4 if gap_limit > FLOAT32_GAP else 0.0
    low = max(loss.clip[0], narrowest) if config.clip_low is None else config.clip_low
    high = max(loss.clip[1], narrowest) if config.clip_high is None else config.clip_high
    objective = Objective(loss, low, high, config.max_tokens, config.kl_weight, config.entropy_weight)
    metrics = learner.backward(objective, examples, version)
    if "loss" not in metrics:
        return metrics
    if not math.isfinite(metrics["loss"]):
        raise NotFinite("The loss is not finite, so the step was not applied. Lower the learning rate.")
    require_small_gap(metrics, gap_limit)
    with changing or nullcontext():
        return metrics | {"grad_norm": learner.step(config.learning_rate, config.max_grad_norm)}


def _tokens(trajectory: Trajectory) -> list[Tokens]:
    return [call.tokens for call in trajectory.calls if call.tokens]
