"""Finding the run to resume, and checking that nothing has moved under it."""

import os
import shlex
from collections.abc import Sequence
from typing import Any, TypeVar

from envhub.errors import InputError, did_you_mean
from envhub.hub.loading import Environment, name_of
from envhub.store.database import Store
from envhub.store.runs import Run, find_run, list_runs
from envhub.validation import validate
from envhub_trainer.runs.config import RunConfig, layered, stored_form
from envhub_trainer.runs.mixture import Sources, environment_for

Config = TypeVar("Config", bound=RunConfig)

_CHOSEN_ANEW = {"backend", "vllm_url", "ray"}


def flags_chosen_anew(vllm_urls: Sequence[str], backend: str | None, ray: str | None) -> str:
    """What a command that resumes must give again, each with a space before it."""
    pairs = [*(("--vllm-url", url) for url in vllm_urls), ("--backend", backend), ("--ray", ray)]
    return "".join(f" {flag} {shlex.quote(value)}" for flag, value in pairs if value)


def run_to_resume(store: Store, source: Sources | None, asked: RunConfig) -> Run:
    if asked.run is not None:
        run = find_run(store, asked.run)
        if run.method != asked.method:
            raise InputError(
                f"The run {run.name!r} is of {run.method}, so `envhub {asked.command}` cannot resume it. To start "
                f"from its weights, give --model run:{run.name} and a new name."
            )
        return run
    runs = [run for run in list_runs(store) if run.method == asked.method]
    name = (_typed_name(source) or environment_for(source, asked).name) if source else None
    if latest := next((run for run in runs if name in (run.env, None)), None):
        return latest
    of = f" of {name!r}" if name else ""
    hint = did_you_mean(name or "", (run.env for run in runs))
    raise InputError(f"There is no run{of} to resume.{hint} Leave out --resume to start one.")


def resumed(
    kind: type[Config], earlier: Run, source: Sources | None, given: dict[str, Any]
) -> tuple[Environment | None, Config]:
    """The environment, and the stored settings under the given ones."""
    then: dict[str, Any] = earlier.config | earlier.config.get("asked", {})
    then["environment"] = [earlier.env, earlier.env_version] if then["task_stamp"] else None
    source = source or then.get("references") or None
    if source and (name := _typed_name(source)) and name != earlier.env:
        raise InputError(f"The run {earlier.name!r} trains on {earlier.env}, not on {name}.")
    stored = {key: then[key] for key in kind.model_fields.keys() & then.keys() - _CHOSEN_ANEW}
    if stored.get("loss", "").startswith("custom:") and "loss" not in given:
        raise InputError(f"The run {earlier.name!r} has a loss of its own. Resume it from Python, and pass `loss`.")
    stored["env"] = {key: value for key, value in then["env"].items() if key in then["env_keys_given"]}
    if (origin := then.get("origin")) and given.get("model") in (origin, origin.rpartition("@")[0]):
        given = given | {"model": then["model"]}
    config = validate(kind, layered(stored, given), "Training settings")
    env = None if source is None else environment_for(source, config)
    now = stored_form(config, env, config.model or "") | {"environment": env and [env.name, env.version]}
    for key in ("environment", *kind.fixed):
        if now[key] != then[key]:
            raise InputError(
                f"The run {earlier.name!r} has {key} = {then[key]!r}, and cannot resume with {now[key]!r}. "
                "Keep the old value, or start a new run."
            )
    if bool(now.get("server")) != bool(then.get("server")):
        raise InputError(f"The run {earlier.name!r} cannot move to or from a server. Start a new run.")
    if now["task_stamp"] != then["task_stamp"]:
        raise InputError(f"The environment's tasks have changed since the run {earlier.name!r} began. Start a new run.")
    return env, config


def _typed_name(source: Sources) -> str | None:
    """Without loading it. None if any of it is a class or a function."""
    listed = [source] if isinstance(source, str) or not isinstance(source, Sequence) else source
    names = [name_of(one) for one in listed if isinstance(one, str | os.PathLike)]
    return "+".join(names) if len(names) == len(listed) else None
