"""A first estimate of how long a run takes on a CPU, where no step may end within the first minute.

Time there follows the distinct tokens. So it counts those of a few scripted episodes, and times one forward pass.
"""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from envhub.errors import EnvhubError
from envhub.rollout.plans import held_out_episodes
from envhub.rollout.policy import ScriptedPolicy
from envhub.sdk.messages import as_observation
from envhub.sdk.trajectory import Tokens
from envhub_trainer.config import TrainConfig
from envhub_trainer.learning.datum import Datum
from envhub_trainer.run.run import Run
from envhub_trainer.supervised.data import Demonstration, tokenize
from envhub_trainer.tokens.tree import TokenTree

_EPISODES = 12
_TIMED_TOKENS = 192
_QUICK_PASS = 0.05
"""Seconds. With a model as quick as this, the first step gives a better figure soon enough."""
_LEARNED, _DECODED = 2.5, 2.0
"""The cost of a token that is learned from, and of one that is drawn, in tokens of a forward pass."""


@dataclass(frozen=True)
class EpisodeTokens:
    """The tokens that an episode adds to a tree."""

    opening: float
    """Its first prompt's, which a group shares."""
    later: float
    sampled: float
    """Those of `later` that the model draws."""
    common: float = 0.0
    """Those that every task shares, such as a system prompt's."""


def count_tokens(episodes: Sequence[Sequence[Tokens]]) -> EpisodeTokens:
    """Average over the episodes after the first, so that what they all share is counted apart."""
    tree, added = TokenTree(), list[tuple[int, int]]()
    for calls in episodes:
        first = tree.insert(calls[0].prompt).fresh
        added.append((first, sum(tree.insert(call.prompt + call.sampled).fresh for call in calls)))
    rest = added[1:] or added
    opening, later = (sum(column) / len(rest) for column in zip(*rest, strict=True))
    sampled = sum(len(call.sampled) for calls in episodes for call in calls) / len(episodes)
    return EpisodeTokens(opening, max(later, sampled), sampled, max(0.0, added[0][0] - opening))


def forward_tokens(episode: EpisodeTokens, config: TrainConfig, steps: int, scored: int) -> float:
    """Return the cost of `steps` of RL and of `scored` held-out episodes, in tokens of a forward pass."""
    drawing = (_DECODED - 1) * episode.sampled
    in_step = episode.common + config.groups * (episode.opening + config.group_size * episode.later)
    natural = min(steps, max(0, config.steps - config.natural_after)) if config.natural_step else 0
    step = (1 + _LEARNED) * in_step + config.groups * config.group_size * drawing
    return steps * step - natural * (_LEARNED - 1) * in_step + scored * (episode.opening + episode.later + drawing)


def estimate_seconds(run: Run[TrainConfig], imitated: Sequence[Sequence[Datum]]) -> float | None:
    """Estimate the rest of the run, whose next step is a warm start if it has `imitated` batches."""
    config, steps = run.config, run.steps - run.position.step - bool(imitated)
    if config.server or run.local_backend.learner.network.device.type != "cpu" or run.position.step >= run.steps:
        return None
    length = min(_TIMED_TOKENS, run.context - 1)
    if (seconds := min(_time_a_pass(run, length) for _ in range(2))) < _QUICK_PASS:  # The first also prepares weights.
        return None
    assert run.env
    checks = 1 + bool(imitated) + (not run.history) + (steps // config.eval_every if config.eval_every else 0)
    scored = checks * min(config.eval_tasks, run.env.tasks.count(config.split) or config.eval_tasks)
    imitation = sum(_distinct(call for datum in batch for call in datum.calls) for batch in imitated)
    episode = count_tokens(_sample_episodes(run))
    return seconds / length * (forward_tokens(episode, config, steps, scored) + _LEARNED * imitation)


def _time_a_pass(run: Run[TrainConfig], length: int) -> float:
    began = time.perf_counter()
    run.local_backend.learner.forward([Datum.of([Tokens((1,) * length, (1,), (0.0,), -1)], 0.0)])
    return time.perf_counter() - began


def _distinct(calls: Iterable[Tokens]) -> int:
    tree = TokenTree()
    return sum(tree.insert(call.prompt + call.sampled).fresh for call in calls)


def _sample_episodes(run: Run[TrainConfig]) -> list[list[Tokens]]:
    """Have a scripted player play. With none, take one turn with a reply of the greatest length."""
    assert run.env
    plan, renderer = held_out_episodes(run.env.tasks, "train", _EPISODES), run.local_backend.renderer
    if run.env.players:
        played = run.pool.run([(ScriptedPolicy(run.env.players[0]), episode) for episode in plan])
        with suppress(EnvhubError):  # A broken player must not stop a run that does not need it.
            rows, _ = tokenize([Demonstration(own.task, own.calls) for own in played], renderer, run.context, None)
            return [[call for datum in own for call in datum.calls] for own in rows]
    with run.env.make() as env:
        seen = [as_observation(env.reset(seed=own.seed, options={"task": own.task})[0]) for own in plan[:2]]
    reply = (0,) * min(run.config.max_tokens, run.context)
    return [[Tokens(renderer.prompt(own, (), run.context).ids, reply, (), 0)] for own in seen]
