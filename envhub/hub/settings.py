"""An environment's settings: applying them, storing them, and sending them to a worker."""

from collections.abc import Mapping
from typing import Any

from gymnasium.envs.registration import EnvSpec
from pydantic import BaseModel, Secret, SecretBytes, SecretStr
from pydantic_core import to_jsonable_python

from envhub.errors import InputError
from envhub.hub.manifest import Manifest
from envhub.sdk.env import Env
from envhub.validation import validate


def instantiate(manifest: Manifest, kind: type[Env], settings: dict[str, Any]) -> Env:
    try:
        env = kind(**settings)
    except InputError:
        validate(kind.Config, settings, manifest.name)  # Say it under the name that the user typed.
        raise
    entry_point = kind if manifest.isolated else manifest.target  # An isolated target cannot be imported here.
    env.spec = EnvSpec(manifest.name, entry_point, nondeterministic=env.replay == "none", kwargs=settings)
    return env


def portable_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON, with secrets in the clear. They are only ever written to a worker's pipe."""

    def revealed(value: Any) -> Any:
        if isinstance(value, BaseModel):
            value = value.model_dump(by_alias=True, exclude_unset=True)
        if isinstance(value, Mapping):
            return {key: revealed(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(revealed, value))
        return value.get_secret_value() if isinstance(value, Secret | SecretStr | SecretBytes) else value

    def refuse(value: Any) -> None:
        raise InputError(f"An isolated environment's settings travel as JSON, which a {type(value).__name__} cannot.")

    return dict(to_jsonable_python(revealed(settings), fallback=refuse))


def public_settings(config: BaseModel) -> dict[str, Any]:
    """As JSON, without secrets. The same in every process, and under the names that the constructor takes."""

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
