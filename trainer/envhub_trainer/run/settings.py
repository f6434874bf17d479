"""Resolving a new or resumed run's name and settings from all their sources. Nothing here loads torch."""

import itertools
import json
import os
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeAlias, TypeVar

from envhub.errors import InputError, did_you_mean
from envhub.files import read_toml
from envhub.hub.loading import Environment, name_of
from envhub.store.database import Store
from envhub.store.runs import RunInfo, claim_run, find_checkpoint, find_run, list_runs, run_folder
from envhub.validation import validate
from envhub_trainer.config import RunConfig, TrainConfig, layered, normalized, stored_form
from envhub_trainer.mixture import Sources, environment_for, recommended_settings
from envhub_trainer.run.recommended import recommended
from envhub_trainer.tokens.compact import FixedPrompt

Config = TypeVar("Config", bound=RunConfig, covariant=True)
ConfigSource: TypeAlias = RunConfig | Mapping[str, Any] | str | os.PathLike[str] | None


_NOT_RESUMED = {"backend", "vllm_url", "ray"}
_BEFORE_THEY_EXISTED: dict[str, Any] = {
    **{"warm_start": False, "compact": False, "constrain": False},
    **{"optimizer": "adamw", "warm_start_optimizer": "adamw"},
}
"""What a stored run that lacks these settings ran with."""


@dataclass(frozen=True)
class Origin:
    """Another run's checkpoint, from which a new run starts."""

    name: str
    """As `run:NAME@STEP`."""
    base: str
    folder: Path
    inherited: dict[str, Any]


def _find_origin(store: Store, asked: RunConfig) -> Origin | None:
    if not asked.model or not asked.model.startswith("run:"):
        return None
    run, step, folder = find_checkpoint(store, asked.model)
    rank = run.config["lora_rank"]
    shape = {"lora_rank": rank, "lora_alpha": run.config["lora_alpha"] or 2 * rank}
    for key in sorted(shape.keys() & asked.model_fields_set):
        if getattr(asked, key) != shape[key]:
            raise InputError(f"{asked.model} has {key} = {shape[key]:g}, which its weights fix. Leave {key} out.")
    prompts = {"template": run.config["template"]} | ({"compact": True} if FixedPrompt.read(folder) else {})
    prompts |= {"constrain": True} if run.config.get("constrain") else {}
    return Origin(f"run:{run.name}@{step}", run.model, folder, shape | prompts)


@dataclass(frozen=True)
class RunSettings(Generic[Config]):
    config: Config
    env: Environment | None
    subject: str
    """The environment's name, or else the data file's."""
    origin: Origin | None
    earlier: Mapping[str, Any]
    """The stored settings of a run that resumes."""
    advised: Mapping[str, Any]
    """The environment's settings that are not its defaults because it recommends others for training."""


