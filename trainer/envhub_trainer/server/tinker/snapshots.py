"""Copies of a run's weights: Tinker's checkpoints, and the unnamed ones behind its sampling clients."""

import re
import secrets
import shutil
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from envhub_trainer.backends.checkpoints import ADAPTER_FILES, Checkpoints, Position
from envhub_trainer.server.config import Refusal
from envhub_trainer.server.models import Adapter
from envhub_trainer.server.tinker.database import TinkerDatabase
from envhub_trainer.server.tinker.runs import Run, stored_metadata

STATE, FOR_SAMPLER = "weights", "sampler_weights"
"""The kinds of checkpoint, as a path names them. Only the first has the optimizer."""
ADAM_FILE = "optimizer.pt"
MAX_CHECKPOINTS = 4096
UNNAMED_KEPT = 32
_MAX_TTL_SECONDS = 10 * 366 * 86_400


@dataclass(frozen=True)
class Snapshot:
    key: str
    run: str
    name: str | None
    """Such as `weights/final`."""
    created: float
    used: float
    expires: float | None
    size: int
    metadata: str


@dataclass(frozen=True)
class SamplingSession:
    owner: str
    session: str
    id: str
    snapshot: str | None = None
    """None for the base model."""
    path: str | None = None
    follows: str | None = None
    """For an inflight client, the run whose later inflight saves it moves on to."""
    expires: float = 0.0


