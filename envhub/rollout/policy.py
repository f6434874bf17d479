"""What the runner asks of a policy, and the policies that need no model."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, cast

import numpy as np

from envhub.rollout.workers import timed
from envhub.sdk.awaiting import resolve
from envhub.sdk.env import Env
from envhub.sdk.messages import MessageLike, Observation, as_action
from envhub.sdk.trajectory import Call

STANDARD_PLAYERS = ("expert", "random")
_BASELINE_NAME = re.compile(r"\w[\w-]{0,63}")


@dataclass(frozen=True, slots=True)
class Turn:
    observation: Observation
    seed: int
    earlier: Sequence[Call]
    """This episode's calls so far, whose token ids a policy may reuse."""
    env: Env


class Policy(Protocol):
    """Called from many threads at once. An InfrastructureError fails one episode; other exceptions stop them all."""

    def __call__(self, turn: Turn, /) -> Call: ...


@dataclass(frozen=True)
class ScriptedPolicy:
    """One of the environment's own players."""

    player: str

    def __call__(self, turn: Turn) -> Call:
        with timed():  # It is the environment's own code.
            reply = scripted_reply(turn.env, self.player, np.random.default_rng(turn.seed))
        return Call(turn.observation, as_action(reply, len(turn.observation.messages)))


def scripted_reply(env: Env, player: str, rng: np.random.Generator) -> MessageLike:
    """Return what one of `players(env)` replies to the environment's current observation."""
    reply = getattr(env, player)(rng) if player in STANDARD_PLAYERS else type(env).baselines[player](env, rng)
    return cast(MessageLike, resolve(reply))


def players(env: Env | type[Env]) -> list[str]:
    """List the scripted players that an environment offers. An instance may offer fewer than its class."""
    kind, absent = (env, ()) if isinstance(env, type) else (type(env), env.absent_players())
    defined = [name for name in STANDARD_PLAYERS if getattr(kind, name) is not getattr(Env, name)]
    return [name for name in (*defined, *baseline_names(kind)) if name not in absent]


def baseline_names(kind: type[Env]) -> list[str]:
    if isinstance(kind.baselines, Mapping) and all(map(_is_baseline, kind.baselines.items())):
        return list(kind.baselines)
    # No error, because an older environment may keep something of its own under this name.
    warnings.warn(
        f"{kind.__name__}.baselines offers no players. It must map names such as 'first-free', other than expert and "
        "random, to functions of (env, rng).",
        stacklevel=1,
    )
    return []


def _is_baseline(item: tuple[object, object]) -> bool:
    name, player = item
    is_name = isinstance(name, str) and bool(_BASELINE_NAME.fullmatch(name)) and name not in STANDARD_PLAYERS
    return is_name and callable(player)
