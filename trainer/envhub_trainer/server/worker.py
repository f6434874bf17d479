"""The thread that trains: one gradient step at a time, for each model in turn."""

import itertools
import json
import logging
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from envhub.errors import describe
from envhub_trainer.config import LossConfig, OptimizerConfig
from envhub_trainer.learning.datum import Datum, NotFinite
from envhub_trainer.rl.credit import Baseline, Rollout, episode_credit
from envhub_trainer.server.completions import unpacked, with_repeats
from envhub_trainer.server.database import Database
from envhub_trainer.server.jobs import UNFINISHED, JobConfig, Jobs
from envhub_trainer.server.models import Model, Models
from envhub_trainer.server.shared_model import SharedModel

_SECONDS_BETWEEN_SWEEPS = 60.0

log = logging.getLogger(__name__)


@dataclass
class JobWorker:
    database: Database
    models: Models
    jobs: Jobs
    sweeps: Sequence[Callable[[], None]]
    """Each deletes what has expired."""
    shared_model: SharedModel
    max_lag: int
    on_step: Callable[[dict[str, Any]], None]
    stopping: threading.Event = field(default_factory=threading.Event)

    def run(self) -> None:
        last_turn: dict[str, int] = {}
        swept = -_SECONDS_BETWEEN_SWEEPS
        for turn in itertools.count(1):
            if self.stopping.is_set():
                return
            try:
                self.jobs.arrived.clear()
                if time.monotonic() - swept >= _SECONDS_BETWEEN_SWEEPS:
                    for sweep in self.sweeps:
                        sweep()
                    swept = time.monotonic()
                waiting = self.database.query(f"SELECT * FROM jobs WHERE {UNFINISHED} ORDER BY rowid")
                if not waiting:
                    self.jobs.arrived.wait(1)
                    continue
                job = min(waiting, key=lambda job: last_turn.get(job["model"], 0))
                last_turn[job["model"]] = turn
                self._attempt(job)
            except Exception as error:  # Such as a full disk, which may pass.
                log.error("Training is held up. %s", describe(error))
                self.stopping.wait(5)

    def _attempt(self, job: dict[str, Any]) -> None:
        try:
            self._step(job)
        except Exception as error:
            log.warning("%s failed. %s", job["id"], describe(error), exc_info=log.isEnabledFor(logging.DEBUG))
            self.jobs.end(job["id"], "failed", describe(error))
        if not self.database.query("SELECT 1 FROM models WHERE id = ?", job["model"]):
            self.models.remove_files(job["model"])

    def _step(self, job: dict[str, Any]) -> None:
        started = time.perf_counter()
        with self.database.transaction() as connection:
            first = "coalesce(first_step, (SELECT step FROM models WHERE id = model))"
            begin = f"UPDATE jobs SET status = 'running', first_step = {first}"
            if not connection.execute(f"{begin} WHERE id = ? AND {UNFINISHED}", (job["id"],)).rowcount:
                return
            [job] = self.database.query("SELECT * FROM jobs WHERE id = ?", job["id"])
            model = Model(**self.database.query("SELECT * FROM models WHERE id = ?", job["model"])[0])
            [batch] = self.database.query(
                "SELECT * FROM batches WHERE job = ? AND report IS NULL ORDER BY number LIMIT 1", job["id"]
            )
        config = JobConfig.model_validate_json(job["settings"])
        baseline = Baseline(**json.loads(model.baseline or "{}"))
        # Age is counted from the job's start, so that its own steps do not make its later batches stale.
        oldest = job["first_step"] - self.max_lag
        data, baseline, report = _job_data(unpacked(batch["groups"]), baseline, config, oldest)
        adapter = self.models.adapter(model)
        if data:
            with self.shared_model.learning(adapter) as backend:
                backend.set_optimizer(config.part(OptimizerConfig))
                report |= backend.forward_backward(data, config.part(LossConfig)) | backend.optim_step()
                if report.get("not_finite"):
                    raise NotFinite
        report = {"job": job["id"], "number": batch["number"], "step": model.step + bool(data), **report}
        report["seconds"] = time.perf_counter() - started
        if self._commit(model, baseline, report):
            if data:
                (adapter.folder / "optimizer.pt").unlink(missing_ok=True)
            self.on_step(report)

    def _commit(self, model: Model, baseline: Baseline, report: dict[str, Any]) -> bool:
        """Apply the step in one transaction. Without it the new checkpoint does not count, and is written again."""
        job = report["job"]
        with self.database.transaction() as connection:
            if not self.database.query("SELECT 1 FROM jobs WHERE id = ? AND status = 'running'", job):
                return False
            changes = report["step"], json.dumps(asdict(baseline)), model.id
            connection.execute("UPDATE models SET step = ?, baseline = ? WHERE id = ?", changes)
            done = json.dumps(report), job, report["number"]
            connection.execute("UPDATE batches SET report = ?, groups = NULL WHERE job = ? AND number = ?", done)
            if not self.database.query("SELECT 1 FROM batches WHERE job = ? AND report IS NULL LIMIT 1", job):
                connection.execute("UPDATE jobs SET status = 'succeeded' WHERE id = ?", (job,))
        return True


def _job_data(
    saved: list[Any], baseline: Baseline, config: JobConfig, oldest: int
) -> tuple[list[Datum], Baseline, dict[str, Any]]:
    """Turn a step's groups into data, without completions older than `oldest`. Also gives a baseline and figures."""
    groups = [
        [Rollout([call for call in with_repeats(calls) if call.version >= oldest], reward) for reward, calls in group]
        for group in saved
    ]
    rollouts = [rollout for group in groups for rollout in group]
    if config.rewards_are_advantages:
        data = [rollout.datum(rollout.score) for rollout in rollouts if rollout.calls]
    else:
        singles = [group[0] for group in groups if len(group) == 1]
        advantages, baseline = baseline.advantages([rollout.score for rollout in singles], config.scales_advantages)
        data = [datum for group in groups for datum in episode_credit(group, config.scales_advantages)]
        data += [
            rollout.datum(advantage)
            for rollout, advantage in zip(singles, advantages, strict=True)
            if rollout.calls and advantage is not None
        ]
    calls = [call for rollout in rollouts for call in rollout.calls]
    logprobs = [value for call in calls for value in call.logprobs]
    report = {
        "episodes": len(rollouts),
        "trained_episodes": len(data),
        "dropped_completions": sum(len(sent) for group in saved for _, sent in group) - len(calls),
        "reward": statistics.fmean(rollout.score for rollout in rollouts),
        "entropy": -statistics.fmean(logprobs or [0]),
        "sampled_tokens": len(logprobs),
    }
    return data, baseline, report
