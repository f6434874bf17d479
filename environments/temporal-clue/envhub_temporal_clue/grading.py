"""Reading the answers out of a reply."""

import re
import unicodedata
from collections.abc import Mapping

_DECORATION = re.compile(r"[*_`]|</?answer>", re.IGNORECASE)
_ANSWER_LINE = re.compile(r"[\s>#•+(-]*(?:(?:final )?answers?:\s*)?([a-z])\s*[.:)](.*)", re.IGNORECASE)
_TIME = re.compile(r"0?(\d{1,2})(?: (\d\d))? ?([ap]) ?m")


def read_answers(reply: str) -> dict[str, set[str]]:
    """By letter, what the last line with that letter says. Adjacent lines with one letter all count: they hedge."""
    answers: dict[str, set[str]] = {}
    previous = None
    for line in _DECORATION.sub("", unicodedata.normalize("NFKC", reply)).splitlines():
        match = _ANSWER_LINE.match(line)
        letter = match[1].upper() if match else None
        if match and letter:
            answers[letter] = {plain(match[2])} | (answers[letter] if letter == previous else set())
        # A question that is copied out above its answer is no hedge.
        previous = None if line.rstrip().endswith("?") else letter
    return answers


def plain(answer: str) -> str:
    """Without case, punctuation or an article, and with a time spelled one way. A question mark stays: it hedges."""
    words = " ".join(re.findall(r"[^\W_]+|\?", unicodedata.normalize("NFKC", answer).casefold())).removeprefix("the ")
    time = _TIME.fullmatch(words)
    return f"{time[1]}:{time[2] or '00'} {time[3]}m" if time else words


def marks(answers: Mapping[str, set[str]], solution: Mapping[str, str]) -> list[bool]:
    return [answers.get(letter) == {plain(right)} for letter, right in solution.items()]


def write_answers(answers: Mapping[str, str]) -> str:
    return "\n".join(f"{letter}. {answer}" for letter, answer in answers.items())
