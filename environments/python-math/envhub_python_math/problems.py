"""Problems, each with its answer and a line of Python that finds it."""

import random
from collections.abc import Callable
from dataclasses import dataclass

_WORDS = """strawberry mississippi bookkeeper committee possession assessment embarrassment independence engineering
banana raspberry blueberry pineapple watermelon cucumber broccoli cinnamon mozzarella cappuccino spaghetti
hippopotamus alligator caterpillar grasshopper woodpecker chimpanzee rhinoceros butterfly hummingbird armadillo
parallel millennium necessary occurrence accommodate questionnaire referee sleeveless tattoo balloon coffee
abracadabra indivisibility nonsense senselessness effervescence knickknack razzmatazz inconvenience tennessee
kindergarten lollipop marshmallow refrigerator thermometer toothbrush umbrella volleyball wheelbarrow xylophone"""
_NAMES = ("Ana", "Ben", "Chloe", "Dara", "Emil", "Farah", "Goran", "Hana")
_THINGS = ("apples", "bolts", "cards", "stamps", "tiles", "marbles", "books", "seeds")
_STORIES = (
    ("{who} has {a} {things} and gets {b} more. How many are there now?", "{a} + {b}"),
    ("{who} had {sum} {things} and gave away {b}. How many are left?", "{sum} - {b}"),
    ("{who} packs {n} boxes with {a} {things} each. How many is that?", "{n} * {a}"),
    ("{who} shares {product} {things} equally among {n} friends. How many does each get?", "{product} // {n}"),
    ("{who} has {n} bags of {a} {things}, and {b} loose ones. How many in all?", "{n} * {a} + {b}"),
    ("{who} puts {sum} {things} into rows of {n}. How many are left over?", "{sum} % {n}"),
)


@dataclass(frozen=True)
class Problem:
    question: str
    answer: int
    code: str


def _below(draws: random.Random, limit: int) -> int:
    """Python promises the same stream in every version for random() alone."""
    return int(draws.random() * limit)


def _number(draws: random.Random, digits: int) -> int:
    size = digits - _below(draws, min(2, digits))
    return int(10 ** (size - 1) + _below(draws, 9 * 10 ** (size - 1)))


def arithmetic(draws: random.Random, digits: int) -> Problem:
    a, b, c = (_number(draws, digits) for _ in range(3))
    sums = [(f"{a}+{b}", a + b), (f"{a}-{b}", a - b), (f"{a}*{b}", a * b), (f"{a}*{b}+{c}", a * b + c)]
    code, answer = sums[_below(draws, len(sums))]
    return Problem(("What is {}?", "Work out {}.", "{}")[_below(draws, 3)].format(code), answer, code)


def counting(draws: random.Random, digits: int) -> Problem:
    words = _WORDS.split()
    text = " ".join(words[_below(draws, len(words))] for _ in range(1 + _below(draws, (digits + 1) // 2)))
    letter = text.replace(" ", "")[_below(draws, len(text.replace(" ", "")))]
    return Problem(f'How many {letter}\'s are in "{text}"?', text.count(letter), f"'{text}'.count('{letter}')")


def story(draws: random.Random, digits: int) -> Problem:
    a, b, n, which = _number(draws, digits), _number(draws, digits), 2 + _below(draws, 48), _below(draws, len(_STORIES))
    facts = {"a": a, "b": b, "n": n, "sum": a + b, "product": a * n}
    question, code = _STORIES[which]
    words = {"who": _NAMES[_below(draws, len(_NAMES))], "things": _THINGS[_below(draws, len(_THINGS))]}
    answer = (a + b, a, n * a, a, n * a + b, (a + b) % n)[which]
    return Problem(question.format(**facts, **words), answer, code.format(**facts))


KINDS: dict[str, Callable[[random.Random, int], Problem]] = {
    "arithmetic": arithmetic,
    "counting": counting,
    "word": story,
}
