"""What a run tells the user on stderr: warnings, one line a step, and live bars on a terminal."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Self

from rich import progress as bars
from rich.console import Console

from envhub.rollout.summary import Summary
from envhub.store.runs import tokens_an_episode
from envhub.terminal import counted, printable

_TROUBLES = ("errors", "truncated", "stale_groups", "too_long", "not_finite", "unlabelled")
_SECONDS_BETWEEN_LINES = 15.0

log = logging.getLogger(__name__)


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
        self._topics: set[str] = set()
        self.warnings: list[str] = []
        """Those that the run's result repeats."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bars.live.is_started:
            self._bars.stop()

    def say(self, line: str) -> None:
        self._console.print(printable(line), soft_wrap=True)

    def warn(self, text: str) -> None:
        """Tell the user now, and again in the result."""
        self.warnings.append(text)
        log.warning("%s", text)

    def warn_once(self, topic: str, text: str) -> None:
        if self._is_new(topic):
            self.warn(text)

    def notice_once(self, topic: str, text: str) -> None:
        """Tell the user of something that the steps' figures will go on showing."""
        if self._is_new(topic):
            log.warning("%s", text)

    def has_said(self, *topics: str) -> bool:
        """Tell whether the user has been told of any of these."""
        return not self._topics.isdisjoint(topics)

    def _is_new(self, topic: str) -> bool:
        is_new = topic not in self._topics
        self._topics.add(topic)
        return is_new

    @contextmanager
    def activity(self, label: str, total: int | None = None) -> Iterator[Callable[[], None]]:
        """Show a bar on a terminal. Gives the function that advances it."""
        self._bars.start()  # Not before, so that a model's download can draw its own bars.
        task = self._bars.add_task(label, total=total, eta="")
        try:
            yield partial(self._advance, task)
        finally:
            self._bars.remove_task(task)

    @contextmanager
    def episodes(self, label: str, total: int) -> Iterator[Callable[[], None]]:
        """Count episodes as they end: in a bar on a terminal, and elsewhere in a line now and then."""
        if self._console.is_terminal:
            with self.activity(label, total) as advance:
                yield advance
            return
        ended: list[None] = []
        is_over = threading.Event()

        def report() -> None:
            self.say(f"{label}: {len(ended)}/{total} episodes")

        def keep_reporting() -> None:
            while not is_over.wait(_SECONDS_BETWEEN_LINES):
                report()

        report()
        reporter = threading.Thread(target=keep_reporting, name="envhub-progress", daemon=True)
        reporter.start()
        try:
            yield partial(ended.append, None)
        finally:
            is_over.set()
            reporter.join()

    def _advance(self, task: bars.TaskID) -> None:
        with suppress(KeyError):  # Another thread may report just after the activity's end.
            self._bars.advance(task)

    def begin_step(self, step: int, steps: int) -> None:
        if self._steps is None:
            self._steps = self._bars.add_task("steps", total=steps, completed=step - 1, eta="")

    def end_step(self, step: int, steps: int, metrics: Mapping[str, Any], seconds_left: float | None) -> None:
        is_opening = metrics.get("opening_turns")  # Its time says nothing of the whole episodes to come.
        eta = "" if seconds_left is None or is_opening else f"ETA {_clock(seconds_left)}"
        if self._steps is not None:
            self._bars.update(self._steps, completed=step, eta=eta)
        words = [f"step {step:{len(str(steps))}}/{steps}", *_figures(metrics), f"{metrics['seconds']:.1f}s", eta]
        self.say("  ".join(words).rstrip())

    def batch(self, number: int, batches: int, loss: float, seconds_left: float) -> None:
        self.say(f"imitating, batch {number}/{batches}  loss {loss:.3f}  {_clock(seconds_left)} until RL")

    def held_out(self, step: int, split: str, summary: Summary) -> None:
        interval = " ({:.2f} to {:.2f})".format(*summary.ci95) if summary.ci95 else ""
        metrics = "".join(f"  {name} {value:.2f}" for name, value in summary.metrics.items())
        self.say(f"{split} at step {step}:  reward {summary.reward:.2f}{interval}{metrics}")


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def _figures(metrics: Mapping[str, Any]) -> list[str]:
    if "reward" in metrics:
        return _rollout_figures(metrics)
    imitated = [f"imitated {counted(metrics['warm_start'], 'batch', 'batches')}"] if "warm_start" in metrics else []
    return [*imitated, f"loss {metrics['loss']:.3f}"]


def _rollout_figures(metrics: Mapping[str, Any]) -> list[str]:
    if metrics.get("opening_turns"):  # Its episodes are meant to be cut.
        metrics = {**metrics, "truncated": 0}
    return [
        f"reward {metrics['reward']:+.2f}",
        f"tokens {tokens_an_episode(metrics) or 0:.1f}",
        f"entropy {metrics['entropy']:.2f}",
        *([f"agrees {metrics['teacher_agreement']:.0%}"] if "teacher_agreement" in metrics else []),
        *([f"teacher KL {metrics['teacher_kl']:.2f}"] if "teacher_kl" in metrics else []),
        *([f"bonus {metrics['spread_weight']:.2f}"] if metrics.get("spread_weight") else []),
        *(["opening"] if metrics.get("opening_turns") else []),
        *(["last layer"] if metrics.get("natural_step") else []),
        f"groups {metrics['trained_groups']}/{metrics['groups']}",
        *([f"gap {metrics['mean_logprob_gap']:.3f}"] if "mean_logprob_gap" in metrics else []),
        *(f"{name} {metrics[name]}" for name in _TROUBLES if metrics.get(name)),
        *([f"unranked {dropped}"] if (dropped := metrics.get("judge", {}).get("dropped")) else []),
    ]
