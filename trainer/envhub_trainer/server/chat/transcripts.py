"""The messages of the completions that a later request may ask for: to continue one, or to collect a trajectory."""

import hashlib
import time
from collections.abc import Sequence
from typing import Any

from envhub.sdk.messages import AS_RECORDED, Message
from envhub.sdk.trajectory import shared_length
from envhub_trainer.server.config import MAX_COMPLETIONS, Refusal
from envhub_trainer.server.database import Database

_CHAIN = """
    WITH RECURSIVE chain AS (
        SELECT parent, message, 0 AS back FROM messages WHERE id = ?
        UNION ALL SELECT messages.parent, messages.message, back + 1
        FROM messages JOIN chain ON messages.id = chain.parent
    ) SELECT message FROM chain ORDER BY back DESC
"""


class Transcripts:
    """Each message is named by a hash of the conversation up to it, so a history is stored once."""

    def __init__(self, database: Database, retention_hours: float) -> None:
        self._database, self._seconds = database, 3600 * retention_hours

    def add(
        self,
        name: str,
        owner: str,
        model: str | None,
        messages: Sequence[Message],
        trajectory: str | None = None,
        history_from: int | None = None,
    ) -> None:
        """Keep a completion's messages, which end with its reply.

        Args:
            model: The id of the model that they are deleted with. The base model has none.
            trajectory: The tag in the model's name.
            history_from: How many messages a request that continues this one leaves out. With None, none may.
        """
        now, rows = time.time(), list[tuple[object, ...]]()
        last: bytes | None = None
        for message in messages:
            text = message.model_dump_json(exclude_defaults=True)
            key: bytes = hashlib.sha256((last or f"{owner}/{model}".encode()) + text.encode()).digest()[:16]
            rows.append((key, model, last, now, text))
            last = key
        with self._database.transaction() as connection:
            if model and not self._database.query("SELECT 1 FROM models WHERE id = ?", model):
                return  # It was deleted while it sampled.
            connection.executemany(
                "INSERT INTO messages VALUES (?, ?, ?, ?, ?)"
                " ON CONFLICT (id) DO UPDATE SET used = max(used, excluded.used)",
                rows,
            )
            row = name, owner, model, now, last, trajectory, history_from
            connection.execute("INSERT INTO transcripts VALUES (?, ?, ?, ?, ?, ?, ?)", row)

    def history(self, owner: str, name: str) -> list[Message]:
        """Return the conversation that a `previous_response_id` stands for."""
        query = "SELECT * FROM transcripts WHERE id = ? AND owner = ? AND created > ? AND history_from IS NOT NULL"
        with self._database.transaction():  # So that no sweep comes between the two queries.
            if rows := self._database.query(query, name, owner, time.time() - self._seconds):
                return list(map(_read, self._chain(rows[0]["last"])[rows[0]["history_from"] :]))
        # The same words for another key's response, of which a caller must learn nothing.
        why = "It may have expired, or had store set to false."
        raise Refusal(
            404, f"There is no response {name[:80]!r}. {why}", "previous_response_id", "previous_response_not_found"
        )

    def trajectory(self, model: str, tag: str) -> list[dict[str, Any]]:
        """Return a trajectory's calls in order. Each has the first `kept` messages of the one before, and its own."""
        query = "SELECT id, last FROM transcripts WHERE model = ? AND trajectory = ? AND created > ? ORDER BY rowid"
        calls, before = [], list[str]()
        rows = self._database.query(f"{query} LIMIT ?", model, tag, time.time() - self._seconds, MAX_COMPLETIONS + 1)
        if len(rows) > MAX_COMPLETIONS:
            raise Refusal(413, f"The trajectory has over {MAX_COMPLETIONS:,} completions, which is an episode's limit.")
        for row in rows:
            chain = self._chain(row["last"])
            kept, before = shared_length(before, chain), chain
            calls.append({"completion_id": row["id"], "kept": kept, "messages": list(map(_read, chain[kept:]))})
        return calls

    def sweep(self) -> None:
        oldest = time.time() - self._seconds
        with self._database.transaction() as connection:
            connection.execute("DELETE FROM transcripts WHERE created < ?", (oldest,))
            connection.execute("DELETE FROM messages WHERE used < ?", (oldest,))

    def _chain(self, last: bytes) -> list[str]:
        return [row["message"] for row in self._database.query(_CHAIN, last)]


def _read(text: str) -> Message:
    return Message.model_validate_json(text, context=AS_RECORDED)
