"""The training loop."""

import logging
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from envhub.errors import EnvhubError
from envhub.hub.loading import Environment
from envhub.rollout.plans import held_out_episodes, training_groups
from envhub.rollout.runner import Episode, run_episodes
from envhub.rollout.summary import summarize
from envhub.sdk.trajectory import Tokens, Trajectory
from envhub.store.episodes import Played
from envhub.store.runs import RunLog
from envhub.terminal import labelled
from envhub_trainer.learning.learner import Example, Learner
from envhub_trainer.runs.checkpoints import Checkpoints, Position
from envhub_trainer.runs.config import TrainConfig
from envhub_trainer.runs.groups import rollout_metrics, score
from envhub_trainer.runs.progress import Progress
from envhub_trainer.runs.result import TrainResult
from envhub_trainer.runs.stalls import diagnose
from envhub_trainer.runs.trackers import Trackers
from envhub_trainer.sampling.agreement import WrongWeights
from envhub_trainer.sampling.policy import ModelPolicy
from envhub_trainer.sampling.sampler import Sampler
from envhub_trainer.tokens.renderer import Renderer

log = logging.getLogger(__name__)


@dataclass
class Training:
    env: Environment
    config: TrainConfig
    renderer: Renderer
    sampler: Sampler
    learner: Learner
    checkpoints: Checkpoints
    record: RunLog
    progress: Progress
    trackers: Trackers
    position: Position
    _history: list[dict[str, Any]] = field(default_factory=list)
    _told_of_errors: bool = False
    _told_of_stall: bool = False

    def run(self, model: str) -> TrainResult:
        config = self.config
        self._history = list(self.record.steps().values())
        while True:
            step = self.position.step
            due = step in (0, config.steps) or (config.eval_every and step % config.eval_every == 0)
            if due and step not in self.record.held_out():
                self._evaluate()
            if step == config.steps:
                return self._result(model)
            self._step(step + 1)

    def _step(self, step: int) -> None:
        config, before, started = self.config, self.position, time.perf_counter()
        self.progress.begin_step(step, config.steps)
        plan = training_groups(self.env.tasks, config.seed, step, before.tasks_drawn, config.groups, config.group_size)
        trajectories = self._play([episode for group in plan for episode in group], config.temperature, "sampling")
        played = self._score(trajectories)
        metrics = rollout_metrics(played) | {"sampling_seconds": time.perf_counter() - started}
        metrics |= self._learn(played)
        metrics["seconds"] = time.perf_counter() - started
        # The checkpoint commits the step: resuming drops any record that is ahead of it.
        self.record.add_step(step, metrics, played)
        self.position = Position(step, before.tasks_drawn + config.groups)
        self.sampler.publish(step, self.checkpoints.save(self.position, self.learner))
        self.checkpoints.prune()
        self._report(step, metrics)

    def _play(self, episodes: Sequence[Episode], temperature: float, label: str) -> list[Trajectory]:
        config = self.config
        policy = ModelPolicy(self.renderer, self.sampler, temperature, config.max_tokens, config.max_context)
        with self.progress.activity(label, len(episodes)) as advance:
            trajectories = run_episodes(self.env.make, policy, episodes, config.concurrency, lambda _: advance())
        self._check_errors(trajectories)
        if not any(trajectory.calls for trajectory in trajectories):
            raise EnvhubError(
                "No episode's first prompt fits in the context. Shorten the prompt, raise max_context, or use a model "
                "or a server with a longer context."
            )
        return trajectories

    def _check_errors(self, trajectories: Sequence[Trajectory]) -> None:
        errors = [trajectory.error for trajectory in trajectories if trajectory.error]
        if len(errors) == len(trajectories):
            raise EnvhubError(f"All {len(errors)} episodes failed. --debug shows where. The first: {errors[0]}")
        if errors and not self._told_of_errors:
            self._told_of_errors = True
            log.warning("Episodes that fail are counted, and kept out of training and scores. The first: %s", errors[0])

    def _score(self, trajectories: list[Trajectory]) -> list[Played]:
        size, scale = self.config.group_size, self.config.scale_advantages
        scale = self.learner.objective.loss.scale_advantages if scale is None else scale
        groups = [trajectories[start : start + size] for start in range(0, len(trajectories), size)]
        played = [one for index, group in enumerate(groups) for one in score(self.env.make, index, group, scale)]
        self._check_errors(trajectories)
        return played

    def _learn(self, played: Sequence[Played]) -> dict[str, Any]:
        examples = [Example(_tokens(one.trajectory), one.advantage) for one in played if one.advantage is not None]
        with self.progress.activity("learning"):
            if examples:
                metrics = self.learner.backward(examples, self.position.step, self.config.entropy_weight)
            else:
                first = next(one.trajectory for one in played if one.trajectory.calls)
                metrics = self.learner.compare(_tokens(first), self.position.step)
            if not (gap := metrics.get("mean_logprob_gap", 0.0)) <= self.sampler.gap_limit:
                raise WrongWeights(
                    f"The sampler's log-probabilities differ from the learner's by {gap:.3g} on average, and rounding "
                    f"explains {self.sampler.gap_limit:g}, so this step was not applied. The sampler has the wrong "
                    "weights, or, if temperature is not 1, vLLM lacks --logprobs-mode processed_logprobs."
                )
            if examples:
                metrics["grad_norm"] = self.learner.step(self.config.learning_rate, self.config.max_grad_norm)
        return metrics

    def _evaluate(self) -> None:
        config = self.config
        episodes = held_out_episodes(self.env.tasks, config.split, config.eval_tasks)
        trajectories = self._play(episodes, config.eval_temperature, f"evaluating on {config.split}")
        summary = summarize(trajectories)
        self.record.add_held_out(self.position.step, summary, trajectories)
        self.progress.held_out(self.position.step, labelled(config.split, self.env.labels), summary)
        self.trackers.log(self.position.step, config.split, asdict(summary))

    def _report(self, step: int, metrics: dict[str, Any]) -> None:
        self.progress.end_step(step, self.config.steps, metrics)
        self.trackers.log(step, "train", metrics)
        self._history.append(metrics)
        if not self._told_of_stall and (stall := diagnose(self._history)):
            self._told_of_stall = True
            log.warning("%s", stall)

    def _result(self, model: str) -> TrainResult:
        held_out, history, step = self.record.held_out(), self._history, self.position.step
        stall = diagnose(history)
        if history and not stall and not any(metrics["trained_groups"] for metrics in history):
            stall = "Every group had equal rewards, so the adapter has not changed."
        return TrainResult(
            run=self.record.name,
            env=self.env.name,
            labels=self.env.labels,
            model=model,
            steps=step,
            adapter=self.checkpoints.export(step),
            lora_rank=self.config.lora_rank,
            split=self.config.split,
            before=held_out[0],
            after=held_out[step],
            logprob_gap=max((one["logprob_gap"] for one in history if "logprob_gap" in one), default=None),
            tokens={kind: sum(one.get(f"{kind}_tokens", 0) for one in history) for kind in ("flat", "tree")},
            warnings=[stall] if stall else [],
        )


def _tokens(trajectory: Trajectory) -> list[Tokens]:
    return [call.tokens for call in trajectory.calls if call.tokens]
