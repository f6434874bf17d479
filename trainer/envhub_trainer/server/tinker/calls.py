"""Each run's training calls, stored as they arrive, so that every one applies once and in order.

A call's result and its effect are one transaction. The gradient lives only in memory, so a `forward_backward` keeps its
request until the weights next change, and is run again if the gradient is lost.
"""

import hashlib
import sqlite3
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from envhub.terminal import counted
from envhub_trainer.server.config import Refusal
from envhub_trainer.server.tinker.database import TinkerDatabase
from envhub_trainer.server.tinker.runs import Run
from envhub_trainer.server.tinker.wire import Result

Kind = Literal["forward", "forward_backward", "optim_step", "save_weights", "save_weights_for_sampler", "load_weights"]

GAP_SECONDS = 5.0
"""How long a call waits for an earlier one. A client goes on to its next number when a request is refused."""
RESULTS_KEPT = 256
MAX_PASSES = 4096
_WAITING = "media_type IS NULL"
_IN_GRADIENT = f"request NOT NULL AND NOT {_WAITING}"


@dataclass(frozen=True)
class Call:
    run: str
    seq: int
    kind: Kind
    request: bytes


class Calls:
    def __init__(self, database: TinkerDatabase, max_waiting: int) -> None:
        self._database, self._max_waiting = database, max_waiting
        self.arrived = threading.Event()
        self._watched: dict[tuple[str, int], Future[Result]] = {}
        self._watching = threading.Lock()

    def accept(self, run: Run, seq: int | None, kind: Kind, request: bytes) -> None:
        """Queue a call. A repeat of it changes nothing."""
        if seq is None or not 1 <= seq < 1 << 62:
            raise Refusal(400, "A training call needs a seq_id, from 1.", "seq_id")
        digest = hashlib.sha256(kind.encode() + request).hexdigest()
        with self._database.transaction() as connection:
            if same := self._database.query("SELECT digest FROM calls WHERE run = ? AND seq = ?", run.key, seq):
                if same[0]["digest"] != digest:
                    raise Refusal(400, f"The seq_id {seq} was already used, by another call.", "seq_id")
                return
            self._check_room(run, seq)
            row = run.key, seq, kind, digest, time.time(), request
            connection.execute("INSERT INTO calls VALUES (?, ?, ?, ?, ?, NULL, ?, NULL)", row)
        self.arrived.set()

    def next_calls(self) -> list[tuple[str, int]]:
        """Return the run and the number of each call whose turn has come."""
        ready = f"""
            SELECT run, min(seq) AS first FROM calls JOIN runs ON run = key WHERE {_WAITING}
            GROUP BY run HAVING first = next_seq OR received < ?
        """
        return [(row["run"], row["first"]) for row in self._database.query(ready, time.time() - GAP_SECONDS)]

    def begin(self, run: str, seq: int) -> Call:
        """Read a call. From now on it is too late for any that it has waited for."""
        self._database.execute("UPDATE runs SET next_seq = ?, used = ? WHERE key = ?", seq, time.time(), run)
        [row] = self._database.query("SELECT run, seq, kind, request FROM calls WHERE run = ? AND seq = ?", run, seq)
        return Call(**row)

    @contextmanager
    def ending(self, call: Call, result: Result, in_gradient: bool = False) -> Iterator[sqlite3.Connection]:
        """Yield the transaction that stores a call's result, for whatever else the call changes."""
        with self._database.transaction() as connection:
            yield connection
            ended = (
                "UPDATE calls SET result = ?, media_type = ?, request = iif(?, request, NULL) WHERE run = ? AND seq = ?"
            )
            connection.execute(ended, (*result, in_gradient, call.run, call.seq))
            connection.execute("UPDATE runs SET next_seq = ? WHERE key = ?", (call.seq + 1, call.run))
            old = f"DELETE FROM calls WHERE run = ? AND seq <= ? AND request IS NULL AND NOT {_WAITING}"
            connection.execute(old, (call.run, call.seq - RESULTS_KEPT - self._max_waiting))
        with self._watching:
            if watched := self._watched.pop((call.run, call.seq), None):
                watched.set_result(result)

    def end(self, call: Call, result: Result, in_gradient: bool = False) -> None:
        with self.ending(call, result, in_gradient):
            pass

    def end_with_new_weights(self, call: Call, result: Result) -> None:
        """Move the run on to its next checkpoint, with no gradient."""
        with self.ending(call, result) as connection:
            connection.execute("UPDATE runs SET step = step + 1 WHERE key = ?", (call.run,))
            connection.execute(f"UPDATE calls SET request = NULL WHERE run = ? AND {_IN_GRADIENT}", (call.run,))

    def in_gradient(self, run: Run) -> list[int]:
        """Return the numbers of the passes since the weights last changed."""
        rows = self._database.query(f"SELECT seq FROM calls WHERE run = ? AND {_IN_GRADIENT} ORDER BY seq", run.key)
        return [row["seq"] for row in rows]

    def request(self, run: Run, seq: int) -> bytes:
        [row] = self._database.query("SELECT request FROM calls WHERE run = ? AND seq = ?", run.key, seq)
        return bytes(row["request"])

    def result(self, run: Run, seq: int) -> Future[Result]:
        with self._watching:
            rows = self._database.query("SELECT result, media_type FROM calls WHERE run = ? AND seq = ?", run.key, seq)
            if not rows:
                raise Refusal(404, f"The model has no call {seq}, or its result is no longer kept.", "request_id")
            if rows[0]["media_type"] is None:
                return self._watched.setdefault((run.key, seq), Future())
        return finished(Result(*rows[0].values()))

    def _check_room(self, run: Run, seq: int) -> None:
        now = self._database.query("SELECT next_seq FROM runs WHERE key = ? AND expires > 0", run.key)
        if not now:
            raise Refusal(400, f"The session of {run.id} has ended. Go on from a checkpoint of save_state.", "model_id")
        if seq < now[0]["next_seq"]:
            raise Refusal(400, f"The seq_id {seq} is too late: later calls have been applied.", "seq_id")
        owned = f"SELECT count(*) AS calls FROM calls JOIN runs ON run = key WHERE {_WAITING} AND owner = ?"
        # Calls that came ahead of their turn must not shut out the one that they wait for.
        is_awaited = seq == now[0]["next_seq"]
        if not is_awaited and self._database.query(owned, run.owner)[0]["calls"] >= self._max_waiting:
            raise Refusal(429, f"A key has at most {counted(self._max_waiting, 'unfinished call')}. Try again shortly.")


def finished(result: Result) -> Future[Result]:
    future: Future[Result] = Future()
    future.set_result(result)
    return future
