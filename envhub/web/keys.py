"""The API keys that a server accepts."""

import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from envhub.errors import InputError
from envhub.files import read_text

VARIABLE = "ENVHUB_SERVER_KEYS"
LOCAL_OWNER = "local"
_ENTRY = re.compile(r"(?:(?P<owner>[A-Za-z0-9._@-]{1,64})\s*[:=\s]\s*)?(?P<key>[!-~]{16,256})")


class Keys:
    """Only hashes are kept, so looking one up tells nothing of a key."""

    def __init__(self, owners: Mapping[str, str] | None = None) -> None:
        self._owners = {_hash(key): owner for key, owner in (owners or {}).items()}

    def __bool__(self) -> bool:
        return bool(self._owners)

    def owner(self, authorization: str) -> str | None:
        if not self._owners:
            return LOCAL_OWNER
        scheme, _, key = authorization.strip().partition(" ")
        return self._owners.get(_hash(key.strip())) if scheme.lower() == "bearer" else None


def read_keys(file: Path | None) -> Keys:
    """From the file's lines, or else the variable's parts. Each is `OWNER:KEY`, or a key that is its own owner."""
    where = str(file or VARIABLE)
    entries = read_text(file, 1 << 20).split("\n") if file else os.environ.get(VARIABLE, "").split(",")
    owners: dict[str, str] = {}
    for number, entry in enumerate(map(str.strip, entries), 1):
        if not entry or entry.startswith("#"):
            continue
        match = _ENTRY.fullmatch(entry)
        if match is None or (match["owner"] is None and ":" in entry):
            raise InputError(f"{where}, entry {number}: write OWNER:KEY, where the key has 16 to 256 characters.")
        owner = match["owner"] or _hash(match["key"])[:16]
        if owners.setdefault(match["key"], owner) != owner:
            raise InputError(f"{where}, entry {number}: another owner has the same key.")
    if file and not owners:
        raise InputError(f"{file} holds no key.")
    return Keys(owners)


def _hash(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()
