"""From an environment's name, class or factory to instances of it."""

import os
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeAlias

import gymnasium
from gymnasium.envs.registration import EnvSpec
from pydantic import BaseModel, Secret, SecretBytes, SecretStr
from pydantic_core import to_jsonable_python

from envhub.errors import InputError
from envhub.home import home
from envhub.hub.catalogue import find
from envhub.hub.importing import import_class, mount
from envhub.hub.install import install
from envhub.hub.manifest import Manifest
from envhub.hub.paths import is_path
from envhub.rollout.policy import players
from envhub.rollout.runner import EnvFactory
from envhub.sdk.env import Env, task_set, unwrap
from envhub.sdk.tasks import TaskSet
from envhub.validation import validate

EnvSource: TypeAlias = str | os.PathLike[str] | Callable[..., gymnasium.Env[Any, Any]]


def load(reference: str | os.PathLike[str]) -> tuple[Manifest, type[Env]]:
    """The class that a name or a path stands for. It is imported once a process."""
    text = reference if isinstance(reference, str) else str(Path(reference).absolute())
    manifest, kind = _load(text, home(), None if Path(text).is_absolute() else Path.cwd())
    if manifest.root is not None:
        mount(manifest.root, manifest.package)
    return manifest, kind


@cache
def _load(reference: str, *whereabouts: Path | None) -> tuple[Manifest, type[Env]]:
    manifest = find(reference)
    install(manifest)
    return import_class(manifest)


def name_of(reference: str | os.PathLike[str]) -> str:
    """The name that its runs and results are stored under."""
    if isinstance(reference, str) and not is_path(reference) and not os.path.lexists(reference.partition(":")[0]):
        return reference
    return load(reference)[0].name


def make(name: str | os.PathLike[str], /, **settings: Any) -> Env:
    """An instance of an environment, by its name or by the path of its folder or file. Keywords are its settings."""
    manifest, kind = load(name)
    try:
        env = kind(**settings)
    except InputError:
        validate(kind.Config, settings, manifest.name)  # Say it under the name that the user typed.
        raise
    env.spec = EnvSpec(manifest.name, manifest.target, nondeterministic=env.replay == "none", kwargs=settings)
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
    reference: str | None
    """What a user would type to name it: its name or its absolute path. None for a class or a function."""


def environment(source: EnvSource, settings: Mapping[str, Any]) -> Environment:
    """`source` is a name, a path, an Env class, or a function that returns a new, perhaps wrapped, instance."""
    version = reference = None
    if isinstance(source, str | os.PathLike):
        manifest = load(source)[0]
        version, reference = manifest.version, manifest.reference
        factory: EnvFactory = partial(make, reference, **settings)
    elif callable(source):
        factory = partial(source, **settings)
    else:
        raise InputError(
            "Episodes run at once, each in its own instance. Pass an environment's name, its class, or a function "
            f"that makes one, not a {type(source).__name__} object."
        )
    with closing(factory()) as sample:
        env = unwrap(sample)
        name = env.spec.id if env.spec else type(env).__name__
        return Environment(
            name=name,
            version=version,
            make=factory,
            tasks=task_set(env),
            recommended=env.recommended,
            players=players(type(env)),
            settings=_as_json(env.config),
            labels=tuple(map(str, env.labels())),
            reference=reference,
        )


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