class Snapshots:
    def __init__(self, database: TinkerDatabase, folder: Path, idle_hours: float) -> None:
        self._database, self._folder, self._idle_seconds = database, folder, idle_hours * 3600
        self._held: Counter[str | None] = Counter()
        self._holding = threading.Lock()
        database.remove_orphans(folder, "SELECT key FROM snapshots")
        database.execute("UPDATE samplers SET expires = ? WHERE expires > 0", time.time() + self._idle_seconds)

    def adapter(self, key: str) -> Adapter:
        return Adapter(key, 0, self._folder / key, is_guest=True)

    def of(self, run: Run) -> list[Snapshot]:
        """List a run's checkpoints, the oldest first."""
        named = "SELECT * FROM snapshots WHERE run = ? AND name NOT NULL ORDER BY rowid"
        return [Snapshot(**row) for row in self._database.query(named, run.key)]

    def find(self, owner: str, path: str) -> Snapshot:
        """Find one by its `tinker://RUN/KIND/NAME`."""
        run_id, _, name = path.removeprefix("tinker://").partition("/")
        owned = "SELECT * FROM snapshots WHERE name = ? AND run = (SELECT key FROM runs WHERE owner = ? AND id = ?)"
        if rows := self._database.query(owned, name, owner, run_id):
            return Snapshot(**rows[0])
        raise Refusal(404, f"There is no checkpoint {path[:300]!r}.", "path", "model_not_found")

    def new_name(self, run: Run, kind: str, given: str | None, overwrite: bool) -> str:
        if given is not None and not re.fullmatch(r"\w[\w.:=+@-]{0,199}", given, re.ASCII):
            raise Refusal(400, "A checkpoint's name has up to 200 letters, digits and the marks _ . : = + @ -", "path")
        name, taken = f"{kind}/{given or secrets.token_hex(8)}", {snapshot.name for snapshot in self.of(run)}
        if name in taken and not overwrite:
            raise Refusal(400, f"There is already a checkpoint {path_of(run, name)}. Choose another name.", "path")
        if name not in taken and len(taken) >= MAX_CHECKPOINTS:
            raise Refusal(400, f"A model has at most {MAX_CHECKPOINTS:,} checkpoints. Delete some.")
        return name

    def write(
        self, run: Run, source: Path, name: str | None, ttl: int | None, metadata: Mapping[str, str] | None
    ) -> Snapshot:
        """Copy a run's weights. The copy counts once it is given to `record`."""
        key, expires, stored = secrets.token_hex(8), _expiry(ttl), stored_metadata(metadata)
        is_state = (name or "").startswith(f"{STATE}/")
        folder = Checkpoints(self._folder / key).save(Position(), lambda into: copy_weights(source, into, is_state))
        size = sum(file.stat().st_size for file in folder.iterdir())
        return Snapshot(key, run.key, name, time.time(), time.time(), expires, size, stored)

    def record(self, connection: sqlite3.Connection, snapshot: Snapshot) -> None:
        """Add it in the caller's transaction. One that had its name stays, unnamed, for its sampling clients."""
        replaced = "UPDATE snapshots SET name = NULL WHERE run = ? AND name = ?"
        connection.execute(replaced, (snapshot.run, snapshot.name))
        connection.execute("INSERT INTO snapshots VALUES (?, ?, ?, ?, ?, ?, ?, ?)", tuple(vars(snapshot).values()))

    def restore(self, snapshot: Snapshot, with_optimizer: bool, into: Path) -> None:
        if with_optimizer and not (snapshot.name or "").startswith(f"{STATE}/"):
            raise Refusal(400, "That checkpoint has no optimizer. Give one from save_state.", "path")
        Position.read(source := self.adapter(snapshot.key).folder)
        copy_weights(source, into, with_optimizer)

    def set_ttl(self, snapshot: Snapshot, ttl: int | None) -> None:
        self._database.execute("UPDATE snapshots SET expires = ? WHERE key = ?", _expiry(ttl), snapshot.key)

    def delete(self, key: str) -> None:
        self._database.execute("DELETE FROM snapshots WHERE key = ?", key)
        shutil.rmtree(self._folder / key, ignore_errors=True)

    def record_sampler(self, connection: sqlite3.Connection, sampler: SamplingSession) -> None:
        values = vars(sampler) | {"expires": time.time() + self._idle_seconds}
        connection.execute("INSERT OR REPLACE INTO samplers VALUES (?, ?, ?, ?, ?, ?, ?)", tuple(values.values()))
        connection.execute("UPDATE samplers SET snapshot = ? WHERE follows = ?", (sampler.snapshot, sampler.follows))

    def add_sampler(self, owner: str, session: str, sampler_id: str, path: str | None) -> None:
        with self._database.transaction() as connection:
            snapshot = None if path is None else self.find(owner, path).key
            self.record_sampler(connection, SamplingSession(owner, session, sampler_id, snapshot, path))

    def use_sampler(self, owner: str, sampler_id: str) -> SamplingSession:
        if not (rows := self._database.query("SELECT * FROM samplers WHERE owner = ? AND id = ?", owner, sampler_id)):
            raise Refusal(
                404,
                f"There is no sampling client {sampler_id[:120]!r}. Its session ended, its checkpoint was deleted, or "
                f"it is not among the {UNNAMED_KEPT} that its model used last. save_weights_for_sampler keeps weights.",
                "sampling_session_id",
            )
        self._database.execute("UPDATE snapshots SET used = ? WHERE key = ?", time.time(), rows[0]["snapshot"])
        return SamplingSession(**rows[0])

    @contextmanager
    def held(self, owner: str, sampler_id: str | None, path: str | None) -> Iterator[Adapter | None]:
        """Yield the weights to sample from, or None for the base model. They stay, even if a save replaces them."""
        with self._holding:
            if sampler_id is not None:
                key = self.use_sampler(owner, sampler_id).snapshot
            else:
                key = None if path is None else self.find(owner, path).key
            self._held[key] += 1
        try:
            yield self.adapter(key) if key else None
        finally:
            with self._holding:
                self._held -= Counter([key])

    def keep_alive(self, owner: str, session: str, alive: bool = True) -> None:
        expires = time.time() + self._idle_seconds if alive else 0
        self._database.execute(
            "UPDATE samplers SET expires = ? WHERE owner = ? AND session = ?", expires, owner, session
        )

    def sweep(self) -> None:
        """Delete what has expired, and the unnamed copies that no client is likely to ask for."""
        self._database.execute("DELETE FROM samplers WHERE expires < ?", time.time())
        for row in self._database.query("SELECT key FROM snapshots WHERE expires < ?", time.time()):
            self.delete(row["key"])
        unwanted = """
            SELECT key FROM (
                SELECT key, row_number() OVER (PARTITION BY run ORDER BY used DESC) AS place
                FROM snapshots WHERE name IS NULL
            ) WHERE place > ? OR NOT EXISTS (SELECT 1 FROM samplers WHERE snapshot = key)
        """
        for row in self._database.query(unwanted, UNNAMED_KEPT):
            with self._holding:
                if not self._held[row["key"]]:
                    self.delete(row["key"])


def path_of(run: Run, name: str | None) -> str:
    return f"tinker://{run.id}/{name}"


def copy_weights(source: Path, into: Path, with_optimizer: bool) -> None:
    """Copy an adapter. A run that has taken no step has no optimizer to go with it."""
    for name in ADAPTER_FILES:
        shutil.copyfile(source / name, into / name)
    if with_optimizer and (source / ADAM_FILE).exists():
        shutil.copyfile(source / ADAM_FILE, into / ADAM_FILE)


def _expiry(ttl: int | None) -> float | None:
    if ttl is not None and not 0 < ttl <= _MAX_TTL_SECONDS:
        raise Refusal(400, "ttl_seconds must be from a second to ten years.", "ttl_seconds")
    return None if ttl is None else time.time() + ttl
