"""Whether an answer is right. The library decides, except where its scorer is unsafe or can be fooled."""

import json
import re
from collections.abc import Callable
from fractions import Fraction
from typing import TypeAlias

from envhub_reasoning_gym import expressions
from envhub_reasoning_gym.questions import Entry
from envhub_reasoning_gym.replies import tidy

Grader: TypeAlias = Callable[[str, Entry], bool]

MAX_CHARS = 20_000
"""An answer may be longer only if it is within twice the reference's length."""
_MAX_MOVE_CHARS = 2_000
_PLAIN_NUMBER = re.compile(r"[-+]?(\d{1,40}(\.\d{0,40})?|\.\d{1,40})(e[-+]?\d{1,3})?|[-+]?\d{1,40}/\d{1,40}", re.I)


def grade(task: str, answer: str, entry: Entry, library_score: Callable[[str, Entry], float]) -> bool:
    """Only the library's full score counts: its partial credit pays for substrings, hedges and any text at all."""
    if not answer:
        return bool(entry["answer"] == "")
    if len(answer) > max(MAX_CHARS, 2 * len(str(entry["answer"]))):
        return False
    if task in OWN:
        try:
            return OWN[task](answer, entry)
        except (ValueError, ArithmeticError, RecursionError):
            return False
    if task in _GUARDS and not _GUARDS[task](answer):
        return False
    try:
        return library_score(answer, entry) == 1
    except (ValueError, TypeError, AttributeError, LookupError, ArithmeticError, RecursionError):
        return False  # Several scorers raise on an answer of the wrong shape.


def _same_text(answer: str, entry: Entry) -> bool:
    return answer == tidy(entry["answer"])


def _same_words(answer: str, entry: Entry) -> bool:
    return answer.casefold().split() == str(entry["answer"]).casefold().split()


def _same_list(answer: str, entry: Entry) -> bool:
    return [word.strip() for word in answer.split(",")] == list(entry["metadata"]["sorted_words"])


def _any_solution(answer: str, entry: Entry) -> bool:
    return answer in map(tidy, entry["metadata"]["valid_answers"])


def _number(text: str) -> Fraction:
    if not _PLAIN_NUMBER.fullmatch(text := text.strip().replace(",", "")):
        raise ValueError("It is not one number.")
    return Fraction(text)


def _same_number(answer: str, entry: Entry) -> bool:
    return _number(answer.strip("$%")) == _number(entry["answer"])


def _same_probability(answer: str, entry: Entry) -> bool:
    given, right = _number(answer), _number(entry["answer"])
    return abs(given - right) <= min(Fraction(1, 10_000), right / 10)


def _same_numbers(answer: str, entry: Entry) -> bool:
    given, right = (json.loads(text.replace("'", '"')) for text in (answer, entry["answer"]))
    return isinstance(given, list) and [_number(str(one)) for one in given] == [_number(str(one)) for one in right]


def _makes_target(answer: str, entry: Entry) -> bool:
    value, used = expressions.arithmetic(answer)
    return bool(value == entry["metadata"].get("target", 24) and sorted(used) == sorted(entry["metadata"]["numbers"]))


def _integrates(answer: str, entry: Entry) -> bool:
    return expressions.is_antiderivative(answer, entry["metadata"]["integrand"], entry["metadata"]["variable"])


OWN: dict[str, Grader] = {
    # The library passes these answers to eval, directly or through sympy.
    "binary_matrix": _same_text,
    "countdown": _makes_target,
    "intermediate_integration": _integrates,
    "n_queens": _any_solution,
    "puzzle24": _makes_target,
    "simple_integration": _integrates,
    "spiral_matrix": _same_text,
    "string_insertion": _same_text,
    # It gives these its full score for a wrong answer.
    "coin_flip": _same_probability,  # "0", as a prefix of every probability
    "figlet_font": _same_words,  # ten right letters, and then anything
    "game_of_life_halting": _same_words,  # any text
    "gsm_symbolic": _same_number,  # the first of several numbers
    "letter_jumble": _same_words,  # extra words
    "number_sorting": _same_numbers,  # numbers that are off by up to 1
    "spell_backward": _same_words,  # extra letters
    "word_sorting": _same_list,  # extra words
}


def _few_moves(answer: str) -> bool:
    return len(answer) <= _MAX_MOVE_CHARS and not re.search(r"\d\d", answer)


_GUARDS: dict[str, Callable[[str], bool]] = {
    "complex_arithmetic": lambda answer: "nan" not in answer.casefold().replace(" ", ""),  # It would earn 1.
    # A count after a move is the length of a list or a loop.
    "rubiks_cube": _few_moves,
    "rush_hour": _few_moves,
}
