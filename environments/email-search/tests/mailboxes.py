"""Invented mail, in the forms that people keep it in."""

import csv
import io
import os
import tarfile
from pathlib import Path

import pytest
from hypothesis import settings

from envhub_email_search.mail.index import MailIndex

DATA = Path(os.environ.get("ENVHUB_TEST_DATA") or Path(__file__).resolve().parents[4] / "shared" / "data")
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="needs real mail in ../shared/data or $ENVHUB_TEST_DATA")
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def message(subject="Hello", body="Some text.", sender="ann@example.com", to="bob@example.com", day=1, **fields):
    """Sent at noon UTC on that day of March 2021. `message_id="<a@b>"` adds a field, and None removes one."""
    named = {name.replace("_", "-").title(): value for name, value in fields.items()}
    head = {"From": sender, "To": to, "Subject": subject, "Date": f"{day} Mar 2021 12:00:00 +0000", **named}
    text = "".join(f"{name}: {value}\n" for name, value in head.items() if value is not None)
    return f"{text}\n".encode() + (body if isinstance(body, bytes) else f"{body}\n".encode())


def multipart(kind, *parts, **fields):
    body = "".join(f"--cut-{kind}\n{part}\n" for part in parts) + f"--cut-{kind}--"
    return message(body=body, content_type=f'multipart/{kind}; boundary="cut-{kind}"', **fields)


def mbox(messages):
    escaped = (raw.replace(b"\nFrom ", b"\n>From ") for raw in messages)
    return b"".join(b"From 1234@xxx Mon Mar 01 12:00:00 +0000 2021\n" + raw + b"\n" for raw in escaped)


def kaggle_csv(files, header=("file", "message"), **dialect):
    text = io.StringIO()
    rows = ((name.removeprefix("maildir/"), raw.decode()) for name, raw in files.items())
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return text.getvalue()


def saved(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)
    return file


def folder(root, files):
    for name, raw in files.items():
        saved(root / name, raw)
    return root


def archive(file, files, compression="gz"):
    with tarfile.open(file, f"w:{compression}") as tar:
        for name, raw in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(raw)
            tar.addfile(member, io.BytesIO(raw))
    return file


def all_mail(index_file):
    with MailIndex(index_file) as index:
        return list(index.mails(None))


def version(index_file):
    with MailIndex(index_file) as index:
        return index.version


JANE, RAJ = "jane.doe@example.com", "raj.roe@example.com"
CORPUS = {
    "maildir/doe-j/inbox/1.": message("Budget", 'A "café", then\n\nFrom here on.', RAJ, JANE, 1, message_id="<1@x>"),
    "maildir/doe-j/inbox/2.": message("Lunch", "At noon; bring soup.", "kim@example.org", JANE, 2, message_id="<2@x>"),
    "maildir/doe-j/sent/1.": message("Offer", "We accept.", JANE, "lee@example.org", 3, message_id="<3@x>"),
    "maildir/roe-r/sent/1.": message("Budget", 'A "café", then\n\nFrom here on.', RAJ, JANE, 1, message_id="<4@x>"),
    "maildir/roe-r/inbox/1.": message("Salary", "A secret raise.", "hr@example.com", RAJ, 4, message_id="<5@x>"),
}
"""Laid out as the Enron corpus is: five files, of which two are copies of one mail."""
