"""One copy of a message, as the index takes it in."""

import codecs
import hashlib
import re
from dataclasses import dataclass

from envhub_email_search.mail import headers
from envhub_email_search.mail.bodies import body_text
from envhub_email_search.mail.decoding import header_text
from envhub_email_search.mail.headers import DamagedError

MAX_BYTES = 64 * 2**20
UNDATED = "1970-01-01 00:00:00"
_MAIL_FIELDS = {"from", "to", "cc", "subject", "date", "message-id", "content-type"}
_REPLY_MARKS = re.compile(r"\A(?:\s*(?:(?:re|fwd?|aw|wg|sv|tr|回复|转发)\s*(?:\[\d+\])?\s*[:\uff1a]|\[[^\]]{1,40}\]))+")
_NAME = re.compile(r"[^\W\d_][^<>@]*")


@dataclass(frozen=True)
class Copy:
    message_id: str
    date: str
    sender: str
    sender_name: str
    to: tuple[str, ...]
    cc: tuple[str, ...]
    bcc: tuple[str, ...]
    subject: str
    body: str
    labelled_sent: bool = False

    @property
    def digest(self) -> str:
        """The same for all copies of a message."""
        people = (" ".join(sorted(self.to)), " ".join(sorted(self.cc)))
        return _hash(self.date, self.sender, *people, self.subject, self.body)[:24]

    @property
    def thread(self) -> str:
        """By subject, as Enron's mail has no References field. With no subject, by who takes part."""
        topic = _REPLY_MARKS.sub("", self.subject.casefold()).strip()
        return _hash(topic or " ".join(sorted({self.sender, *self.to})))[:16]


def parse(raw: bytes) -> Copy:
    """Raises DamagedError."""
    if len(raw) > MAX_BYTES:
        raise DamagedError(f"it is over {MAX_BYTES >> 20} MiB")
    raw = raw.removeprefix(codecs.BOM_UTF8).lstrip().replace(b"\r\n", b"\n")
    if not raw:
        raise DamagedError("it is empty")
    raw = raw if b"\n" in raw.rstrip() else raw.replace(b"\r", b"\n")
    envelope = b""
    if raw.startswith(b"From ") and not headers.FIELD_START.match(raw):
        envelope, _, raw = raw.partition(b"\n")
    fields, body = headers.split(raw)
    if _MAIL_FIELDS.isdisjoint(fields):
        raise DamagedError("it is not a mail message: it has no From, To, Subject or Date")
    name, sender = next(headers.people(fields.get("from") or fields.get("sender", "")))
    dates = (fields.get("date"), fields.get("received", "").rpartition(";")[2], _envelope_date(envelope))
    return Copy(
        message_id=headers.message_id(fields.get("message-id", "")),
        date=next(filter(None, map(headers.utc, filter(None, dates))), UNDATED),
        sender=sender or name.lower(),
        sender_name=name or _enron_name(fields.get("x-from", "")),
        to=headers.addresses(fields.get("to", "")),
        cc=headers.addresses(fields.get("cc", "")),
        bcc=headers.addresses(fields.get("bcc", "")),
        subject=header_text(fields.get("subject", "")),
        body=tidy(body_text(fields, body)),
        labelled_sent="sent" in map(str.strip, fields.get("x-gmail-labels", "").lower().split(",")),
    )


def tidy(body: str) -> str:
    return body.replace("\r\n", "\n").replace("\r", "\n").strip()


def _hash(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()


def _envelope_date(line: bytes) -> str:
    """Gmail writes the zone before the year, which the date parser also takes."""
    return " ".join(line.decode("latin-1").split()[2:])


def _enron_name(value: str) -> str:
    """The corpus keeps names apart from addresses, as in: Doe, Jane </O=ENRON/OU=NA/CN=JDOE>"""
    name = header_text(value.partition("<")[0]).strip("\"' ")
    last, comma, first = name.partition(", ")
    return "" if not _NAME.fullmatch(name) else f"{first} {last}" if comma and " " not in last else name
