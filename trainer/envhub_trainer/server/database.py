"""The server's database."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from envhub.store.database import Store

# Migration N takes the format from N - 1 to N. A released one never changes: add another.
_MIGRATIONS = (
    """
    CREATE TABLE about (settings TEXT NOT NULL);
    CREATE TABLE models (
        id TEXT PRIMARY KEY, owner TEXT NOT NULL, name TEXT NOT NULL, step INTEGER NOT NULL, created REAL NOT NULL,
        baseline TEXT, UNIQUE (owner, name)
    );
    CREATE TABLE completions (
        id TEXT PRIMARY KEY, model TEXT NOT NULL REFERENCES models ON DELETE CASCADE, created REAL NOT NULL,
        conversation TEXT NOT NULL, tokens BLOB NOT NULL
    );
    CREATE INDEX completions_by_conversation ON completions (model, conversation);
    CREATE INDEX completions_by_age ON completions (created);
    CREATE TABLE jobs (
        id TEXT PRIMARY KEY, model TEXT NOT NULL REFERENCES models ON DELETE CASCADE, key TEXT, digest TEXT NOT NULL,
        created REAL NOT NULL, status TEXT NOT NULL, settings TEXT NOT NULL, first_step INTEGER, error TEXT,
        UNIQUE (model, key)
    );
    CREATE INDEX jobs_by_status ON jobs (status);
    CREATE TABLE batches (
        job TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE, number INTEGER NOT NULL, groups BLOB, report TEXT,
        PRIMARY KEY (job, number)
    );
    """,
    # A completion's prompt begins with the blocks that end at its `prefix`. One of format 1 has none, and is whole.
    """
    CREATE TABLE blocks (
        id BLOB PRIMARY KEY, model TEXT NOT NULL REFERENCES models ON DELETE CASCADE, parent BLOB, used REAL NOT NULL,
        tokens BLOB NOT NULL
    );
    CREATE INDEX blocks_by_model ON blocks (model);
    CREATE INDEX blocks_by_age ON blocks (used);
    ALTER TABLE completions ADD COLUMN prefix BLOB
    """,
    # Tokens may now end with their grammar. A `model` that is NULL is the base model.
    """
    ALTER TABLE completions ADD COLUMN untrainable TEXT;
    CREATE TABLE messages (
        id BLOB PRIMARY KEY, model TEXT REFERENCES models ON DELETE CASCADE, parent BLOB, used REAL NOT NULL,
        message TEXT NOT NULL
    );
    CREATE INDEX messages_by_model ON messages (model);
    CREATE INDEX messages_by_age ON messages (used);
    CREATE TABLE transcripts (
        id TEXT PRIMARY KEY, owner TEXT NOT NULL, model TEXT REFERENCES models ON DELETE CASCADE, created REAL NOT NULL,
        last BLOB NOT NULL, trajectory TEXT, history_from INTEGER
    );
    CREATE INDEX transcripts_by_trajectory ON transcripts (model, trajectory);
    CREATE INDEX transcripts_by_age ON transcripts (created)
    """,
)


class Database(Store):
    """One connection, on which threads take turns."""

    def __init__(self, path: Path) -> None:
        self._turn = threading.RLock()
        super().__init__(path, shared=True)

    @property
    def migrations(self) -> tuple[str, ...]:
        return _MIGRATIONS

    def query(self, sql: str, *parameters: Any) -> list[dict[str, Any]]:
        with self._turn:
            return super().query(sql, *parameters)

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._turn, super().transaction() as connection:
            yield connection
