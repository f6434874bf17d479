"""A run's held-out checks."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from envhub.hub.loading import Environment
from envhub.rollout.pool import EpisodePool
from envhub.rollout.runner import Episode
from envhub.rollout.shortening import with_shortening
from envhub.rollout.summary import Summary
from envhub.sdk.trajectory import Trajectory
from envhub.statistics import Estimate
from envhub.store.runs import RunLog
from envhub.terminal import labelled
from envhub_trainer.backends.backend import Backend
from envhub_trainer.config import RunConfig
from envhub_trainer.mixture import scale_of, summary_of
from envhub_trainer.run.episodes import require_usable, suggest_shortening
from envhub_trainer.run.progress import Progress
from envhub_trainer.run.schedule import Schedule
from envhub_trainer.run.state import RunState
from envhub_trainer.run.trackers import Trackers
from envhub_trainer.run.upgrade import upgraded_score


@dataclass(frozen=True)
class Examiner:
    """Plays the same held-out episodes with each version of the model."""

    env: Environment
    pool: EpisodePool
    config: RunConfig
    plan: Sequence[Episode]
    progress: Progress

    def score(self, backend: Backend, step: int) -> tuple[Summary, list[Trajectory]]:
        """Play with a backend's policy, which is that of `step`."""
        # Without its instructions and tools the start would score nothing, and the gain would be overstated.
        policy = partial(backend.policy, self.config.eval_temperature, self.config.max_tokens, untrained=step == 0)
        with (
            self.progress.episodes(f"evaluating on {self.config.split}", len(self.plan)) as advance,
            backend.counting_episodes() as count_episodes,
        ):

            def on_episode(_: Trajectory) -> None:
                count_episodes(-1)
                advance()

            count_episodes(len(self.plan))
            playing = [
                (with_shortening(policy(lane), self.config.shorten), episode) for lane, episode in enumerate(self.plan)
            ]
            trajectories = self.pool.run(playing, on_episode)
        has_longer_prompts = step == 0 and backend.began_with_longer_prompts
        require_usable(trajectories, self.progress, may_overflow=has_longer_prompts)
        if has_longer_prompts and not any(trajectory.calls for trajectory in trajectories):
            self.progress.warn("The whole prompt does not fit in the context, so the first score is that of no reply.")
        if not self.config.shorten:
            suggest_shortening(trajectories, self.progress)
        summary = replace(summary_of(self.env, trajectories), truncated=sum(map(_was_cut, trajectories)))
        self.progress.held_out(step, labelled(self.config.split, self.env.labels), summary)
        return summary, trajectories


def _was_cut(episode: Trajectory) -> bool:
    """Tell whether any limit cut an episode or one of its replies, as `eval` counts them."""
    has_cut_reply = any(call.hit_token_limit for call in episode.calls)
    return episode.error is None and (episode.truncated is not None or has_cut_reply)


@dataclass
class HeldOut:
    """Takes the checks and stores them. With no `examiner`, the run has nothing to be scored on."""

    examiner: Examiner | None
    backend: Backend
    state: RunState
    schedule: Schedule
    log: RunLog
    trackers: Trackers

    def __post_init__(self) -> None:
        self._scored = set(self.log.held_out())
        self.best_step = self.log.best_step()
        """The trained step that scored highest on `val`, whose checkpoint is kept."""

    def check(self, step: int) -> None:
        """Score the step that has just been published, if a check is due."""
        if self.schedule.is_check_due(step):
            self.ensure(step)

    def ensure(self, step: int) -> None:
        """Score the step that has just been published, unless it has its score."""
        if self.examiner is None or step in self._scored:
            return
        self.backend.flush()  # Resuming drops a score that is ahead of the checkpoint.
        began = time.monotonic()
        summary, trajectories = self.examiner.score(self.backend, step)
        self.log.add_held_out(step, summary, trajectories)
        self.schedule.note_check(time.monotonic() - began)
        self._scored.add(step)
        self.best_step = self.log.best_step()
        if self.best_step == step:
            self.backend.fetch(self.state.position(step))
        self.trackers.log(step, self.examiner.config.split, asdict(summary))

    def score_of(self, step: int) -> Summary:
        summary = self.log.held_out()[step]
        return upgraded_score(summary, self.examiner.env, self.log, step) if self.examiner else summary

    def has_improved(self) -> bool:
        """Tell whether the best trained step scored higher than the start."""
        rewards = {step: summary.reward or 0.0 for step, summary in self.log.held_out().items()}
        return self.best_step is not None and rewards[self.best_step] > rewards[0]

    def gain(self, step: int, since: int = 0) -> Estimate | None:
        """Return how much higher a step scored than an earlier one, task by task. None if their episodes are lost."""
        if self.examiner is None or step == since:
            return None
        return scale_of(self.examiner.env).gain(self.log.held_out_episodes(since), self.log.held_out_episodes(step))

    def fall(self, step: int) -> tuple[int, Estimate] | None:
        """Return the step of RL's best check and the loss since then, if this step has a clearly lower score."""
        if self.examiner is None or step not in self._scored:
            return None
        # A fall from a check that had other prompts is not RL's doing.
        first = self.state.warm_start_step or (1 if self.backend.began_with_longer_prompts else 0)
        rewards = {check: score.reward or 0.0 for check, score in self.log.held_out().items() if check >= first}
        peak = max(reversed(rewards), key=rewards.__getitem__)
        loss = self.gain(step, since=peak)
        return (peak, loss) if loss and loss.ci95[1] < 0 else None

    def score_again(self) -> list[dict[str, Any]]:
        """Replace the scores with new ones of the start, the warm start, the best step and the latest.

        No other step's weights are sure to be kept, so the other scores are only set aside. Returns all the old ones.
        """
        old = self.log.held_out()
        latest = self.state.step
        scored = {}
        for step in sorted({0, self.state.warm_start_step or 0, self.best_step or 0, latest}):
            if self.examiner and (step == latest or self.backend.keeps(step)):
                with self.backend.at_checkpoint(step, latest) as backend:
                    scored[step] = self.examiner.score(backend, step)
        self.log.replace_held_out(scored)
        self._scored = set(scored)
        self.best_step = self.log.best_step()
        return [{"step": step, **asdict(summary)} for step, summary in old.items()]
