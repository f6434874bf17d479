"""The database of Tinker's API, beside the server's own."""

import shutil
from pathlib import Path

from envhub_trainer.server.database import Database

# Migration N takes the format from N - 1 to N. A released one never changes: add another.
_MIGRATIONS = (
    """
    CREATE TABLE runs (
        key TEXT PRIMARY KEY, owner TEXT NOT NULL, session TEXT NOT NULL, id TEXT NOT NULL, digest TEXT NOT NULL,
        base_model TEXT NOT NULL, lora TEXT NOT NULL, metadata TEXT NOT NULL, step INTEGER NOT NULL,
        next_seq INTEGER NOT NULL, used REAL NOT NULL, expires REAL, UNIQUE (owner, id)
    );
    CREATE TABLE calls (
        run TEXT NOT NULL REFERENCES runs ON DELETE CASCADE, seq INTEGER NOT NULL, kind TEXT NOT NULL,
        digest TEXT NOT NULL, received REAL NOT NULL, media_type TEXT, request BLOB, result BLOB, PRIMARY KEY (run, seq)
    );
    CREATE INDEX waiting_calls ON calls (run, seq) WHERE media_type IS NULL;
    CREATE TABLE snapshots (
        key TEXT PRIMARY KEY, run TEXT NOT NULL REFERENCES runs, name TEXT, created REAL NOT NULL, used REAL NOT NULL,
        expires REAL, size INTEGER NOT NULL, metadata TEXT NOT NULL, UNIQUE (run, name)
    );
    CREATE TABLE samplers (
        owner TEXT NOT NULL, session TEXT NOT NULL, id TEXT NOT NULL,
        snapshot TEXT REFERENCES snapshots ON DELETE CASCADE, path TEXT, follows TEXT, expires REAL NOT NULL,
        PRIMARY KEY (owner, id)
    );
    CREATE INDEX samplers_by_snapshot ON samplers (snapshot)
    """,
)


class TinkerDatabase(Database):
    @property
    def migrations(self) -> tuple[str, ...]:
        return _MIGRATIONS

    def execute(self, sql: str, *parameters: object) -> None:
        with self.transaction() as connection:
            connection.execute(sql, parameters)

    def remove_orphans(self, folder: Path, keys: str) -> None:
        """Delete what a crash left in `folder`: all that the query `keys` does not name."""
        known = {row["key"] for row in self.query(keys)}
        for path in folder.glob("*"):
            if path.name not in known:
                shutil.rmtree(path, ignore_errors=True)
