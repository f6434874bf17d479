"""Keeping other people's text from acting on a terminal."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out escape sequences and other control characters, apart from newlines and tabs."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
