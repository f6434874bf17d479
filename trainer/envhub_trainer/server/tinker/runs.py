"""Training runs: the models that clients make, each with its LoRA's latest weights and optimizer on disk."""

import json
import re
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tinker import types

from envhub.errors import InputError
from envhub_trainer.backends.checkpoints import Checkpoints, Position
from envhub_trainer.model.guest_lora import GuestLora, Part
from envhub_trainer.server.config import MAX_MODELS, Refusal
from envhub_trainer.server.tinker.database import TinkerDatabase

LORA_ALPHA = 32
"""Tinker's, at every rank. Its recipes' learning rates assume it."""
MAX_RANK = 512
_MAX_METADATA_BYTES = 1 << 16


@dataclass(frozen=True)
class Run:
    key: str
    """The server's own name for it. Its `id` is the client's, and is unique only to its owner."""
    owner: str
    session: str
    id: str
    digest: str
    """Of the request that made it."""
    base_model: str
    lora: str
    metadata: str
    step: int
    next_seq: int
    used: float
    expires: float | None
    """When it closes, unless its client is heard from. None once it has closed, and only its checkpoints are left."""

    @property
    def lora_config(self) -> types.LoraConfig:
        return types.LoraConfig.model_validate_json(self.lora)


class Runs:
    def __init__(self, database: TinkerDatabase, folder: Path, base_model: str, base: Any, idle_hours: float) -> None:
        self._database, self._folder, self.base_model, self._base = database, folder, base_model, base
        self._idle_seconds = idle_hours * 3600
        self._creating = threading.Lock()
        if others := database.query("SELECT base_model FROM runs WHERE base_model != ?", base_model):
            other = others[0]["base_model"]
            raise InputError(f"The models in {folder} have model = {other!r}. Keep that, or name another --state.")
        database.remove_orphans(folder, "SELECT key FROM runs WHERE expires NOT NULL")
        # Time without a server is not a client's silence.
        database.execute("UPDATE runs SET expires = ? WHERE expires > 0", time.time() + self._idle_seconds)

    def of(self, owner: str) -> list[Run]:
        """List the newest first."""
        rows = self._database.query("SELECT * FROM runs WHERE owner = ? ORDER BY rowid DESC", owner)
        return [Run(**row) for row in rows]

    def find(self, owner: str, run_id: str) -> Run:
        if rows := self._database.query("SELECT * FROM runs WHERE owner = ? AND id = ?", owner, run_id):
            return Run(**rows[0])
        raise Refusal(404, f"There is no model {run_id[:120]!r}.", "model_id", "model_not_found")

    def by_key(self, key: str) -> Run:
        return Run(**self._database.query("SELECT * FROM runs WHERE key = ?", key)[0])

    def checkpoints(self, run: Run) -> Checkpoints:
        return Checkpoints(self._folder / run.key)

    def check_base_model(self, name: str | None) -> None:
        if name not in (None, self.base_model):
            raise Refusal(400, f"This server has only the base model {self.base_model!r}.", "base_model")

    def fresh_weights(self, config: types.LoraConfig) -> Callable[[Path], None]:
        """Return what writes a new LoRA into a folder."""
        trains: dict[Part, bool] = {
            "attention": config.train_attn,
            "mlp": config.train_mlp,
            "head": config.train_unembed,
        }
        parts = [part for part, is_trained in trains.items() if is_trained]
        if not 1 <= config.rank <= MAX_RANK or not parts:
            raise Refusal(400, f"A LoRA needs a rank from 1 to {MAX_RANK}, and some layers to train.", "lora_config")
        seed = secrets.randbits(63) if config.seed is None else config.seed % (1 << 63)
        return lambda into: GuestLora.fresh(self._base, parts, config.rank, LORA_ALPHA, seed).save(
            into, self.base_model
        )

    def create(
        self,
        owner: str,
        session: str,
        number: int,
        digest: str,
        lora: types.LoraConfig,
        metadata: Mapping[str, Any] | None,
        write: Callable[[Path], None],
    ) -> Run:
        """Make a session's model of that number, whose first weights `write` puts in a folder. A repeat makes none."""
        run_id, now = session_item(session, "train", number), time.time()
        about = self.base_model, lora.model_dump_json(), stored_metadata(metadata)
        run = Run(secrets.token_hex(8), owner, session, run_id, digest, *about, 0, 1, now, now + self._idle_seconds)
        with self._creating:
            owned = self.of(owner)
            if earlier := next((other for other in owned if other.id == run_id), None):
                if earlier.digest != digest:
                    raise Refusal(400, f"{run_id} was already made, by another request.", "model_seq_id")
                return earlier
            if sum(other.expires is not None for other in owned) >= MAX_MODELS:
                raise Refusal(400, f"A key has at most {MAX_MODELS} models in training. Close a ServiceClient.")
            self.checkpoints(run).save(Position(), write)
            values = vars(run).values()
            self._database.execute(f"INSERT INTO runs VALUES ({', '.join('?' * len(values))})", *values)
        return run

    def keep_alive(self, owner: str, session: str) -> None:
        alive = "UPDATE runs SET expires = ? WHERE owner = ? AND session = ? AND expires > 0"
        self._database.execute(alive, time.time() + self._idle_seconds, owner, session)

    def finish(self, owner: str, session: str) -> None:
        ending = "UPDATE runs SET expires = 0 WHERE owner = ? AND session = ? AND expires NOT NULL"
        self._database.execute(ending, owner, session)

    def sweep(self) -> list[str]:
        """Close the runs whose clients have gone, once their calls have ended. Returns their keys."""
        with self._database.transaction() as connection:
            gone = (
                "SELECT key FROM runs WHERE expires < ? AND key NOT IN (SELECT run FROM calls WHERE media_type IS NULL)"
            )
            keys = [row["key"] for row in self._database.query(gone, time.time())]
            for key in keys:
                connection.execute("UPDATE runs SET expires = NULL WHERE key = ?", (key,))
                connection.execute("DELETE FROM calls WHERE run = ?", (key,))
            connection.execute("DELETE FROM runs WHERE expires IS NULL AND key NOT IN (SELECT run FROM snapshots)")
        for key in keys:
            shutil.rmtree(self._folder / key, ignore_errors=True)
        return keys


def session_item(session: str, kind: str, number: int) -> str:
    """Name a session's model or sampler. For a model, the client works out this same name itself."""
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", session) or not 0 <= number < 1 << 62:
        raise Refusal(400, "The request needs a session_id from create_session, and a number from 0.", "session_id")
    return f"{session}:{kind}:{number}"


def stored_metadata(metadata: Mapping[str, Any] | None) -> str:
    """Return it as JSON whose values are all text, which is how the client reads it back."""
    texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in (metadata or {}).items()}
    if len(stored := json.dumps(texts)) > _MAX_METADATA_BYTES:
        raise Refusal(400, f"user_metadata is over the limit of {_MAX_METADATA_BYTES:,} bytes.", "user_metadata")
    return stored
