"""Loading a run's model in this process, with the weights that it resumes or starts from."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from envhub.sdk.messages import Observation
from envhub_trainer.backends.checkpoints import Checkpoints, Position
from envhub_trainer.backends.vllm_servers import given_servers
from envhub_trainer.run.compact import fixed_prompt_in, report_fixed_prompt
from envhub_trainer.run.progress import Progress
from envhub_trainer.run.settings import Config, RunSettings
from envhub_trainer.tokens.compact import FixedPrompt

if TYPE_CHECKING:
    from envhub_trainer.backends.local import LocalBackend
    from envhub_trainer.learning.distributed import ProcessGroup


@contextmanager
def load_model(
    settings: RunSettings[Config],
    checkpoints: Checkpoints,
    step: int,
    progress: Progress,
    requests: Callable[[], Sequence[Observation]],
    processes: "ProcessGroup | None",
) -> Iterator["LocalBackend"]:
    """Give the backend at `step`. `requests` are those that it will learn from, for a run with compact prompts."""
    config = settings.config
    with given_servers(config.sampling) as servers:
        from envhub_trainer.backends.local import load_backend
        from envhub_trainer.backends.planning import make_plan

        if settings.origin:
            checkpoints.keep_origin(settings.origin.folder)
        served = servers[0].client.base_source if servers else None
        max_turns = settings.env.max_turns if settings.env else None
        plan = make_plan(config, served, settings.earlier.get("trained_in"), max_turns)
        from_base = settings.origin_name is None
        saved: Path | None = None if from_base else checkpoints.origin
        if config.resume:
            saved = checkpoints.folder(step)
        if settings.choice:
            progress.say(settings.choice)
        if config.compact:
            checkpoints.fixed_prompt = FixedPrompt.read(saved) if saved else None
            if checkpoints.fixed_prompt is None and not config.resume:
                checkpoints.fixed_prompt = fixed_prompt_in(requests())
            report_fixed_prompt(checkpoints.fixed_prompt, progress)
        with load_backend(config, plan, servers, checkpoints, progress.say, from_base, processes, saved) as backend:
            if checkpoints.fixed_prompt and (from_base or not FixedPrompt.read(checkpoints.origin)):
                backend.untrained_renderer = backend.renderer
            backend.renderer = backend.renderer.compacted(checkpoints.fixed_prompt)
            if not config.resume or not backend.keeps(0):  # A run that resumes may have to score its start again.
                backend.save(Position())
            if config.resume:
                checkpoints.restore(step, backend.resume_from)
            yield backend
