"""Random choices that are the same on every machine."""

import random
from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


class Dice:
    """Built on `random()` alone, the one stream that Python promises to keep. NumPy promises none."""

    def __init__(self, seed: str) -> None:
        self._random = random.Random(seed).random

    def flip(self) -> bool:
        return self._random() < 0.5

    def pick(self, options: Sequence[T]) -> T:
        return options[int(self._random() * len(options))]

    def shuffled(self, items: Iterable[T]) -> list[T]:
        return sorted(items, key=lambda _: self._random())
