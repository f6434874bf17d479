"""What a run remembers from one step to the next. Each checkpoint has a copy, so a resumed run decides alike."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel

from envhub_trainer.backends.checkpoints import Position

STALL_STEPS = 3
STALL_GROUPS = 12


class StepOutcome(BaseModel):
    """What a step of RL found, as far as a decision depends on it."""

    groups: int
    trained_groups: int
    reward: float
    entropy: float
    episodes: int = 0
    errors: int = 0
    replies_at_token_limit: int = 0
    too_long: int = 0
    not_finite: int = 0
    grad_norm: float | None = None
    """None if no update was applied."""
    natural_step: float | None = None
    opening_turns: int | None = None

    @classmethod
    def of(cls, metrics: Mapping[str, Any]) -> Self:
        return cls.model_validate(metrics)


class Signal(BaseModel):
    """A tally of steps of RL."""

    steps: int = 0
    groups: int = 0
    trained_groups: int = 0
    episodes: int = 0
    cut_replies: int = 0
    updates: int = 0
    best_reward: float | None = None
    first_entropy: float | None = None
    idle: list[StepOutcome] = []
    """The latest steps in a row that had nothing to learn from: as few as show a stall."""

    def add(self, outcome: StepOutcome) -> None:
        self.steps += 1
        self.groups += outcome.groups
        self.trained_groups += outcome.trained_groups
        self.episodes += outcome.episodes
        self.cut_replies += outcome.replies_at_token_limit
        self.updates += outcome.grad_norm is not None
        if self.best_reward is None or outcome.reward > self.best_reward:
            self.best_reward = outcome.reward
        if self.first_entropy is None:
            self.first_entropy = outcome.entropy
        self.idle = [] if outcome.trained_groups else [*self.idle, outcome]
        while _shows_a_stall(self.idle[1:]):
            del self.idle[0]

    @property
    def has_stalled(self) -> bool:
        return _shows_a_stall(self.idle)


def _shows_a_stall(idle: list[StepOutcome]) -> bool:
    return len(idle) >= STALL_STEPS and sum(step.groups for step in idle) >= STALL_GROUPS


class Bonus(BaseModel):
    """The memory of the controller that holds entropy up."""

    first_entropy: float | None = None
    integral: float = 0.0


class RunState(BaseModel):
    step: int = 0
    """The last step that was saved."""
    tasks_drawn: int = 0
    """The place in the task stream."""
    solved: dict[str, int] = {}
    """By task, how many of its latest groups in a row had only successes."""
    warm_start_step: int | None = None
    has_more_to_imitate: bool = False
    """Whether the time ran out in the warm start."""
    natural_steps: int = 0
    openings: Signal = Signal()
    """The steps that played only each episode's first turns."""
    signal: Signal = Signal()
    """The steps of whole episodes since the warm start, or all of them if there was none."""
    bonus: Bonus = Bonus()
    check_seconds: float = 0.0
    """How long the latest held-out check took."""

    def tally(self, opening_turns: int | None) -> Signal:
        """Return the tally of the openings, or with no `opening_turns`, that of whole episodes."""
        return self.openings if opening_turns else self.signal

    def add(self, outcome: StepOutcome) -> None:
        self.tally(outcome.opening_turns).add(outcome)
        self.natural_steps += outcome.natural_step is not None

    def mark_warm_start(self, step: int) -> None:
        """Have RL begin anew after this step."""
        self.warm_start_step = step
        self.signal = Signal()
        self.bonus = Bonus()

    def position(self, step: int) -> Position:
        """Return what a checkpoint of `step` keeps."""
        memory = self.model_dump(mode="json", exclude={"step", "tasks_drawn", "solved"})
        return Position(step, self.tasks_drawn, dict(self.solved), memory)

    @classmethod
    def at(cls, position: Position) -> Self:
        return cls(step=position.step, tasks_drawn=position.tasks_drawn, solved=position.solved, **position.memory)
