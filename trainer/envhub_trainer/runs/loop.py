"""The GRPO loop."""

import logging
import time
from typing import Any

from envhub.hub.loading import Environment
from envhub.rollout.plans import training_groups
from envhub_trainer.runs.config import TrainConfig
from envhub_trainer.runs.groups import Scoring, judge_report, rollout_metrics
from envhub_trainer.runs.position import Position
from envhub_trainer.runs.result import TrainResult
from envhub_trainer.runs.rig import Rig
from envhub_trainer.runs.stalls import diagnose

log = logging.getLogger(__name__)


class Training:
    def __init__(self, env: Environment, config: TrainConfig, rig: Rig) -> None:
        self.env, self.config, self.rig = env, config, rig
        self._scoring = Scoring(env, config)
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
        timing = {"sampling_seconds": time.perf_counter() - started}
        with rig.run.progress.activity("scoring"):
            played, judged = self._scoring.score(trajectories)
        rig.check_errors(trajectories)
        with rig.run.progress.activity("learning"):
            learned = rig.student.learn(config, played, rig.position.step)
        timing["seconds"] = time.perf_counter() - started
        metrics = rollout_metrics(self.env, played) | judged | learned | timing
        rig.commit(Position(step, drawn + config.groups), config.steps, metrics, played)
        self._watch_for_stall(metrics)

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
            judge=judge_report(history),
            warnings=[stall] if stall else [],
        )
