"""From an environment's name, class or factory to instances of it."""

import pkgutil
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeAlias

import gymnasium
from gymnasium.envs.registration import EnvSpec
from pydantic import BaseModel, Secret, SecretBytes, SecretStr
from pydantic_core import to_jsonable_python

from envhub.errors import EnvhubError, InputError, describe
from envhub.hub.catalogue import find
from envhub.hub.install import install
from envhub.hub.manifest import Manifest
from envhub.rollout.policy import players
from envhub.rollout.runner import EnvFactory
from envhub.sdk.env import Env, task_set, unwrap
from envhub.sdk.tasks import TaskSet
from envhub.validation import validate

EnvSource: TypeAlias = str | Callable[..., gymnasium.Env[Any, Any]]


@cache
def load(name: str) -> tuple[Manifest, type[Env]]:
    manifest = find(name)
    install(manifest)
    try:
        kind = pkgutil.resolve_name(manifest.target)
    except Exception as error:
        raise EnvhubError(f"The environment {name!r} failed to load. {describe(error)}") from error
    if not (isinstance(kind, type) and issubclass(kind, Env)):
        raise EnvhubError(f"The entry point of {name!r}, {manifest.target}, is not a subclass of envhub.Env.")
    return manifest, kind


def make(name: str, /, **settings: Any) -> Env:
    """An instance of a registered environment. The keywords are its settings."""
    manifest, kind = load(name)
    try:
        env = kind(**settings)
    except InputError:
        validate(kind.Config, settings, name)  # Say it under the name that the user typed.
        raise
    env.spec = EnvSpec(name, manifest.target, nondeterministic=env.replay == "none", kwargs=settings)
    return env


@dataclass(frozen=True)
class Environment:
    """An environment with its settings fixed, ready to be played many times."""

    name: str
    version: str | None
    make: EnvFactory
    tasks: TaskSet
    recommended: Mapping[str, Any]
    players: list[str]
    settings: dict[str, Any]
    """Every setting as JSON, except those that hold a secret."""
    labels: tuple[str, ...]


def environment(source: EnvSource, settings: Mapping[str, Any]) -> Environment:
    """`source` is a registered name, an Env class, or a function that returns a new, perhaps wrapped, instance."""
    if not isinstance(source, str) and not callable(source):
        raise InputError(
            "Episodes run at once, each in its own instance. Pass an environment's name, its class, or a function "
            f"that makes one, not a {type(source).__name__} object."
        )
    factory = partial(make, source, **settings) if isinstance(source, str) else partial(source, **settings)
    with closing(factory()) as sample:
        env = unwrap(sample)
        name = env.spec.id if env.spec else type(env).__name__
        version = load(source)[0].version if isinstance(source, str) else None
        public = _as_json(env.config)
        labels = tuple(map(str, env.labels()))
        return Environment(name, version, factory, task_set(env), env.recommended, players(type(env)), public, labels)


def _as_json(config: BaseModel) -> dict[str, Any]:
    """The same in every process, and under the names that the constructor takes."""

    def ordered(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: ordered(item) for key, item in value.items()}
        if isinstance(value, list | tuple | set | frozenset):
            items = list(map(ordered, value))
            return items if isinstance(value, list | tuple) else sorted(items, key=str)
        return value

    fields = config.model_dump(by_alias=True, exclude={key for key, value in config if _holds_secret(value)})
    return dict(to_jsonable_python(ordered(fields), fallback=lambda one: getattr(one, "__name__", type(one).__name__)))


def _holds_secret(value: Any) -> bool:
    if isinstance(value, BaseModel | Mapping):
        value = list(dict(value).values())
    if isinstance(value, list | tuple):
        return any(map(_holds_secret, value))
    return isinstance(value, Secret | SecretStr | SecretBytes)
