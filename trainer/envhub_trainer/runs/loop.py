"""The GRPO loop."""

import logging
import time
from collections.abc import Sequence
from typing import Any

from envhub.hub.loading import Environment
from envhub.rollout.plans import training_groups
from envhub.sdk.trajectory import Tokens, Trajectory
from envhub.store.episodes import Played
from envhub_trainer.learning.learner import Example, Objective
from envhub_trainer.learning.losses import find_loss
from envhub_trainer.runs.checkpoints import Position
from envhub_trainer.runs.config import TrainConfig
from envhub_trainer.runs.groups import rollout_metrics, score
from envhub_trainer.runs.result import TrainResult
from envhub_trainer.runs.rig import Rig
from envhub_trainer.runs.stalls import diagnose
from envhub_trainer.sampling.agreement import WrongWeights
from envhub_trainer.sampling.sampler import FLOAT32_GAP

log = logging.getLogger(__name__)


class Training:
    def __init__(self, env: Environment, config: TrainConfig, rig: Rig) -> None:
        self.env, self.config, self.rig = env, config, rig
        self._objective = _objective(config, rig.sampler.gap_limit)
        self._history = list(rig.run.record.steps().values())
        self._told_of_stall = False

    def run(self) -> TrainResult:
        config, rig = self.config, self.rig
        rig.announce(f"{config.steps} steps of {config.groups} x {config.group_size} episodes")
        rig.evaluate_if_due(config.steps)
        for step in range(rig.position.step + 1, config.steps + 1):
            self._step(step)
            rig.evaluate_if_due(config.steps)
        return self._result()

    def _step(self, step: int) -> None:
        config, rig, started = self.config, self.rig, time.perf_counter()
        rig.run.progress.begin_step(step, config.steps)
        drawn = rig.position.tasks_drawn
        plan = training_groups(self.env.tasks, config.seed, step, drawn, config.groups, config.group_size)
        trajectories = rig.play(self.env, [one for group in plan for one in group], config.temperature, "sampling")
        played = self._score(trajectories)
        metrics = rollout_metrics(self.env, played) | {"sampling_seconds": time.perf_counter() - started}
        metrics |= self._learn(played)
        metrics["seconds"] = time.perf_counter() - started
        rig.commit(Position(step, drawn + config.groups), config.steps, metrics, played)
        self._watch_for_stall(metrics)

    def _score(self, trajectories: list[Trajectory]) -> list[Played]:
        size, scale = self.config.group_size, self.config.scale_advantages
        scale = self._objective.loss.scale_advantages if scale is None else scale
        groups = [trajectories[start : start + size] for start in range(0, len(trajectories), size)]
        played = [one for index, group in enumerate(groups) for one in score(self.env.make, index, group, scale)]
        self.rig.check_errors(trajectories)
        return played

    def _learn(self, played: Sequence[Played]) -> dict[str, Any]:
        learner, version, limit = self.rig.learner, self.rig.position.step, self.rig.sampler.gap_limit
        examples = [Example(_tokens(one.trajectory), one.advantage) for one in played if one.advantage is not None]
        with self.rig.run.progress.activity("learning"):
            if examples:
                metrics = learner.backward(self._objective, examples, version)
            else:
                first = next(one.trajectory for one in played if one.trajectory.calls)
                metrics = learner.compare(_tokens(first), version, self.config.temperature)
            if not (gap := metrics.get("mean_logprob_gap", 0.0)) <= limit:
                raise WrongWeights(
                    f"The sampler's log-probabilities differ from the learner's by {gap:.3g} on average, and rounding "
                    f"explains {limit:g}, so this step was not applied. The sampler has the wrong weights, or, if "
                    "temperature is not 1, vLLM lacks --logprobs-mode processed_logprobs."
                )
            if examples:
                metrics["grad_norm"] = learner.step(self.config.learning_rate, self.config.max_grad_norm)
        return metrics

    def _watch_for_stall(self, metrics: dict[str, Any]) -> None:
        self._history.append(metrics)
        if not self._told_of_stall and (stall := diagnose(self._history)):
            self._told_of_stall = True
            log.warning("%s", stall)

    def _result(self) -> TrainResult:
        held_out, history = self.rig.run.record.held_out(), self._history
        stall = diagnose(history)
        if history and not stall and not any(metrics["trained_groups"] for metrics in history):
            stall = "Every group had equal rewards, so the adapter has not changed."
        return TrainResult(
            **vars(self.rig.finish()),
            before=held_out[0],
            after=held_out[self.config.steps],
            logprob_gap=max((one["logprob_gap"] for one in history if "logprob_gap" in one), default=None),
            warnings=[stall] if stall else [],
        )


def _objective(config: TrainConfig, gap_limit: float) -> Objective:
    loss = find_loss(config.loss)
    # GSPO's range is narrower than 16-bit rounding, which would clip a third of the episodes at random.
    narrowest = gap_limit / 4 if gap_limit > FLOAT32_GAP else 0.0
    low = max(loss.clip[0], narrowest) if config.clip_low is None else config.clip_low
    high = max(loss.clip[1], narrowest) if config.clip_high is None else config.clip_high
    return Objective(loss, low, high, config.temperature, config.max_tokens, config.kl_weight, config.entropy_weight)


def _tokens(trajectory: Trajectory) -> list[Tokens]:
    return [call.tokens for call in trajectory.calls if call.tokens]
