"""The phase of RL: the GRPO loop."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from envhub.hub.loading import Environment
from envhub.statistics import Estimate
from envhub_trainer.backends.backend import Backend
from envhub_trainer.config import OptimizerConfig, TrainConfig
from envhub_trainer.learning.datum import Datum
from envhub_trainer.rl.advice import Advisor
from envhub_trainer.rl.buffer import RolloutBuffer
from envhub_trainer.rl.credit import Credit
from envhub_trainer.rl.exploration import Exploration
from envhub_trainer.rl.groups import RolloutGroup, episode_records, rollout_metrics
from envhub_trainer.rl.stopping import Stopping
from envhub_trainer.rl.teachers.teacher import Teacher
from envhub_trainer.run.held_out import HeldOut
from envhub_trainer.run.learned import Learned
from envhub_trainer.run.records import Records
from envhub_trainer.run.schedule import Schedule
from envhub_trainer.run.state import RunState, StepOutcome

_HALVED_AFTER = 150
"""Natural steps. The decay does not depend on the run's length, so a run can be extended."""


def reinforce(phase: "RlPhase", buffer: RolloutBuffer, backend: Backend, records: Records, held_out: HeldOut) -> None:
    """Take steps of GRPO until the phase is over."""
    for step in phase.steps():
        groups = buffer.take(step)  # Draw tasks, play them, score them.
        data = phase.credit(groups)
        batch, loss = phase.exploration.apply(groups, data)
        with records.learning():
            backend.set_optimizer(phase.optimizer_at(step))
            metrics = backend.forward_backward(batch, loss) | backend.optim_step()
            outcome = phase.commit(step, groups, data, buffer.metrics | metrics)
            backend.publish(step, keep=held_out.best_step)
        phase.stopping.check(groups, outcome)
        held_out.check(step)
        phase.advise(step, groups, outcome, held_out.fall(step))


@dataclass(frozen=True)
class RlPhase:
    """What decides a step of RL, and what is kept of it."""

    config: TrainConfig
    env: Environment
    group_credit: Credit
    teacher: Teacher
    exploration: Exploration
    stopping: Stopping
    advisor: Advisor
    state: RunState
    schedule: Schedule
    learned: Learned
    records: Records
    gives_way: Callable[[], bool]
    """Tells whether another phase should take the next step."""

    def steps(self) -> Iterator[int]:
        if self.gives_way():
            return
        for step in self.records.steps():
            yield step
            if self.gives_way():
                return
            if self.stopping.is_hopeless():
                self.schedule.end_early()

    def credit(self, groups: Sequence[RolloutGroup]) -> list[Datum]:
        """Turn the groups' scores, and what a teacher says of them, into data."""
        data = [datum for group in groups if group.scores for datum in self.group_credit(group.rollouts)]
        return self.teacher.teach(groups, data)

    def optimizer_at(self, step: int) -> OptimizerConfig:
        """Schedule the optimizer: AdamW up to `natural_after`, and then natural steps that shrink, if they are on."""
        size = self.config.natural_step if step > self.config.natural_after else 0.0
        shrinking = 1 + self.state.natural_steps / _HALVED_AFTER
        return self.config.part(OptimizerConfig, natural_step=size / shrinking)

    def commit(
        self, step: int, groups: Sequence[RolloutGroup], data: Sequence[Datum], metrics: Mapping[str, Any]
    ) -> StepOutcome:
        """Add the step to the run's state, and record and save it."""
        episodes = episode_records(groups, data)
        figures = {**rollout_metrics(self.env, episodes), **self.teacher.metrics, **self.exploration.metrics, **metrics}
        outcome = StepOutcome.of(figures)
        self.state.add(outcome)
        self.learned.add_tasks(group.trajectories[0].task for group in groups)
        self.records.commit(step, figures, episodes)
        return outcome

    def advise(
        self, step: int, groups: Sequence[RolloutGroup], outcome: StepOutcome, fall: tuple[int, Estimate] | None
    ) -> None:
        """Tell the user what holds RL back, if it follows the rewards of whole episodes and no other phase is next."""
        follows_whole_rewards = self.teacher.weight < 1 and not outcome.opening_turns
        if follows_whole_rewards and not self.gives_way():
            self.advisor.review(step, groups, outcome)
            self.advisor.review_check(step, fall)
