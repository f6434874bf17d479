"""Seeds that are the same in every process, and unrelated to their neighbours."""

import hashlib
import json


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed. Stored splits and episodes depend on this function, so its values never change."""
    digest = hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
