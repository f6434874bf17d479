"""Telling a mailbox's owner from its mail. A wrong guess shows them someone else's mail, so doubt gives no address."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

ENRON_MAILBOX = re.compile(r"(?P<surname>[a-z]+)(?:-[a-z]+)*-(?P<initial>[a-z])\d?")
_LEAST_SHARE, _LEAST_MAILS = 0.02, 3


@dataclass(frozen=True)
class Usage:
    """In how many of one mailbox's mails an address stands."""

    address: str
    mails: int
    received: int
    sent: int
    filed_as_sent: int
    """As the sender of a mail in a folder of sent mail."""


def infer(mailbox: str, usages: Sequence[Usage], mails: int) -> list[str]:
    """The owner's addresses, the main one first. `mails` is the size of the mailbox."""
    common = sorted((one for one in usages if "@" in one.address), key=lambda one: (-one.mails, one.address))
    named = ENRON_MAILBOX.fullmatch(mailbox)
    return (_by_name(named["surname"], named["initial"], common, mails) if named else []) or _by_use(common, mails)


def _by_name(surname: str, initial: str, common: Sequence[Usage], mails: int) -> list[str]:
    """Where the mailbox is named as doe-j. The sent folder alone would mislead: an assistant often wrote most of it."""
    spelling = re.compile(rf"(?:({initial}[a-z]*)[._](?:[a-z]\.)?|{initial}|([a-z])\.\.){surname}@(.+)")
    fitting = [
        (one, match)
        for one in common
        if one.mails >= _LEAST_SHARE * mails and (match := spelling.fullmatch(one.address))
        # Exchange wrote j..doe with the middle initial, so only having sent from it ties it to the owner.
        if not match[2] or one.filed_as_sent >= _LEAST_MAILS
    ]
    if not fitting:
        return []
    main, domain = fitting[0][0], fitting[0][1][3]
    first_name = next((match[1] for _, match in fitting if match[1]), "")
    addresses = [main.address]
    for one, match in fitting[1:]:
        # jon.doe beside jonathan.doe may be another person, and one who writes to the owner surely is.
        same_person = match[1] in (None, first_name) and (one.sent <= one.received or one.filed_as_sent)
        if same_person and match[3] == domain and one.mails >= _LEAST_MAILS:
            addresses.append(one.address)
    return sorted(addresses, key=lambda address: not address.startswith(f"{first_name}."))


def _by_use(common: Sequence[Usage], mails: int) -> list[str]:
    """One address, which both sends and receives. A mailing list only receives, and a newsletter only sends."""
    if not common:
        return []
    outbox, most_received = sum(one.filed_as_sent for one in common), max(one.received for one in common)
    for one in common:
        if one.filed_as_sent > outbox / 2 and one.received == most_received > 0:
            return [one.address]
    first, others = common[0], max((one.mails for one in common[1:]), default=0)
    stands_out = first.mails >= max(_LEAST_MAILS, mails / 2, 1.5 * others)
    return [first.address] if stands_out and first.sent and first.received == most_received > 0 else []
