"""Adding to an index, all or nothing."""

import hashlib
import os
import shutil
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from pathlib import Path

import sqlite_utils
from filelock import FileLock, Timeout

import envhub
from envhub_email_search.mail import owners, words
from envhub_email_search.mail.message import Copy
from envhub_email_search.mail.schema import TABLES, Role, open_read_only

_BATCH = 100
_USAGE = f"""
SELECT name, count(DISTINCT mail), sum(role = {Role.RECIPIENT}), sum(role = {Role.SENDER}),
    sum(role = {Role.SENDER} AND as_sent)
FROM (SELECT mail, max(role) AS as_sent FROM holdings WHERE holder = ? GROUP BY mail)
CROSS JOIN holdings USING (mail) CROSS JOIN holders ON holders.id = holder WHERE NOT is_mailbox GROUP BY holder"""
_CONTENT = (
    "SELECT digest, sender_name FROM mails JOIN texts USING (id)",
    "SELECT digest, message_id FROM copies JOIN mails ON mail = mails.id",
    # The digest covers who sent and received a mail, except by blind copy.
    f"""SELECT digest, name, role FROM holdings CROSS JOIN mails ON mail = mails.id CROSS JOIN holders
        ON holder = holders.id WHERE role NOT IN ({Role.SENDER}, {Role.RECIPIENT})""",
    "SELECT mailbox, position, address FROM owners",
)


@contextmanager
def writing(path: Path) -> Iterator["Writer"]:
    """Works on a copy, which replaces the index at the end. Readers never wait, and a crash changes nothing."""
    path = path.resolve()
    if path.is_dir():
        raise envhub.InputError(f"{path} is a folder. Name a file for the index, such as {path / 'index.sqlite'}.")
    staged = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock"), timeout=0):
            try:
                _stage(path, staged)
                with closing(sqlite3.connect(staged)) as connection:
                    yield Writer(sqlite_utils.Database(connection, execute_plugins=False))
                    connection.commit()
                with staged.open("r+b") as file:
                    os.fsync(file.fileno())
                staged.replace(path)
            finally:
                with suppress(OSError):
                    staged.unlink()
    except Timeout:
        raise envhub.InputError(f"Another import is writing {path}. Wait for it to finish.") from None
    except (OSError, sqlite3.Error) as error:
        reason = getattr(error, "strerror", None) or error
        raise envhub.EnvhubError(f"Cannot write the index {path}: {reason}. It is as it was before.") from error


def _stage(path: Path, staged: Path) -> None:
    staged.unlink(missing_ok=True)
    staged.touch(mode=0o600)  # It is someone's mail.
    if path.exists() and path.stat().st_size:
        open_read_only(path).close()
        shutil.copyfile(path, staged)
        shutil.copymode(path, staged)


