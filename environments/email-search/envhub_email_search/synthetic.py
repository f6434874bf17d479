"""A small generated mailbox, so that the environment runs before anything is imported. No one in it is real."""

import hashlib
import random
import tempfile
import zlib
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from functools import cache
from pathlib import Path

from filelock import FileLock

import envhub

_FIRST = ("ada", "bo", "cleo", "dev", "edda", "finn", "gita", "hugo", "ines", "jun", "kofi", "lena", "milo", "nia")
_LAST = ("alder", "birch", "cedar", "elm", "hazel", "larch", "maple", "olive", "rowan", "spruce", "willow")
_PROJECTS = (
    *("Harbor", "Lantern", "Meadow", "Orchard", "Summit", "Canyon", "Glacier", "Prairie", "Beacon", "Compass"),
    *("Falcon", "Granite", "Juniper", "Kestrel", "Lagoon", "Monsoon", "Nectar", "Quartz", "Saffron", "Timber"),
)
_THINGS = (
    *("turbines", "pallets", "scanners", "cables", "banners", "laptops", "valves", "tiles", "sensors", "badges"),
    *("ladders", "filters", "batteries", "projectors", "helmets", "benches", "routers", "pumps", "crates", "lamps"),
)
_PLACES = ("Lisbon", "Osaka", "Denver", "Nairobi", "Tallinn", "Quito", "Perth", "Bergen", "Austin", "Porto", "Dakar")
_TOPICS = {
    "quote": "The supplier in {place} quoted {amount} for the {thing}. Shall we accept it?",
    "invoice": "We still owe {amount} for the {thing} that went to {place}. Please approve the payment.",
    "delivery": "The {thing} reach {place} next week. If the driver is late, call {phone}.",
    "contact": "Our new contact in {place} looks after the {thing}. Their number is {phone}.",
    "forecast": "Demand for {thing} in {place} should grow by {percent} next quarter.",
    "handbook": "The guide to installing the {thing} in {place} is now at {link} for review.",
    "visit": "I would like to inspect the {thing} in {place} before we sign anything. Can you come along?",
    "delay": "Customs in {place} is holding the {thing}, so the launch has to wait.",
}
_REPLIES = ("Thanks, that works for me.", "Let me check with the team first.", "Agreed. Please go ahead.")
_INBOXES, _THREADS = 8, 110


def synthetic_index() -> Path:
    """Built on first use, and again when this file changes."""
    file = envhub.data_folder("email-search") / "cache" / f"synthetic-{_stamp()}.sqlite"
    if not file.exists():
        from envhub_email_search.mail.importing import add_messages

        file.parent.mkdir(exist_ok=True)
        with FileLock(file.parent / ".synthetic.lock"), tempfile.TemporaryDirectory(dir=file.parent) as scratch:
            if not file.exists():
                staged = Path(scratch, file.name)
                for first, last in zip(_FIRST[:_INBOXES], _LAST, strict=False):
                    owner = f"{first}.{last}@example.com"
                    add_messages(staged, f"{last}-{first[0]}", [owner], _messages(owner))
                staged.replace(file)
    return file


@cache
def _stamp() -> str:
    code = b"".join(file.read_bytes() for file in (Path(__file__), *sorted(Path(__file__).parent.glob("mail/*.py"))))
    return hashlib.sha256(code).hexdigest()[:12]


def _messages(owner: str) -> Iterator[bytes]:
    draws = random.Random(owner)
    people = [f"{draws.choice(_FIRST)}.{draws.choice(_LAST)}@example.{draws.choice(('org', 'net'))}" for _ in range(14)]
    for _ in range(_THREADS):
        topic, template = draws.choice(list(_TOPICS.items()))
        project, place, thing = draws.choice(_PROJECTS), draws.choice(_PLACES), draws.choice(_THINGS)
        body = template.format(
            place=place,
            thing=thing,
            amount=f"${draws.randint(3, 900) * 50:,}",
            phone=f"{draws.randint(201, 989)}-555-01{draws.randint(0, 99):02}",  # The range that is kept for fiction.
            percent=f"{draws.randint(2, 40)}%",
            link=f"https://example.com/{project.lower()}/{draws.randint(100, 999)}",
        )
        subject = f"{project} {thing} {topic}"
        when = datetime(2024, 1, 1, 8, tzinfo=UTC) + timedelta(
            days=draws.randint(0, 365), minutes=draws.randint(0, 540)
        )
        sender, recipient = draws.sample([owner, draws.choice(people)], 2)
        yield _message(sender, recipient, when, subject, body)
        if draws.random() < 0.3:
            later = when + timedelta(days=draws.randint(1, 4))
            yield _message(recipient, sender, later, f"Re: {subject}", draws.choice(_REPLIES))


def _message(sender: str, recipient: str, when: datetime, subject: str, body: str) -> bytes:
    name = sender.partition("@")[0].replace(".", " ").title()
    return (
        f"Message-ID: <{zlib.crc32(f'{sender} {when} {subject}'.encode()):08x}@synthetic.example.com>\n"
        f"Date: {format_datetime(when)}\nFrom: {name} <{sender}>\nTo: {recipient}\nSubject: {subject}\n\n"
        f"{body}\n\n{name.split()[0]}\n"
    ).encode()
