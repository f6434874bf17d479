"""A puzzle as the environment needs it, whether it was generated or read from a file."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Puzzle:
    prompt: str
    solution: dict[str, str]
    """The right answers, by their questions' capital letters."""
    options: dict[str, tuple[str, ...]]
    """For each letter, what a guess would choose among."""