class Writer:
    def __init__(self, database: sqlite_utils.Database) -> None:
        # The file is thrown away on any failure, so it needs no journal.
        database.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -65536")
        if not database.table_names():
            database.executescript(TABLES)
        self._database = database
        self._run: Callable[..., sqlite3.Cursor] = database.conn.execute
        self._holder = lru_cache(maxsize=100_000)(self._find_holder)
        self._last_searchable = self._last_row()
        self._refiled: set[int] = set()
        self._run("BEGIN")

    def add(self, copy: Copy, mailbox: str, filed_as_sent: bool) -> bool:
        """Whether the mail is new. Another copy adds only its Message-ID, its mailbox and its blind copies."""
        holdings = {(self._holder(mailbox, True), Role.FILED_AS_SENT if filed_as_sent else Role.FILED)}
        holdings |= {(self._holder(one, False), Role.BLIND_COPY) for one in copy.bcc if one not in copy.cc}
        digest = copy.digest
        known = self._run("SELECT id FROM mails WHERE digest = ?", [digest]).fetchone()
        if known:
            row = known[0]
            self._merge(row, copy, {holder for holder, _ in holdings})
        else:
            row = self._run("INSERT INTO mails (digest, date) VALUES (?, ?)", [digest, copy.date]).lastrowid
            texts = copy.sender, copy.sender_name, copy.subject, copy.thread, " ".join(copy.to), " ".join(copy.cc)
            self._run("INSERT INTO texts VALUES (?, ?, ?, ?, ?, ?, ?, ?)", [row, *texts, copy.body])
            holdings |= {(self._holder(one, False), Role.RECIPIENT) for one in (*copy.to, *copy.cc)}
            holdings |= {(self._holder(copy.sender, False), Role.SENDER)} if copy.sender else set()
        rows = [(row, holder, int(role)) for holder, role in holdings]
        self._database.conn.executemany("INSERT OR IGNORE INTO holdings VALUES (?, ?, ?)", rows)
        if copy.message_id:
            self._run("INSERT OR IGNORE INTO copies VALUES (?, ?)", [row, copy.message_id])
        if row >= self._last_searchable + _BATCH:
            self._make_searchable()
        return not known

    def has_mailbox(self, mailbox: str) -> bool:
        return bool(self._run("SELECT 1 FROM holders WHERE is_mailbox = 1 AND name = ?", [mailbox]).fetchone())

    def set_owner(self, mailbox: str, addresses: Sequence[str]) -> tuple[str, ...]:
        """With no addresses, keeps those that were given before, or else infers them."""
        earlier = self._run("SELECT address FROM owners WHERE mailbox = ? AND given ORDER BY position", [mailbox])
        given = addresses or [address for (address,) in earlier]
        chosen = tuple(dict.fromkeys(given or self._inferred(mailbox)))
        self._run("DELETE FROM owners WHERE mailbox = ?", [mailbox])
        for position, address in enumerate(chosen):
            self._run("INSERT INTO owners VALUES (?, ?, ?, ?)", [mailbox, position, address, bool(given)])
        return chosen

    def finish(self) -> None:
        self._make_searchable()
        self._run("INSERT INTO search (search) VALUES ('optimize')")
        self._run("UPDATE about SET version = ?", [self._version()])

    def _make_searchable(self) -> None:
        """In batches of rising ids, as FTS5 writes a new segment whenever they fall."""
        last = self._last_row()
        for row in (*sorted(self._refiled), *range(self._last_searchable + 1, last + 1)):
            self._run("INSERT INTO search (rowid, subject, body, holders) VALUES (?, ?, ?, ?)", self._searchable(row))
        self._last_searchable, self._refiled = last, set()

    def _merge(self, row: int, copy: Copy, holders: set[int]) -> None:
        # Copies may spell the name differently. Keeping the greatest makes the order of import not matter.
        self._run(
            "UPDATE texts SET sender_name = :name WHERE id = :id AND sender_name < :name",
            {"name": copy.sender_name, "id": row},
        )
        # FTS5 keeps no text here, so to take a new holder it must be told what to forget.
        if row <= self._last_searchable and row not in self._refiled and not holders <= set(self._holders_of(row)):
            delete = "INSERT INTO search (search, rowid, subject, body, holders) VALUES ('delete', ?, ?, ?, ?)"
            self._run(delete, self._searchable(row))
            self._refiled.add(row)

    def _searchable(self, row: int) -> tuple[int, str, str, str]:
        subject, body = self._run("SELECT subject, body FROM texts WHERE id = ?", [row]).fetchone()
        return (
            row,
            words.indexed(subject),
            words.indexed(body),
            " ".join(map(words.holder_token, self._holders_of(row))),
        )

    def _holders_of(self, row: int) -> list[int]:
        return [one for (one,) in self._run("SELECT DISTINCT holder FROM holdings WHERE mail = ? ORDER BY 1", [row])]

    def _find_holder(self, name: str, is_mailbox: bool) -> int:
        key = [is_mailbox, name]
        self._run("INSERT OR IGNORE INTO holders (is_mailbox, name) VALUES (?, ?)", key)
        return int(self._run("SELECT id FROM holders WHERE is_mailbox = ? AND name = ?", key).fetchone()[0])

    def _inferred(self, mailbox: str) -> list[str]:
        holder = [self._holder(mailbox, True)]
        (size,) = self._run("SELECT count(DISTINCT mail) FROM holdings WHERE holder = ?", holder).fetchone()
        return owners.infer(mailbox, [owners.Usage(*row) for row in self._run(_USAGE, holder)], size)

    def _last_row(self) -> int:
        return int(self._run("SELECT coalesce(max(id), 0) FROM mails").fetchone()[0])

    def _version(self) -> str:
        """A sum of hashes, which needs no sorting to be the same in any order."""
        rows = ("\0".join(map(str, row)).encode() for query in _CONTENT for row in self._run(query))
        return f"{sum(int.from_bytes(hashlib.sha256(row).digest()[:8]) for row in rows) % 2**64:016x}"
