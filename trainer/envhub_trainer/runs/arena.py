"""Where a run's episodes are played."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import TypeAlias

from envhub.errors import missing_extra
from envhub.hub.loading import Environment
from envhub.rollout.policy import Policy
from envhub.rollout.runner import Episode, outcome, play
from envhub.rollout.workers import Workers
from envhub.sdk.trajectory import Trajectory
from envhub_trainer.runs.config import RunConfig

Play: TypeAlias = Callable[[Policy, Episode, threading.Event], Trajectory]


class Arena:
    def __init__(self, play: Play, workers: Workers) -> None:
        self._play, self._workers = play, workers

    def play(
        self,
        plan: Sequence[tuple[Policy, Episode]],
        on_end: Callable[[], None] = lambda: None,
        stop: threading.Event | None = None,
    ) -> list[Trajectory]:
        """Several threads may call this at once, and share the limit on concurrency."""
        stop = stop or threading.Event()

        def one(policy: Policy, episode: Episode) -> Trajectory:
            try:
                return self._play(policy, episode, stop)
            except Exception:  # A fault of the policy's, which ends the run.
                stop.set()
                raise

        started: list[Future[Trajectory]] = []
        try:
            for policy, episode in plan:
                started.append(self._workers.submit(partial(one, policy, episode)))
                started[-1].add_done_callback(lambda _: on_end())
            return [outcome(episode, played) for (_, episode), played in zip(plan, started, strict=True)]
        finally:
            stop.set()
            for played in started:
                played.cancel()


@contextmanager
def arena_for(env: Environment, config: RunConfig, say: Callable[[str], None]) -> Iterator[Arena]:
    with ExitStack() as stack:
        how: Play = partial(play, env.make)
        if config.ray:
            try:
                from envhub_trainer.runs.cluster.driver import on_ray
            except ModuleNotFoundError as error:
                raise missing_extra("--ray", "ray") from error
            how = stack.enter_context(on_ray(env, config, say))
        yield Arena(how, stack.enter_context(closing(Workers(config.concurrency, config.env_timeout))))
