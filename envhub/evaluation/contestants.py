"""From what a user writes after --model to something that can play."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from envhub.errors import InputError
from envhub.evaluation.records import Player, digest
from envhub.evaluation.settings import EvalSettings
from envhub.files import read_text
from envhub.hub.loading import Environment
from envhub.sdk.messages import Observation
from envhub.store.database import Store
from envhub.store.runs import find_checkpoint
from envhub.validation import plain_url

ModelLike: TypeAlias = str | Path | Callable[[Observation], Any]

_LOCAL_MAX_TOKENS = 1024


@dataclass(frozen=True)
class Contestant:
    player: Player
    function: Callable[[Observation], Any] | None = None
    adapter: Path | None = None


def contestant(model: ModelLike, env: Environment, settings: EvalSettings, store: Store) -> Contestant:
    if callable(model):
        return Contestant(Player(name=getattr(model, "__name__", type(model).__name__), kind="function"), model)
    name = str(model).strip()
    if not name or len(name) > 1000:
        raise InputError("A model's name has 1 to 1,000 characters.")
    if name in ("expert", "random"):
        if name not in env.players:
            raise InputError(f"{env.name} has no {name} player.")
        return Contestant(Player(name=name, kind="scripted"))
    if name.startswith("run:"):
        return _checkpoint(name, env, settings, store)
    at_url = re.fullmatch(r"(.+?)@(https?://.*)", name)
    if at_url or settings.base_url:
        name, url = (at_url[1], plain_url(at_url[2])) if at_url else (name, settings.base_url)
        sampling = _sampling(settings, {}) | ({"extra": settings.extra} if settings.extra else {})
        return Contestant(Player(name=name, kind="endpoint", endpoint=url, sampling=sampling))
    return _local(name, _sampling(settings, {"max_tokens": _LOCAL_MAX_TOKENS, **env.recommended}))


def _sampling(settings: EvalSettings, defaults: dict[str, Any]) -> dict[str, Any]:
    """Greedy for one rollout. Repeated ones are sampled, or they would all be the same."""
    temperature = float(settings.rollouts > 1) if settings.temperature is None else settings.temperature
    optional = {
        "max_tokens": settings.max_tokens or defaults.get("max_tokens"),
        "template": {**defaults.get("template", {}), **settings.template},
    }
    return {"temperature": temperature} | {name: value for name, value in optional.items() if value}


def _checkpoint(reference: str, env: Environment, settings: EvalSettings, store: Store) -> Contestant:
    run, step, folder = find_checkpoint(store, reference)
    defaults = dict(run.config)
    if run.env != env.name:  # A limit made for another task would cut its replies, and pass for forgetting.
        defaults["max_tokens"] = max(defaults["max_tokens"], env.recommended.get("max_tokens", _LOCAL_MAX_TOKENS))
    player = Player(
        name=f"run:{run.name}@{step}",
        kind="local",
        base=run.model,
        trained_on=run.env,
        weights=_stamp(folder),
        sampling=_sampling(settings, defaults),
    )
    return Contestant(player, adapter=folder)


def _local(name: str, sampling: dict[str, Any]) -> Contestant:
    folder = Path(name).expanduser()
    if not folder.is_dir():
        return Contestant(Player(name=name, kind="local", sampling=sampling))
    folder, base = folder.resolve(), None
    if (file := folder / "adapter_config.json").exists():
        try:
            base = str(json.loads(read_text(file, 1 << 20))["base_model_name_or_path"])
        except (json.JSONDecodeError, KeyError, TypeError) as error:
            raise InputError(f"{file} does not name its base model.") from error
    player = Player(name=str(folder), kind="local", base=base, weights=_stamp(folder), sampling=sampling)
    return Contestant(player, adapter=folder if base else None)


def _stamp(folder: Path) -> str:
    """Changes when the files do, without reading gigabytes."""
    files = sorted(path for path in folder.iterdir() if path.is_file())
    return digest([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files])[:16]
