"""Questions from the library's generators: the same in every thread and process, and each in one split only."""

import copy
import dataclasses
import decimal
import hashlib
import json
import random
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

import envhub
from envhub_reasoning_gym.catalogue import library_config, registry

Entry: TypeAlias = Mapping[str, Any]
"""The library's item: a `question`, an `answer` and `metadata`."""

_SEEDS = 2**31
_DRAWS = 200
_MOST_FAILURES = 10
# The held-out shares are large, because a question of theirs costs as many draws as it takes to land in one.
_SPLITS = ("train", "train", "train", "val", "test")
_MADE_UP_FRONT = frozenset({"acre", "gsm_symbolic", "list_functions"})
"""Their constructors work in proportion to the data set's size, so each question gets a small set of its own."""
_SMALL_SET = 5
_lock = threading.RLock()


def split_of(question: str) -> str:
    """By its text, since two seeds can give the same question."""
    digest = hashlib.sha256(" ".join(question.casefold().split()).encode()).digest()
    return _SPLITS[int.from_bytes(digest[:8]) % len(_SPLITS)]


class Questions:
    """One task with its options."""

    def __init__(self, task: str, options: Mapping[str, Any]) -> None:
        self.task, self._config = task, library_config(task, options)
        self._dataset = self._new_dataset(0)
        # A group's rollouts all ask for one question, and some take a second to make.
        self._cached = lru_cache(maxsize=512)(self._draw)

    def get(self, split: str, seed: int) -> Entry:
        with _lock:
            return self._cached(split, seed)

    def library_score(self, answer: str, entry: Entry) -> float:
        """Unguarded: `scoring.grade` decides what may come here."""
        with _lock, _contained(self.task, 0), decimal.localcontext(decimal.Context()):
            return float(self._dataset.score_answer(answer, copy.deepcopy(entry)))

    def _draw(self, split: str, seed: int) -> Entry:
        rng, failures = np.random.default_rng(seed), 0
        for _ in range(_DRAWS):
            try:
                entry = self._entry(int(rng.integers(_SEEDS)))
            except (ValueError, LookupError, RuntimeError) as error:  # Some generators search, and can give up.
                if (failures := failures + 1) < _MOST_FAILURES:
                    continue
                raise envhub.InputError(f"{self.task} cannot make a question with these options: {error}") from error
            if split_of(entry["question"]) == split:
                return entry
        raise envhub.InputError(
            f"With these options {self.task} has so few questions that none is in the {split} split. Widen them."
        )

    def _entry(self, number: int) -> Entry:
        with _contained(self.task, number), decimal.localcontext(decimal.Context()):
            self._dataset.size = _SEEDS  # word_ladder refuses a large size at first, and shrinks it when it gives up.
            entry: Entry = self._new_dataset(number)[0] if self.task in _MADE_UP_FRONT else self._dataset[number]
        return entry

    def _new_dataset(self, seed: int) -> Any:
        return registry()[self.task][0](config=dataclasses.replace(self._config, seed=seed, size=_SMALL_SET))


def questions(task: str, options: Mapping[str, Any]) -> Questions:
    """Shared by a process's episodes."""
    with _lock:
        return _shared(task, json.dumps(options, sort_keys=True))


@lru_cache(maxsize=32)
def _shared(task: str, options: str) -> Questions:
    return Questions(task, json.loads(options))


@contextmanager
def _contained(task: str, seed: int) -> Iterator[None]:
    """Four tasks use a global random generator or print. Under the lock, their modules get a private stand-in."""
    stand_in: Any
    match task:
        case "list_functions":
            module, name, stand_in = "reasoning_gym.induction.list_functions.generators", "random", random.Random(seed)
        case "pool_matrix":
            module, name = "reasoning_gym.algorithmic.pool_matrix", "np"
            stand_in = SimpleNamespace(**vars(np) | {"random": np.random.RandomState(seed)})
        case "bf":
            module, name, stand_in = "reasoning_gym.code.contrib.bfit.Compiler.Optimizer", "print", _say_nothing
        case "tower_of_hanoi":
            module, name, stand_in = "reasoning_gym.games.tower_of_hanoi", "print", _say_nothing
        case _:
            yield
            return
    names = vars(import_module(module))
    before = {name: names[name]} if name in names else {}
    names[name] = stand_in
    try:
        yield
    finally:
        del names[name]
        names.update(before)


def _say_nothing(*values: Any, **options: Any) -> None:
    """Standard output may be carrying a JSON document."""
