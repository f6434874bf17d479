"""From what a user writes after --teacher to a teacher."""

from dataclasses import replace

from envhub.errors import InputError
from envhub.evaluation.players import resolve_player
from envhub.evaluation.settings import EvalSettings
from envhub_trainer.config import TrainConfig
from envhub_trainer.mixture import Mixture
from envhub_trainer.rl.teachers.dagger import Labeller
from envhub_trainer.rl.teachers.distillation import ModelTeacher
from envhub_trainer.rl.teachers.teacher import Teacher
from envhub_trainer.run.run import Run


def find_teacher(run: Run[TrainConfig]) -> Teacher:
    """Check the run's teacher, before any weights are loaded."""
    config, env = run.config, run.env
    assert env
    if config.teacher is None:
        if config.teacher_weight != 1:
            raise InputError("teacher_weight needs a teacher. Give one with --teacher.")
        return Teacher()
    if not config.teacher_weight:
        return Teacher()
    if config.server:
        raise InputError("A teacher cannot be used with --server: a server's job takes only its own replies, whole.")
    if isinstance(env, Mixture):
        first, *others = (part.players for part in env.parts.values())
        env = replace(env, players=[name for name in first if all(name in players for players in others)])
    settings = EvalSettings(**config.teacher_endpoint.model_dump())
    resolved = resolve_player(config.teacher, env, settings, run.store)
    if resolved.player.kind == "scripted" and config.ray:
        raise InputError(
            f"{config.teacher} reads the environment itself, which --ray keeps on its workers. Leave out --ray, or "
            "give a model as the teacher."
        )
    return ModelTeacher(run, resolved) if resolved.player.kind == "local" else Labeller(run, resolved, settings)
