"""A run's progress on stderr: one line a step, and live bars on a terminal."""

import statistics
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Self

from rich import progress as bars
from rich.console import Console

from envhub.rollout.summary import Summary
from envhub.terminal import counted, printable

_TROUBLES = ("errors", "truncated", "stale_groups", "too_long", "not_finite", "unlabelled")


class Progress:
    def __init__(self, enabled: bool = True) -> None:
        self._console = Console(stderr=True, quiet=not enabled, markup=False, highlight=False, emoji=False)
        self._bars = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TaskProgressColumn("{task.completed:.0f}/{task.total:.0f}"),
            bars.TimeElapsedColumn(),
            bars.TextColumn("{task.fields[eta]}"),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,
            disable=not enabled or not self._console.is_terminal,
        )
        self._steps: bars.TaskID | None = None
        self._seconds: deque[float] = deque(maxlen=5)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bars.live.is_started:
            self._bars.stop()

    def say(self, line: str) -> None:
        self._console.print(printable(line), soft_wrap=True)

    @contextmanager
    def activity(self, label: str, total: int | None = None) -> Iterator[Callable[[], None]]:
        self._bars.start()  # Not before, so that a model's download can draw its own bars.
        task = self._bars.add_task(label, total=total, eta="")
        try:
            yield partial(self._advance, task)
        finally:
            self._bars.remove_task(task)

    def _advance(self, task: bars.TaskID) -> None:
        with suppress(KeyError):  # Another thread may report just after the activity's end.
            self._bars.advance(task)

    def begin_step(self, step: int, steps: int) -> None:
        if self._steps is None:
            self._steps = self._bars.add_task("steps", total=steps, completed=step - 1, eta="")

    def end_step(self, step: int, steps: int, metrics: Mapping[str, Any]) -> None:
        if "warm_start" in metrics:  # It says nothing of how long the other steps take.
            learned = f"imitated {counted(metrics['warm_start'], 'batch', 'batches')}  loss {metrics['loss']:.3f}"
            self.say(f"step {step:{len(str(steps))}}/{steps}  {learned}  {metrics['seconds']:.1f}s")
            return
        self._seconds.append(metrics["seconds"])
        eta = f"ETA {_clock(statistics.fmean(self._seconds) * (steps - step))}"
        if self._steps is not None:
            self._bars.update(self._steps, completed=step, eta=eta)
        figures = _rollout_figures(metrics) if "reward" in metrics else [f"loss {metrics['loss']:.3f}"]
        self.say("  ".join([f"step {step:{len(str(steps))}}/{steps}", *figures, f"{metrics['seconds']:.1f}s", eta]))

    def batch(self, number: int, batches: int, loss: float, seconds_left: float) -> None:
        self.say(f"imitating, batch {number}/{batches}  loss {loss:.3f}  {_clock(seconds_left)} until RL")

    def estimate(self, seconds: float | None) -> None:
        if seconds is not None:
            self.say(f"It should take roughly {counted(max(1, round(seconds / 60)), 'minute')}.")

    def held_out(self, step: int, split: str, summary: Summary) -> None:
        interval = " ({:.2f} to {:.2f})".format(*summary.ci95) if summary.ci95 else ""
        metrics = "".join(f"  {name} {value:.2f}" for name, value in summary.metrics.items())
        self.say(f"{split} at step {step}:  reward {summary.reward:.2f}{interval}{metrics}")


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def _rollout_figures(metrics: Mapping[str, Any]) -> list[str]:
    return [
        f"reward {metrics['reward']:+.2f}",
        f"entropy {metrics['entropy']:.2f}",
        *([f"agrees {metrics['teacher_agreement']:.0%}"] if "teacher_agreement" in metrics else []),
        *([f"teacher KL {metrics['teacher_kl']:.2f}"] if "teacher_kl" in metrics else []),
        *([f"bonus {metrics['spread_weight']:.2f}"] if metrics.get("spread_weight") else []),
        *(["last layer"] if metrics.get("natural_step") else []),
        f"groups {metrics['trained_groups']}/{metrics['groups']}",
        *([f"gap {metrics['logprob_gap']:.0e}"] if "logprob_gap" in metrics else []),
        *(f"{name} {metrics[name]}" for name in _TROUBLES if metrics.get(name)),
        *([f"unranked {dropped}"] if (dropped := metrics.get("judge", {}).get("dropped")) else []),
    ]
