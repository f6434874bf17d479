"""Which steps a run takes and which it is scored at, within its number of steps and its minutes."""

import math
import statistics
import time
from collections import deque
from collections.abc import Iterator

from envhub_trainer.config import FEWEST_CHECKS
from envhub_trainer.run.state import RunState

_STEPS_TIMED = 5
_TRAINING_FOR_A_CHECK = 3
"""Under a time limit, a run trains at least this many times as long as a check takes before it adds another."""


class Schedule:
    def __init__(self, state: RunState, began: float, minutes: float | None) -> None:
        """`began` is when the command did, on the monotonic clock."""
        self._state = state
        self._seconds_allowed = minutes * 60 if minutes else math.inf
        self._deadline = began + self._seconds_allowed
        self._durations: deque[float] = deque(maxlen=_STEPS_TIMED)
        self._step_began = self._last_check = time.monotonic()
        self.last_step = 0
        self.check_every = 0
        self.ran_out_of_time = False

    def steps(self) -> Iterator[int]:
        """Yield each step that is still to take. Whoever takes it must save it, or stop."""
        while self._state.step < self.last_step and self.has_time_for(max(self._durations, default=0.0)):
            self._step_began = time.monotonic()
            yield self._state.step + 1

    def has_time_for(self, seconds: float) -> bool:
        """Tell whether this much more work leaves time for the last check. Once it does not, the run is over."""
        self.ran_out_of_time |= time.monotonic() + seconds + self._state.check_seconds > self._deadline
        return not self.ran_out_of_time

    def end_early(self) -> None:
        self.last_step = self._state.step

    def step_seconds(self) -> float:
        return time.monotonic() - self._step_began

    def note_step(self, seconds: float) -> None:
        self._durations.append(seconds)

    def forget_steps(self) -> None:
        """Estimate anew, as the steps to come are of another kind."""
        self._durations.clear()

    def note_check(self, seconds: float) -> None:
        self._state.check_seconds = seconds
        self._last_check = time.monotonic()

    def is_check_due(self, step: int) -> bool:
        """Tell whether to score this step. A time limit may end the run early, so it adds checks by the clock."""
        if step in (0, self._state.warm_start_step, self.last_step):
            return True
        if not self.check_every:
            return False
        check = self._state.check_seconds
        if time.monotonic() + 2 * check > self._deadline:  # It would leave no time for the last one.
            return False
        interval = max(self._seconds_allowed / FEWEST_CHECKS - check, _TRAINING_FOR_A_CHECK * check)
        return step % self.check_every == 0 or time.monotonic() - self._last_check >= interval

    def seconds_left(self) -> float | None:
        """Estimate the rest of the run from its latest steps and check. None before any step has been timed."""
        if not self._durations:
            return None
        step = self._state.step
        checks = 1
        if self.check_every and step < self.last_step:
            checks += (self.last_step - 1) // self.check_every - (step - 1) // self.check_every
        needed = (self.last_step - step) * statistics.fmean(self._durations) + checks * self._state.check_seconds
        return max(0.0, min(needed, self._deadline - time.monotonic()))
