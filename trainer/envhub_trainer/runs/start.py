"""The way into a run: everything that can be checked before the model loads."""

import itertools
import os
import re
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from envhub.errors import InputError, did_you_mean
from envhub.files import read_toml
from envhub.hub.loading import Environment, EnvSource, environment
from envhub.store.database import Store
from envhub.store.runs import Run, RunLog, claim_run, find_run, list_runs, run_folder
from envhub.validation import validate
from envhub_trainer.runs.config import FIXED, TrainConfig, layered, normalized, stored_form
from envhub_trainer.runs.extras import require_training
from envhub_trainer.runs.progress import Progress
from envhub_trainer.runs.result import TrainResult
from envhub_trainer.runs.trackers import Trackers


def train(
    env: EnvSource,
    /,
    config: TrainConfig | Mapping[str, Any] | str | os.PathLike[str] | None = None,
    *,
    progress: bool = True,
    **settings: Any,
) -> TrainResult:
    """Train a LoRA on an environment with GRPO, and score it on held-out tasks before and after.

    Args:
        env: A registered name, an `envhub.Env` class, or a function that returns a new, perhaps wrapped, instance.
        config: A `TrainConfig`, a mapping, or the path of a TOML file.
        progress: Whether to show progress on stderr.
        **settings: Fields of `TrainConfig`, which override `config`.
    """
    given = layered(_settings_in(config), settings)
    asked = validate(TrainConfig, given, "Training settings")
    played = environment(env, asked.env) if not asked.resume else None
    with ExitStack() as stack:
        store = stack.enter_context(Store())
        if played is None:
            earlier = _run_to_resume(store, asked.run, env, asked)
            played, full = _resumed(earlier, env, given)
            name = earlier.name
        else:
            full = validate(TrainConfig, layered(played.recommended, given), f"Settings that {played.name} recommends")
            name = asked.run or _unused_name(store, played.name)
        stack.enter_context(claim_run(name))
        if not asked.resume and name.lower() in (run.name.lower() for run in list_runs(store)):
            raise InputError(f"There is already a run named {name!r}. Add --resume to continue it, or pick a new name.")
        for split in ("train", full.split):
            played.tasks.at(split, 0)  # An empty split is an error now, not after the model has loaded.
        require_training()
        client = None
        if full.vllm_url:
            from envhub_trainer.sampling.vllm_client import VllmClient

            client = stack.enter_context(closing(VllmClient(full.vllm_url)))
        elif full.backend == "vllm":
            raise InputError("The vllm backend needs a running server. Give its address with --vllm-url.")
        trackers = stack.enter_context(closing(Trackers(full.track, name)))
        shown = stack.enter_context(Progress(enabled=progress))

        from envhub_trainer.runs.assembly import run_training

        return run_training(played, full.model_copy(update={"run": name}), RunLog(store, name), client, shown, trackers)


def _settings_in(config: TrainConfig | Mapping[str, Any] | str | os.PathLike[str] | None) -> dict[str, Any]:
    if isinstance(config, TrainConfig):
        return {name: getattr(config, name) for name in config.model_fields_set}
    if not isinstance(config, str | os.PathLike):
        return dict(config or {})
    settings = normalized(read_toml(Path(str(config)).expanduser()))
    validate(TrainConfig, settings, str(config))
    return settings


def _run_to_resume(store: Store, name: str | None, env: EnvSource, asked: TrainConfig) -> Run:
    runs = list_runs(store)
    if name is None:
        env_name = env if isinstance(env, str) else environment(env, asked.env).name
        if latest := next((run for run in runs if run.env == env_name), None):
            return latest
        hint = did_you_mean(env_name, (run.env for run in runs))
        raise InputError(f"There is no run of {env_name!r} to resume.{hint} Leave out --resume to start one.")
    return find_run(store, name)


def _resumed(earlier: Run, env: EnvSource, given: dict[str, Any]) -> tuple[Environment, TrainConfig]:
    """The stored settings under the given ones. Where it samples is chosen anew each time."""
    if isinstance(env, str) and env != earlier.env:
        raise InputError(f"The run {earlier.name!r} trains on {earlier.env}, not on {env}.")
    then: dict[str, Any] = earlier.config | {"environment": [earlier.env, earlier.env_version]}
    stored = {key: then[key] for key in TrainConfig.model_fields.keys() & then.keys() - {"backend", "vllm_url"}}
    if stored["loss"].startswith("custom:") and "loss" not in given:
        raise InputError(f"The run {earlier.name!r} has a loss of its own. Resume it from Python, and pass `loss`.")
    stored["env"] = {key: value for key, value in then["env"].items() if key in then["env_keys_given"]}
    config = validate(TrainConfig, layered(stored, given), "Training settings")
    played = environment(env, config.env)
    now = stored_form(config, played, config.model or "") | {"environment": [played.name, played.version]}
    if now["task_stamp"] != then["task_stamp"] and now["env"] == then["env"]:
        raise InputError(f"The environment's tasks have changed since the run {earlier.name!r} began. Start a new run.")
    for key in ("environment", *FIXED):
        if now[key] != then[key]:
            raise InputError(
                f"The run {earlier.name!r} has {key} = {then[key]!r}, and cannot resume with {now[key]!r}. "
                "Keep the old value, or start a new run."
            )
    return played, config


def _unused_name(store: Store, env: str) -> str:
    stem = re.sub(r"[^a-z0-9]+", "-", env.lower()).strip("-")[:80] or "run"
    taken = {run.name.lower() for run in list_runs(store)}
    for number in itertools.count(1):
        if (name := f"{stem}-{number}") not in taken and not run_folder(name).exists():
            with suppress(InputError), claim_run(name):
                break
    return name
