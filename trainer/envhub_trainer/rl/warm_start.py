"""The warm start: one step of a run, in which the model imitates the environment's expert before RL goes on."""

import shutil
import statistics
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from envhub.errors import InputError
from envhub.store.runs import checkpoints_in, run_folder
from envhub_trainer.backends.checkpoints import Checkpoints, Position
from envhub_trainer.config import IMITATION_SETTINGS, TrainConfig
from envhub_trainer.learning.datum import Datum
from envhub_trainer.run.run import Run
from envhub_trainer.supervised.data import from_teacher, tokenize
from envhub_trainer.supervised.loop import batches_of, imitate

if TYPE_CHECKING:
    from envhub_trainer.backends.local import LocalBackend

_GROUPS_WITHOUT_SIGNAL = 8
_SECONDS_BETWEEN_SAVES = 30.0


class WarmStart:
    def __init__(self, run: Run[TrainConfig], given: Collection[str]) -> None:
        """Refuse a warm start that the user asked for, among the `given` settings, if it cannot be had."""
        assert run.env
        self._run, self._config = run, run.config.imitation()
        self._saved = Checkpoints(run_folder(run.name) / "imitation")
        self._obstacle = None
        if "expert" not in run.env.players:
            self._obstacle = f"{run.env.name} has no expert to imitate."
        elif run.config.server:
            self._obstacle = "A training server cannot imitate."
        if checkpoints_in(self._saved.run_folder) and not run.warm_start_step:
            for name in IMITATION_SETTINGS:
                then = run.settings.earlier.get(name, TrainConfig.model_fields[name].default)
                if then != getattr(run.config, name):
                    raise InputError(
                        f"The warm start is under way with {name} = {then}. Keep that, or start a new run."
                    )
        if self._obstacle and run.config.warm_start is True:
            if "warm_start" in given:
                raise InputError(f"{self._obstacle} Leave out warm_start.")
            run.warn(f"The recommended warm start is left out. {self._obstacle}")

    def is_due(self) -> bool:
        """Tell whether the run's next step is the warm start. It follows from the steps so far, so it resumes."""
        run = self._run
        if self._obstacle or not run.config.warm_start or run.warm_start_step or run.position.step >= run.steps:
            return False
        if run.config.warm_start is True:
            return True
        assert run.env
        middle = (run.env.min_reward + run.env.max_reward) / 2
        only_failures = not any(metrics["trained_groups"] or metrics["reward"] > middle for metrics in run.history)
        return only_failures and sum(metrics["groups"] for metrics in run.history) >= _GROUPS_WITHOUT_SIGNAL

    @cached_property
    def batches(self) -> list[Sequence[Datum]]:
        """The expert's episodes, as the batches to train on."""
        run, backend = self._run, self._run.local_backend
        demonstrations = from_teacher(run, self._config)(bool(checkpoints_in(self._saved.run_folder)))
        conversations, warnings = tokenize(
            demonstrations, backend.renderer, run.context, run.config.max_tokens, constrain=run.config.constrain
        )
        for warning in warnings:
            run.warn(warning)
        return batches_of(conversations, self._config)

    def take_step(self) -> None:
        run, step = self._run, next(self._run.remaining_steps())
        if run.config.warm_start == "auto":
            run.progress.say("No group has had rewards that differ, so the model first imitates the expert.")
        metrics = self._imitate(replace(run.local_backend, config=self._config))
        with run.learning():
            run.local_backend.learner.start_afresh()
            run.commit(replace(run.position, step=step), metrics)
            run.backend.publish(step, keep=run.best_step)
        run.local_backend.checkpoints.wait()
        shutil.rmtree(self._saved.run_folder, ignore_errors=True)
        run.evaluate_if_due()

    def restore_reference(self) -> None:
        """In a run that resumes after its warm start, have the KL term pull towards that again."""
        run = self._run
        if run.warm_start_step and run.config.kl_weight:
            with run.backend.at_checkpoint(run.warm_start_step, run.position.step):
                run.local_backend.learner.start_afresh()
            run.backend.publish(run.position.step, keep=run.best_step)

    def _imitate(self, backend: "LocalBackend") -> dict[str, Any]:
        """Train on the batches, from the last one that was saved, and return the step's metrics."""
        run, batches, done = self._run, self.batches, 0
        if checkpoints_in(self._saved.run_folder):
            done = self._saved.latest().step
            self._saved.restore(done, backend.learner.load)
        else:
            backend.learner.adamw.state.clear()
        began = last_save = time.monotonic()
        losses, tokens = [], {"flat_tokens": 0.0, "tree_tokens": 0.0}
        with run.progress.activity("imitating the expert", len(batches) - done) as advance:
            for number in range(done + 1, len(batches) + 1):
                metrics = imitate(backend, batches[number - 1], self._config, number, len(batches))
                losses.append(metrics["loss"])
                tokens = {name: total + metrics[name] for name, total in tokens.items()}
                advance()
                if number < len(batches) and time.monotonic() - last_save >= _SECONDS_BETWEEN_SAVES:
                    self._saved.save(Position(number), backend.learner.save)
                    self._saved.prune()
                    last_save = time.monotonic()
                    left = (last_save - began) / (number - done) * (len(batches) - number)
                    run.progress.batch(number, len(batches), statistics.fmean(losses[-10:]), left)
        return {"warm_start": len(batches), "loss": statistics.fmean(losses[-10:]), **tokens}
