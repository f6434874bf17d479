"""Reading a message's header fields.

The standard library's parsers of headers and addresses would take most of an import's time, and what they make of a
malformed address differs between Python's patch releases, which would change an index's version.
"""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_tz

from envhub_email_search.mail.decoding import decoded, header_text

MAX_HEADER_BYTES = 2**20
FIELD_START = re.compile(rb"[!-9;-~]{1,100}[ \t]*:")
_FIELD = re.compile(r"^([!-9;-~]++)[ \t]*:(.*(?:\n(?![!-9;-~]++[ \t]*:).*)*)", re.MULTILINE)
_CHARSET = re.compile(rb"""charset\s*=\s*["']?([\w.:-]+)""", re.IGNORECASE)
_ADDRESS_PART = re.compile(r'"(?:\\.|[^"\\])*+"|\((?:\\.|[^()\\]|\([^()]*+\))*+\)|<[^<>]*+>|[,;:]|(?:\\.|[^"(<,;:])++')
_PLAIN_LIST = re.compile(r"(?:\s*+[\w.+'&=/-]++@[\w.-]++\s*+(?:,|\Z))*+")


class DamagedError(Exception):
    """A message that cannot be read. Its text is the reason."""


def split(raw: bytes) -> tuple[dict[str, str], bytes]:
    """The fields by their lower-case names, and the body. Lines must end in LF."""
    head, _, body = raw.partition(b"\n\n")
    if not FIELD_START.match(head):
        raise DamagedError("it is not a mail message: it does not start with a header")
    if len(head) > MAX_HEADER_BYTES:
        raise DamagedError(f"its header is over {MAX_HEADER_BYTES >> 20} MiB")
    charset = None if head.isascii() else _CHARSET.search(raw)
    text = decoded(head, "iso-2022-jp" if b"\x1b$B" in head else charset[1].decode() if charset else "")
    fields: dict[str, str] = {}
    for name, value in _FIELD.findall(text):
        key = name.lower()
        if key not in fields:
            fields[key] = value.strip()
        elif key in ("to", "cc", "bcc"):
            fields[key] += f",{value}"
    return fields, body


def addresses(value: str) -> tuple[str, ...]:
    """In lower case, each once."""
    if not value:
        return ()
    if _PLAIN_LIST.fullmatch(value):
        found = [address.strip("'") for address in value.lower().replace(",", " ").split()]
    else:
        found = [address for _, address in people(value) if "@" in address]
    return tuple(dict.fromkeys(found))


def people(value: str) -> Iterator[tuple[str, str]]:
    """Each name and address. An address inside a name or a comment is not one."""
    name, bare, bracketed, comment = "", "", "", ""
    for part in [*_ADDRESS_PART.findall(" ".join(value.split())), None]:
        if part is None or part in ",;":
            loose = [word for word in bare.split() if "@" in word]
            if bracketed or loose or part is None:  # Otherwise this comma is the one in: Doe, Jane <jane@example.com>
                shown = header_text(name if bracketed else " ".join(one for one in name.split() if "@" not in one))
                for address in [bracketed] if bracketed else loose or [""]:
                    yield (shown or header_text(comment)).strip("' "), address.strip("'>").lower()
                name, bare, bracketed, comment = "", "", "", ""
            else:
                name, bare = f"{name[-200:]},", ""
        elif part == ":":
            name, bare = "", ""
        elif part[0] == "<":
            bracketed = bracketed or "".join(re.sub(r"\([^()]*\)", "", part[1:-1]).split()).rpartition(":")[2]
        elif part[0] == "(":
            comment = comment or part[1:-1]
        elif part[0] == '"':
            name += re.sub(r"\\(.)", r"\1", part[1:-1])
        else:
            name, bare = name + part, bare + part


def utc(value: str) -> str | None:
    """An RFC 5322 or ISO 8601 date as YYYY-MM-DD HH:MM:SS. One with no zone is taken to be in UTC."""
    value = " ".join(re.sub(r"\([^()]*\)", " ", value[:200]).split())
    try:
        if parts := parsedate_tz(value):
            when = datetime(*parts[:5], min(parts[5], 59)) - timedelta(seconds=parts[9] or 0)
        else:
            when = datetime.fromisoformat(value)
            when = when.astimezone(UTC).replace(tzinfo=None) if when.tzinfo else when
    except (ValueError, OverflowError, IndexError):
        return None
    return when.isoformat(" ", "seconds")


def message_id(value: str) -> str:
    """In angle brackets, however it was written. Empty if there is none."""
    inside = re.search(r"<([^<>]*)>", value)
    bare = "".join((inside[1] if inside else value).split()).strip("<>")
    return f"<{bare}>" if bare else ""
