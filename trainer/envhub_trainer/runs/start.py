"""The ways into a run. They check all that they can before torch loads."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from envhub.errors import InputError
from envhub.hub.loading import EnvSource
from envhub_trainer.runs.config import SftConfig, TrainConfig
from envhub_trainer.runs.launching import processes, require_one_process
from envhub_trainer.runs.lessons import source_of_lessons
from envhub_trainer.runs.loop import Training
from envhub_trainer.runs.mixture import Sources
from envhub_trainer.runs.opening import ConfigSource, given_settings, open_run
from envhub_trainer.runs.result import SftResult, TrainResult
from envhub_trainer.runs.servers import given_servers

if TYPE_CHECKING:
    from envhub_trainer.learning.team import Team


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
    if processes() == 1:
        return _lead(env, given, progress)

    from envhub_trainer.learning.team import joined
    from envhub_trainer.runs.following import follow

    with joined() as team:
        if team.rank:
            return follow(team, given.get("loss"))
        team.order("end", result := _lead(env, given, progress, team))
        return result


def _lead(env: Sources, given: dict[str, Any], progress: bool, team: "Team | None" = None) -> TrainResult:
    with ExitStack() as stack:
        run = stack.enter_context(open_run(TrainConfig, env, given, progress))
        assert run.env
        run.env.tasks.at("train", 0)
        if run.config.server:
            from envhub_trainer.runs.remote_student import on_server

            require_one_process("Training on a server")
            return Training(run.env, run.config, stack.enter_context(on_server(run, given))).run()
        servers = stack.enter_context(given_servers(run.config))

        from envhub_trainer.runs.assembly import assembled

        return Training(run.env, run.config, stack.enter_context(assembled(run, servers, team=team))[0]).run()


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
    require_one_process("sft")
    given = given_settings(SftConfig, config, settings)
    if env is None and not given.get("data") and not given.get("resume"):
        raise InputError("Name an environment, or give a chat file with --data.")
    with open_run(SftConfig, env, given, progress) as run:
        source = source_of_lessons(run)

        from envhub_trainer.runs.assembly import assembled
        from envhub_trainer.runs.imitation import imitate

        with assembled(run, notes=source.notes | {"steps": run.earlier.get("steps", 0)}) as (rig, student):
            return imitate(run.config, rig, student, source)
