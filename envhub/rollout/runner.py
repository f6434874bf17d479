"""Playing many episodes at once.

Each live episode has a thread and calls the plain `step`. So any Gymnasium wrapper applies, a blocking tool holds
up only its own episode, and an environment's SQLite connection stays on the thread that opened it.
"""

import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import gymnasium

from envhub.errors import ContextOverflow, InfrastructureError, Refused, describe
from envhub.rollout.policy import Policy, Turn
from envhub.rollout.workers import Hung, Workers, timed
from envhub.sdk.env import cut, is_running, unwrap
from envhub.sdk.messages import Observation, as_observation
from envhub.sdk.recording import Recording
from envhub.sdk.seeds import derive_seed
from envhub.sdk.trajectory import Trajectory

EnvFactory: TypeAlias = Callable[[], gymnasium.Env[Any, Any]]

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Episode:
    """An episode to play."""

    task: str
    seed: int
    sampling_seed: int
    recording: Recording = field(default_factory=Recording)


class _Failed(Exception):
    """The episode ends as an error."""


def play(make_env: EnvFactory, policy: Policy, episode: Episode, stop: threading.Event | None = None) -> Trajectory:
    trajectory = Trajectory(episode.task, episode.seed)
    with episode.recording.into(trajectory.records):
        _play_into(trajectory, make_env, policy, episode, stop)
    return trajectory


def _play_into(
    trajectory: Trajectory, make_env: EnvFactory, policy: Policy, episode: Episode, stop: threading.Event | None
) -> None:
    env = None
    try:
        with _environment_fault():
            env = make_env()
            first, _ = env.reset(seed=episode.seed, options={"task": episode.task})
            observation: Observation | None = as_observation(first)
        while observation is not None:
            trajectory.final = observation
            if stop is not None and stop.is_set():
                raise _Failed("Stopped before its end")
            observation = _take_turn(env, policy, observation, episode, trajectory)
    except _Failed as failure:
        trajectory.error = str(failure)
    finally:
        try:
            with _environment_fault():
                if env is not None:
                    env.close()
        except _Failed as failure:
            trajectory.error = trajectory.error or str(failure)


def _take_turn(
    env: gymnasium.Env[Any, Any], policy: Policy, observation: Observation, episode: Episode, trajectory: Trajectory
) -> Observation | None:
    """Play one turn into `trajectory`. Returns the next observation, or None at the episode's end."""
    seed = derive_seed(episode.sampling_seed, len(trajectory.calls))
    started = time.perf_counter()
    try:
        call = policy(Turn(observation, seed, trajectory.calls, unwrap(env)))
        call.seconds = call.seconds or time.perf_counter() - started
        trajectory.calls.append(call)
    except ContextOverflow:
        call = None
    except Refused:
        raise
    except InfrastructureError as error:
        raise _Failed(describe(error)) from error
    with _environment_fault():
        transition = env.step(call.reply) if call else cut(env, "context")
        reward, parts = _record(transition, trajectory)
        if call:
            call.reward, call.rewards = reward, parts
        terminated, truncated = transition[2:4]
        if truncated and not terminated and is_running(env):  # A wrapper's limit: stalling until it must not pay.
            _record(cut(env, "turns"), trajectory)
    return None if terminated or truncated or not call else trajectory.final


def _record(transition: tuple[Any, ...], trajectory: Trajectory) -> tuple[float, dict[str, float]]:
    after, reward, terminated, truncated, info = transition
    if not math.isfinite(reward):
        raise ValueError(f"The reward is {reward}. Rewards must be finite.")
    parts = dict(info.get("rewards", {}))
    trajectory.reward += float(reward)
    for name, value in parts.items():
        trajectory.rewards[name] = trajectory.rewards.get(name, 0.0) + value
    trajectory.metrics.update(info.get("metrics", {}))
    trajectory.final = as_observation(after)
    if truncated and not terminated:
        trajectory.truncated = info.get("truncated", "turns")
    return float(reward), parts


@contextmanager
def _environment_fault() -> Iterator[None]:
    try:
        with timed():
            yield
    except (KeyboardInterrupt, Refused):
        raise
    except BaseException as error:  # Also sys.exit() and a cancelled task: neither may end the whole run.
        log.debug("An environment raised an exception", exc_info=True)
        raise _Failed(describe(error)) from error


def outcome(episode: Episode, played: Future[Trajectory]) -> Trajectory:
    """Wait for an episode that workers are playing. One that hangs is an error."""
    try:
        return played.result()
    except Hung as error:
        return Trajectory(episode.task, episode.seed, error=describe(error))


def stream_episodes(
    make_env: EnvFactory, policy: Policy, episodes: Sequence[Episode], concurrency: int
) -> Generator[tuple[int, Trajectory], None, None]:
    """Yield each episode's index and trajectory as it ends. Closing the iterator stops the rest."""
    ended: queue.SimpleQueue[tuple[int, Trajectory] | BaseException] = queue.SimpleQueue()
    waiting, lock = iter(enumerate(episodes)), threading.Lock()

    def work() -> None:
        while not workers.closed.is_set():
            with lock:
                item = next(waiting, None)
            if item is None:
                return
            try:
                ended.put((item[0], play(make_env, policy, item[1], workers.closed)))
            except BaseException as error:
                ended.put(error)
                workers.closed.set()

    with closing(Workers(concurrency)) as workers:
        for _ in range(min(concurrency, len(episodes))):
            workers.submit(work)
        for _ in episodes:
            result = ended.get()
            if isinstance(result, BaseException):
                raise result
            yield result


def run_episodes(
    make_env: EnvFactory,
    policy: Policy,
    episodes: Sequence[Episode],
    concurrency: int = 256,
    on_episode: Callable[[Trajectory], None] | None = None,
) -> list[Trajectory]:
    """Play the episodes, and return their trajectories in the same order."""
    results = {}
    with closing(stream_episodes(make_env, policy, episodes, concurrency)) as stream:
        for index, trajectory in stream:
            results[index] = trajectory
            if on_episode:
                on_episode(trajectory)
    return [results[index] for index in range(len(episodes))]
