"""A model that learns in this process."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from envhub.sdk.trajectory import Tokens, Trajectory
from envhub.store.episodes import Played
from envhub_trainer.learning.learner import Example, Learner, Objective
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

    def policy(self, temperature: float) -> ModelPolicy:
        return ModelPolicy(self.renderer, self.sampler, temperature, self.config.max_tokens, self.config.max_context)

    def learn(self, config: TrainConfig, played: Sequence[Played], version: int) -> dict[str, Any]:
        examples = [Example(_tokens(one.trajectory), one.advantage) for one in played if one.advantage is not None]
        if examples:
            return update(self.learner, config, examples, version, self.sampler.gap_limit)
        metrics = self.learner.compare(_tokens(next(one.trajectory for one in played if one.trajectory.calls)), version)
        require_small_gap(metrics, self.sampler.gap_limit)
        return metrics

    def save(self, position: Position) -> None:
        self.sampler.publish(position.step, self.checkpoints.save(position, self.learner))
        self.checkpoints.prune()

    def export(self, position: Position) -> Path:
        return self.checkpoints.export(position.step)


def update(
    learner: Learner, config: UpdateConfig, examples: Sequence[Example], version: int, gap_limit: float
) -> dict[str, float]:
    """One GRPO step, unless the sampler and the learner disagree."""
    loss = find_loss(config.loss)
    # GSPO's range is narrower than 16-bit rounding, which would clip a third of the episodes at random.
    narrowest = gap_limit / 4 if gap_limit > FLOAT32_GAP else 0.0
    low = max(loss.clip[0], narrowest) if config.clip_low is None else config.clip_low
    high = max(loss.clip[1], narrowest) if config.clip_high is None else config.clip_high
    objective = Objective(loss, low, high, config.max_tokens, config.kl_weight, config.entropy_weight)
    metrics = learner.backward(objective, examples, version)
    require_small_gap(metrics, gap_limit)
    return metrics | {"grad_norm": learner.step(config.learning_rate, config.max_grad_norm)}


def _tokens(trajectory: Trajectory) -> list[Tokens]:
    return [call.tokens for call in trajectory.calls if call.tokens]
