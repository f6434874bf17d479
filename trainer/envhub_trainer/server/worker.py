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
from envhub_trainer.learning.advantages import Baseline, group_advantages
from envhub_trainer.learning.learner import Example
from envhub_trainer.runs.config import UpdateConfig
from envhub_trainer.runs.local_student import update
from envhub_trainer.server.engine import Engine
from envhub_trainer.server.jobs import UNFINISHED, Jobs
from envhub_trainer.server.ledger import Ledger
from envhub_trainer.server.models import Model, Models
from envhub_trainer.server.records import Records, as_tokens, unpacked

_SECONDS_BETWEEN_SWEEPS = 60.0

log = logging.getLogger(__name__)


@dataclass
class Worker:
    ledger: Ledger
    models: Models
    jobs: Jobs
    records: Records
    engine: Engine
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
                    self.records.sweep()
                    swept = time.monotonic()
                waiting = self.ledger.query(f"SELECT * FROM jobs WHERE {UNFINISHED} ORDER BY rowid")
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
        if not self.ledger.query("SELECT 1 FROM models WHERE id = ?", job["model"]):
            self.models.remove_files(job["model"])

    def _step(self, job: dict[str, Any]) -> None:
        started = time.perf_counter()
        with self.ledger.transaction() as connection:
            first = "coalesce(first_step, (SELECT step FROM models WHERE id = model))"
            begin = f"UPDATE jobs SET status = 'running', first_step = {first}"
            if not connection.execute(f"{begin} WHERE id = ? AND {UNFINISHED}", (job["id"],)).rowcount:
                return
            [job] = self.ledger.query("SELECT * FROM jobs WHERE id = ?", job["id"])
            model = Model(**self.ledger.query("SELECT * FROM models WHERE id = ?", job["model"])[0])
            [batch] = self.ledger.query(
                "SELECT * FROM batches WHERE job = ? AND report IS NULL ORDER BY number LIMIT 1", job["id"]
            )
        config = UpdateConfig.model_validate_json(job["settings"])
        baseline = Baseline(**json.loads(model.baseline or "{}"))
        # Age is counted from the job's start, so that its own steps do not make its later batches stale.
        oldest = job["first_step"] - self.max_lag
        examples, baseline, report = _examples(unpacked(batch["groups"]), baseline, config.scales_advantages, oldest)
        adapter = self.models.adapter(model)
        if examples:
            with self.engine.learning(adapter) as learner:
                report |= update(learner, config, examples, model.step, self.engine.sampler.gap_limit)
        report = {"job": job["id"], "number": batch["number"], "step": model.step + bool(examples), **report}
        report["seconds"] = time.perf_counter() - started
        if self._commit(model, baseline, report):
            if examples:
                (adapter.folder / "optimizer.pt").unlink(missing_ok=True)
            self.on_step(report)

    def _commit(self, model: Model, baseline: Baseline, report: dict[str, Any]) -> bool:
        """One transaction applies the step. Without it the new checkpoint does not count, and is written again."""
        job = report["job"]
        with self.ledger.transaction() as connection:
            if not self.ledger.query("SELECT 1 FROM jobs WHERE id = ? AND status = 'running'", job):
                return False
            changes = report["step"], json.dumps(asdict(baseline)), model.id
            connection.execute("UPDATE models SET step = ?, baseline = ? WHERE id = ?", changes)
            done = json.dumps(report), job, report["number"]
            connection.execute("UPDATE batches SET report = ?, groups = NULL WHERE job = ? AND number = ?", done)
            if not self.ledger.query("SELECT 1 FROM batches WHERE job = ? AND report IS NULL LIMIT 1", job):
                connection.execute("UPDATE jobs SET status = 'succeeded' WHERE id = ?", (job,))
        return True


def _examples(
    groups: list[Any], baseline: Baseline, scale: bool, oldest: int
) -> tuple[list[Example], Baseline, dict[str, Any]]:
    singles, baseline = baseline.advantages([group[0][0] for group in groups if len(group) == 1], scale)
    examples, dropped, logprobs = [], 0, list[float]()
    for group in groups:
        rewards = [reward for reward, _ in group]
        own: Sequence[float | None] | None = [singles.pop(0)] if len(group) == 1 else group_advantages(rewards, scale)
        advantages = own or [None] * len(group)
        for (_, saved), advantage in zip(group, advantages, strict=True):
            fresh = [tokens for tokens in map(as_tokens, saved) if tokens.version >= oldest]
            dropped += len(saved) - len(fresh)
            logprobs += (value for tokens in fresh for value in tokens.logprobs)
            if fresh and advantage is not None:
                examples.append(Example(fresh, advantage))
    rewards = [reward for group in groups for reward, _ in group]
    counts = {"episodes": len(rewards), "trained_episodes": len(examples), "dropped_completions": dropped}
    figures = {"reward": statistics.fmean(rewards), "entropy": -statistics.fmean(logprobs or [0])}
    return examples, baseline, counts | figures | {"sampled_tokens": len(logprobs)}
