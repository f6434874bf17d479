"""Which of the library's tasks can be played, and with which options."""

import difflib
import warnings
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import import_module
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

_HASH_ORDER = "its questions depend on Python's hash order, so a seed does not replay in another process"
REFUSED = {
    "codeio": "it runs thousands of unaudited programs to make its questions, and a seed does not always replay",
    "composite": "it only mixes other tasks",
    "isomorphic_strings": _HASH_ORDER,
    "knight_swap": _HASH_ORDER,
    "polynomial_multiplication": _HASH_ORDER,
    "propositional_logic": "repeating a premise earns the full score",
    "ransom_note": _HASH_ORDER,
}
UNSOLVED = frozenset({"boxnet", "rush_hour"})
"""The library checks their answers, but has none of its own."""


@cache
def registry() -> Mapping[str, tuple[Any, Any]]:
    """Each task's generator class and options class."""
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):  # From cellpylib, which it imports.
        tasks: Mapping[str, tuple[Any, Any]] = import_module("reasoning_gym.factory").DATASETS
    return tasks


def refusals() -> dict[str, str | None]:
    """Every task, with the reason if it is refused."""
    return {name: REFUSED.get(name) for name in sorted(registry())}


def default_options(task: str) -> dict[str, Any]:
    # The episode's seed stands in for the two that are left out.
    return {name: value for name, value in vars(registry()[task][1]()).items() if name not in ("seed", "size")}


def check_task(name: str) -> str:
    if name in REFUSED:
        raise ValueError(f"{name} is not supported: {REFUSED[name]}")
    if name not in registry():
        hint = _nearest(name, registry()) or " `envhub reasoning-gym list` lists them"
        raise ValueError(f"reasoning-gym has no task {name!r}.{hint}")
    return name


def library_config(task: str, options: Mapping[str, Any]) -> Any:
    """The library's own options object. Raises ValueError for options that it would not take."""
    kind, known = registry()[task][1], default_options(task)
    types, values = get_type_hints(kind), {}
    for name, value in options.items():
        if name not in known:
            raise ValueError(f"{task} has no option {name!r}.{_nearest(name, known) or ' Known: ' + ', '.join(known)}")
        try:
            values[name] = TypeAdapter(types[name]).validate_python(value)
        except ValidationError as error:
            raise ValueError(f"options.{name}: {error.errors()[0]['msg']}") from None
    config = kind(**values)
    try:
        if hasattr(config, "validate"):
            config.validate()
    except (AssertionError, TypeError, ValueError) as error:
        raise ValueError(f"{task} refuses its options: {error}") from None
    return config


def _nearest(word: str, known: Iterable[str]) -> str:
    found = difflib.get_close_matches(word.lower()[:200], list(known), n=1)
    return f" Did you mean {found[0]!r}?" if found else ""
