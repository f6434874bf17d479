"""Where a run's episodes are played, and whether they can be used."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from envhub.errors import EnvhubError, InfrastructureError, missing_extra
from envhub.hub.loading import Environment
from envhub.rollout.policy import Turn
from envhub.rollout.pool import EpisodePool, PlayEpisode
from envhub.rollout.runner import Episode, play
from envhub.sdk.trajectory import Call, Trajectory
from envhub_trainer.config import RunConfig
from envhub_trainer.run.progress import Progress


@contextmanager
def open_pool(env: Environment, config: RunConfig, say: Callable[[str], None]) -> Iterator[EpisodePool]:
    """Start the pool that plays an environment, here or on a Ray cluster."""
    with ExitStack() as stack:
        play_episode: PlayEpisode = partial(play, env.make)
        if config.ray:
            try:
                from envhub_trainer.integrations.ray.driver import on_ray
            except ModuleNotFoundError as error:
                raise missing_extra("--ray", "ray") from error
            play_episode = stack.enter_context(on_ray(env, config, say))
        yield stack.enter_context(closing(EpisodePool(play_episode, config.concurrency, config.env_timeout)))


def start_only(pool: EpisodePool, plan: Sequence[Episode]) -> list[Trajectory]:
    """Start some episodes, and play none. Each has its first observation as `final`, unless it failed to start."""
    return pool.run([(_stop, episode) for episode in plan])


def _stop(turn: Turn) -> Call:
    raise InfrastructureError("Only the first observation is needed.")


def require_usable(trajectories: Sequence[Trajectory], progress: Progress, may_overflow: bool = False) -> None:
    """Stop if none of these episodes can be used, and tell the user once if some failed."""
    errors = [trajectory.error for trajectory in trajectories if trajectory.error]
    if len(errors) == len(trajectories):
        which = "The only episode" if len(errors) == 1 else f"All {len(errors)} episodes"
        raise EnvhubError(f"{which} failed. --debug shows where. The first: {errors[0]}")
    if not may_overflow and not any(trajectory.calls for trajectory in trajectories):
        raise EnvhubError(
            "No episode's first prompt, with its reply, fits in the context. Raise max_context, shorten the prompt, or "
            "use a model or a server with a longer context."
        )
    if errors:
        text = f"Episodes that fail are counted, and kept out of training and scores. The first: {errors[0]}"
        progress.notice_once("errors", text)


def suggest_shortening(trajectories: Sequence[Trajectory], progress: Progress) -> None:
    """Tell the user once if an episode with tool results ran out of context."""
    full = (trajectory for trajectory in trajectories if trajectory.truncated == "context")
    if any(message.role == "tool" for trajectory in full for message in trajectory.messages):
        text = "Some episodes run out of context. -o shorten=true makes room by shortening old tool results."
        progress.notice_once("context", text)