def given_settings(kind: type[RunConfig], config: ConfigSource, settings: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(config, RunConfig):
        return layered({name: getattr(config, name) for name in config.model_fields_set}, settings)
    if not isinstance(config, str | os.PathLike):
        return layered(config or {}, settings)
    in_file = normalized(read_toml(Path(str(config)).expanduser()))
    validate(kind, in_file, str(config))
    return layered(in_file, settings)


def resolve_settings(
    kind: type[Config], source: Sources | None, given: dict[str, Any], store: Store
) -> RunSettings[Config]:
    """Work out what a run would be, and change nothing."""
    asked = validate(kind, given, "Training settings")
    origin, stored, advised = None, {}, {}
    if asked.resume:
        earlier = _run_to_resume(store, source, asked)
        env, config = _resumed(kind, earlier, source, given)
        name, subject, stored = earlier.name, earlier.env, earlier.config
    else:
        env = None if source is None else environment_for(source, asked)
        if source and env and (advised := recommended_settings(env, asked.env)):
            given = given | {"env": layered(advised, asked.env)}
            env = environment_for(source, validate(kind, given, "Training settings"))
        origin = _find_origin(store, asked)
        inherited = origin.inherited if origin else {}
        subject = env.name if env else Path(given["data"]).name
        full = layered(recommended(asked, env, inherited), inherited, given, {"model": origin.base} if origin else {})
        config = validate(kind, full, f"Settings that {subject} recommends")
        name = asked.run or _unused_name(store, subject if kind is TrainConfig else f"{subject}-{kind.method}")
    if env:
        env.tasks.at(config.split, 0)  # An empty split is an error now, not after the model has loaded.
    return RunSettings(config.model_copy(update={"run": run_folder(name).name}), env, subject, origin, stored, advised)


def _unused_name(store: Store, subject: str) -> str:
    stem = re.sub(r"[^a-z0-9]+", "-", subject.lower()).strip("-")[:80] or "run"
    taken = {run.name.lower() for run in list_runs(store)}
    for number in itertools.count(1):
        if (name := f"{stem}-{number}") not in taken and not run_folder(name).exists():
            with suppress(InputError), claim_run(name):
                break
    return name


def unused_settings(config: TrainConfig, given: Collection[str], steps_done: int) -> list[str]:
    """Warn of AdamW's settings that the user gave, if natural steps will take their place."""
    if not config.natural_step or config.steps <= max(config.natural_after, steps_done):
        return []
    if steps_done >= config.natural_after:
        effect = "has no effect, as every step from here on is a natural one"
    elif "natural_after" not in given:
        effect = f"has no effect after step {config.natural_after} (natural_after), where natural steps begin"
    else:
        return []
    cure = f"Their size is natural_step = {config.natural_step:g}. To keep to AdamW, give -o natural_step=0."
    return [f"{name} {effect}. {cure}" for name in ("learning_rate", "max_grad_norm") if name in given]


def setting_pairs(settings: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Write an environment's settings as `--set` takes them."""
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            yield from setting_pairs(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={value if isinstance(value, str) else json.dumps(value)}"


def flags_to_repeat(vllm_urls: Sequence[str], backend: str | None, ray: str | None) -> str:
    """Write what a command that resumes must give again, each with a space before it."""
    pairs = [*(("--vllm-url", url) for url in vllm_urls), ("--backend", backend), ("--ray", ray)]
    return "".join(f" {flag} {shlex.quote(value)}" for flag, value in pairs if value)


def _run_to_resume(store: Store, source: Sources | None, asked: RunConfig) -> RunInfo:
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


def _resumed(
    kind: type[Config], earlier: RunInfo, source: Sources | None, given: dict[str, Any]
) -> tuple[Environment | None, Config]:
    """Return the environment, and the stored settings under the given ones."""
    if earlier.config.get("settings_lost"):
        raise InputError(
            f"The settings of the run {earlier.name!r} were lost with the store, so it cannot resume. To go on from "
            f"its weights, give --model run:{earlier.name} and a new name."
        )
    then: dict[str, Any] = _BEFORE_THEY_EXISTED | earlier.config | earlier.config.get("asked", {})
    then["environment"] = [earlier.env, earlier.env_version] if then["task_stamp"] else None
    source = source or then.get("references") or None
    if source and (name := _typed_name(source)) and name != earlier.env:
        raise InputError(f"The run {earlier.name!r} trains on {earlier.env}, not on {name}.")
    stored = {key: then[key] for key in kind.model_fields.keys() & then.keys() - _NOT_RESUMED}
    for key in ("loss", "credit"):
        if stored.get(key, "").startswith("custom:") and key not in given:
            raise InputError(
                f"The run {earlier.name!r} has a {key} of its own. Resume it from Python, and pass `{key}`."
            )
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
    """Name the environment without loading it. None if any of it is a class or a function."""
    listed = [source] if isinstance(source, str) or not isinstance(source, Sequence) else source
    names = [name_of(part) for part in listed if isinstance(part, str | os.PathLike)]
    return "+".join(names) if len(names) == len(listed) else None
