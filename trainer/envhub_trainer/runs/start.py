"""The ways into a run. They check all that they can before torch loads."""

from contextlib import ExitStack, closing
from typing import Any

from envhub.errors import InputError
from envhub.hub.loading import EnvSource
from envhub_trainer.runs.config import SftConfig, TrainConfig
from envhub_trainer.runs.lessons import source_of_lessons
from envhub_trainer.runs.loop import Training
from envhub_trainer.runs.mixture import Sources
from envhub_trainer.runs.opening import ConfigSource, given_settings, open_run
from envhub_trainer.runs.result import SftResult, TrainResult


def train(env: Sources, /, config: ConfigSource = None, *, progress: bool = True, **settings: Any) -> TrainResult:
    """Train a LoRA on an environment with GRPO, and score it on held-out tasks before and after.

    Args:
        env: A registered name, an `envhub.Env` class, or a function that returns a new, perhaps wrapped, instance.
            A list of them trains one adapter on all.
        config: A `TrainConfig`, a mapping, or the path of a TOML file.
        progress: Whether to show progress on stderr.
        **settings: Fields of `TrainConfig`, which override `config`.
    """
    if env is None:
        raise InputError("Name the environment to train on.")
    given = given_settings(TrainConfig, config, settings)
    with ExitStack() as stack:
        run = stack.enter_context(open_run(TrainConfig, env, given, progress))
        assert run.env
        run.env.tasks.at("train", 0)
        if run.config.server:
            from envhub_trainer.runs.remote_student import on_server

            return Training(run.env, run.config, stack.enter_context(on_server(run, given))).run()
        client = None
        if run.config.vllm_url:
            from envhub_trainer.sampling.vllm_client import VllmClient

            client = stack.enter_context(closing(VllmClient(run.config.vllm_url)))
        elif run.config.backend == "vllm":
            raise InputError("The vllm backend needs a running server. Give its address with --vllm-url.")

        from envhub_trainer.runs.assembly import assembled

        return Training(run.env, run.config, stack.enter_context(assembled(run, client))[0]).run()


def sft(
    env: EnvSource | None = None, /, config: ConfigSource = None, *, progress: bool = True, **settings: Any
) -> SftResult:
    """Teach a LoRA to give an expert's, a stronger model's or a chat file's replies.

    Args:
        env: As for `train`. With `data` it only scores the model, and may be left out.
        config: An `SftConfig`, a mapping, or the path of a TOML file.
        progress: Whether to show progress on stderr.
        **settings: Fields of `SftConfig`, which override `config`.
    """
    given = given_settings(SftConfig, config, settings)
    if env is None and not given.get("data") and not given.get("resume"):
        raise InputError("Name an environment, or give a chat file with --data.")
    with open_run(SftConfig, env, given, progress) as run:
        source = source_of_lessons(run)

        from envhub_trainer.runs.assembly import assembled
        from envhub_trainer.runs.imitation import imitate

        with assembled(run, notes=source.notes | {"steps": run.earlier.get("steps", 0)}) as (rig, student):
            return imitate(run.config, rig, student, source)
