"""The index file's format."""

import sqlite3
from contextlib import ExitStack
from enum import IntEnum
from pathlib import Path

import envhub

FORMAT = 1
_APPLICATION_ID = int.from_bytes(b"envM")


class Role(IntEnum):
    """Why a holder, which is a mailbox or an address, has a mail."""

    FILED = 0
    FILED_AS_SENT = 1
    SENDER = 2
    RECIPIENT = 3
    BLIND_COPY = 4


# Bodies stand apart from `mails`, which ranking reads for every match. `search` keeps no text of its own.
TABLES = f"""
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT};
CREATE TABLE about (version TEXT NOT NULL);
INSERT INTO about VALUES ('');
CREATE TABLE mails (id INTEGER PRIMARY KEY, digest TEXT NOT NULL UNIQUE, date TEXT NOT NULL);
CREATE TABLE texts (
    id INTEGER PRIMARY KEY REFERENCES mails, sender TEXT NOT NULL, sender_name TEXT NOT NULL, subject TEXT NOT NULL,
    thread TEXT NOT NULL, to_addresses TEXT NOT NULL, cc_addresses TEXT NOT NULL, body TEXT NOT NULL
);
CREATE TABLE copies (
    mail INTEGER REFERENCES mails, message_id TEXT, PRIMARY KEY (mail, message_id)
) WITHOUT ROWID;
CREATE INDEX copies_by_message_id ON copies (message_id);
CREATE TABLE holders (
    id INTEGER PRIMARY KEY, is_mailbox INTEGER NOT NULL, name TEXT NOT NULL, UNIQUE (is_mailbox, name)
);
CREATE TABLE holdings (
    mail INTEGER REFERENCES mails, holder INTEGER REFERENCES holders, role INTEGER, PRIMARY KEY (mail, holder, role)
) WITHOUT ROWID;
CREATE INDEX holdings_by_holder ON holdings (holder);
CREATE TABLE owners (
    mailbox TEXT, position INTEGER, address TEXT NOT NULL, given INTEGER NOT NULL, PRIMARY KEY (mailbox, position)
);
CREATE VIRTUAL TABLE search USING fts5(
    subject, body, holders, content = '', tokenize = 'porter unicode61 remove_diacritics 2'
);
"""


def open_read_only(path: Path) -> sqlite3.Connection:
    """An import replaces the file and never changes it, so a reader needs no locks and keeps the index it opened."""
    if not path.is_file():
        raise envhub.InputError(f"There is no mail index at {path}. Build one with: envhub email-search import SOURCE")
    with ExitStack() as on_failure:
        try:
            database = sqlite3.connect(f"{path.resolve().as_uri()}?immutable=1", uri=True, check_same_thread=False)
            on_failure.callback(database.close)
            kind, number = (
                database.execute(f"PRAGMA {one}").fetchone()[0] for one in ("application_id", "user_version")
            )
            if kind != _APPLICATION_ID:
                raise envhub.InputError(f"{path} is not a mail index. Name another file.")
            if number > FORMAT:
                raise envhub.InputError(
                    f"{path} is in index format {number}, and this version reads format {FORMAT}. "
                    "Upgrade envhub, or import the mail into another file."
                )
            database.execute("SELECT version FROM about").fetchone()
            database.execute(f"PRAGMA mmap_size = {2**31}")  # So that all episodes share one warm cache, the system's.
        except sqlite3.Error as error:
            raise envhub.InputError(
                f"{path} is not a mail index that can be read ({error}). "
                "Name another file, or delete it and import again."
            ) from None
        on_failure.pop_all()
    return database
