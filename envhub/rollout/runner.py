"""Playing one episode.

The runner calls the plain `step`, so any Gymnasium wrapper applies.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import gymnasium

from envhub.errors import ContextOverflow, InfrastructureError, Refused, describe
from envhub.hashing import derive_seed
from envhub.rollout.policy import Policy, Turn
from envhub.rollout.workers import timed
from envhub.sdk.env import cut, is_running, unwrap
from envhub.sdk.explanation import Explanation, joined
from envhub.sdk.messages import Observation, as_observation
from envhub.sdk.recording import Recording
from envhub.sdk.tasks import cluster_of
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
    max_turns: int | None = None
    """The runner cuts the episode short after this many turns, even if the environment allows more."""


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
            trajectory.cluster = cluster_of(unwrap(env).task)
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
        terminated = transition[2]
        truncated = transition[3] or len(trajectory.calls) == episode.max_turns
        is_cut_from_outside = truncated and not terminated and is_running(env)
        if is_cut_from_outside:  # The environment still scores it: stalling until a wrapper's limit must not pay.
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
    # A wrapper may use this key for something of its own.
    if isinstance(fields := info.get("explanation"), dict) and fields.keys() == vars(Explanation()).keys():
        trajectory.explanation = joined([trajectory.explanation, Explanation(**fields)])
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
