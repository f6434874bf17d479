"""Making the library's games, each with a random generator of its own."""

import difflib
import inspect
import random
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from typing import Any

from pydantic import TypeAdapter, ValidationError

from envhub_textarena.games import GAMES, name_of, refusal

_generator: ContextVar[random.Random | None] = ContextVar("generator", default=None)


class _EpisodeRandom:
    """Stands for the `random` module inside the library. Outside an episode it is that module.

    Saving and restoring the global state would not do: any other thread may draw from it meanwhile.
    """

    def __getattr__(self, name: str) -> Any:
        generator = _generator.get()
        return getattr(generator if generator and hasattr(generator, name) else random, name)


@contextmanager
def drawing_from(generator: random.Random) -> Iterator[None]:
    token = _generator.set(generator)
    try:
        yield
    finally:
        _generator.reset(token)


def _print_outside_episodes(*values: Any, **options: Any) -> None:
    if _generator.get() is None:
        print(*values, **options)


def game_ids() -> list[str]:
    """All, refused or not. The `-raw` and `-train` ids are left out: they differ only in the library's wrappers."""
    return [game_id for game_id in _registry() if not game_id.endswith(("-raw", "-train"))]


def refusals() -> dict[str, str | None]:
    return {game_id: refusal(game_id) for game_id in game_ids()}


def check_game(game_id: str) -> str:
    """Before the game's module is imported, since some download as they load."""
    if reason := refusal(game_id):
        raise ValueError(f"{game_id} is not supported: {reason}")
    if game_id not in game_ids() or name_of(game_id) not in GAMES:
        hint = _nearest(game_id, game_ids()) or " `envhub textarena list` lists them"
        raise ValueError(f"TextArena has no game {game_id!r}.{hint}")
    return game_id


def default_options(game_id: str) -> dict[str, Any]:
    known = inspect.signature(game_class(game_id)).parameters
    return {name: parameter.default for name, parameter in known.items()} | arguments(game_id, {})


def arguments(game_id: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The variant's own, under the user's. Raises ValueError for an option that the game would not take."""
    known, unpinned = inspect.signature(game_class(game_id), eval_str=True).parameters, GAMES[name_of(game_id)].unpinned
    values = {name: value for name, value in _registry()[game_id].kwargs.items() if name not in unpinned}
    for name, value in options.items():
        if name not in known:
            hint = _nearest(name, known) or f" Known: {', '.join(known) or 'none'}"
            raise ValueError(f"{game_id} has no option {name!r}.{hint}")
        kind, default = known[name].annotation, known[name].default
        try:
            values[name] = TypeAdapter(type(default) if kind is inspect.Parameter.empty else kind).validate_python(
                value
            )
        except ValidationError as error:
            raise ValueError(f"options.{name}: {error.errors()[0]['msg']}") from None
    return values


@cache
def game_class(game_id: str) -> Any:
    module, _, name = _registry()[game_id].entry_point.partition(":")
    kind = getattr(import_module(module), name)
    package = module.rpartition(".")[0]
    for loaded in list(sys.modules):
        if loaded in ("textarena.core", "textarena.state") or loaded.startswith(f"{package}."):
            names = vars(sys.modules[loaded])
            names["print"] = _print_outside_episodes
            if names.get("random") is random:
                names["random"] = _EpisodeRandom()
    return kind


def _registry() -> Mapping[str, Any]:
    games: Mapping[str, Any] = import_module("textarena.envs.registration").ENV_REGISTRY
    return games


def _nearest(word: str, known: Iterable[str]) -> str:
    by_lower = {name.lower(): name for name in known}
    found = difflib.get_close_matches(word.lower()[:200], by_lower, n=1)
    return f" Did you mean {by_lower[found[0]]!r}?" if found else ""
