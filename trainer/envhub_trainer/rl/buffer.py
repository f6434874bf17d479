"""The rollout buffer: it draws tasks, plays them and scores them.

With `max_lag` 0, a step's groups are all played before it learns, and the run is the same every time. Above that,
later steps' groups are under way too, and a step takes those that end first.
"""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from envhub.hashing import derive_seed
from envhub.hub.loading import Environment
from envhub.parts.ranking import JudgeReport
from envhub.rollout.plans import training_group, training_task
from envhub.rollout.policy import Policy
from envhub.rollout.pool import EpisodePool
from envhub.rollout.runner import Episode
from envhub.rollout.shortening import with_shortening
from envhub.rollout.workers import Workers
from envhub.sdk.trajectory import Trajectory
from envhub_trainer.backends.backend import Backend
from envhub_trainer.config import TrainConfig
from envhub_trainer.mixture import can_repeat
from envhub_trainer.rl.credit import turn_advantages
from envhub_trainer.rl.groups import RolloutGroup, score_group
from envhub_trainer.rl.teachers.teacher import Teacher
from envhub_trainer.run.episodes import require_usable, suggest_shortening
from envhub_trainer.run.progress import Progress
from envhub_trainer.run.state import RunState

_MOST_HALVINGS = 3


class Curriculum:
    """Draws the next task to train on. One that was solved is drawn less often: each time halves its chance."""

    def __init__(self, env: Environment, seed: int, state: RunState) -> None:
        self._env = env
        self._seed = seed
        self._state = state

    def draw(self) -> str:
        state = self._state
        while True:
            task = training_task(self._env.tasks, self._seed, state.tasks_drawn)
            state.tasks_drawn += 1
            if derive_seed("skip", self._seed, state.tasks_drawn) % 2 ** state.solved.get(task, 0) == 0:
                return task

    def record(self, task: str, solved: bool) -> None:
        times = self._state.solved
        if solved and can_repeat(self._env, task):
            times[task] = min(times.get(task, 0) + 1, _MOST_HALVINGS)
        else:
            times.pop(task, None)


def play_group(
    pool: EpisodePool, plan: Sequence[tuple[Policy, Episode]], stop: threading.Event, count: Callable[[int], None]
) -> list[Trajectory]:
    """Play one task's episodes, and `count` their ends. The last counts as under way until its group is replaced."""
    changes = iter([-1] * (len(plan) - 1) + [0])
    return pool.run(plan, lambda _: count(next(changes)), stop)


@dataclass(frozen=True)
class _Started:
    number: int
    version: int
    """The adapter at its start, and so the oldest that it can sample from."""
    stop: threading.Event = field(default_factory=threading.Event)


class RolloutBuffer:
    def __init__(
        self,
        config: TrainConfig,
        env: Environment,
        pool: EpisodePool,
        backend: Backend,
        teacher: Teacher,
        state: RunState,
        progress: Progress,
        opening_turns: int | None,
    ) -> None:
        """With `opening_turns`, it cuts every episode short after so many."""
        self._config = config
        self._opening_turns = opening_turns
        self._env = env
        self._pool = pool
        self._backend = backend
        self._teacher = teacher
        self._progress = progress
        self._lag = backend.max_lag
        self._curriculum = Curriculum(env, config.seed, state)
        self.metrics: dict[str, Any] = {}
        """About the groups that were last taken."""
        self._groups = Workers(config.concurrency)
        self._scorers = Workers(config.concurrency, config.env_timeout)
        self._pending: dict[Future[RolloutGroup], _Started] = {}
        self._ended: queue.SimpleQueue[Future[RolloutGroup]] = queue.SimpleQueue()
        self._started = self._started_in_step = 0
        self._count_episodes: Callable[[int], None] = lambda change: None

    def take(self, step: int) -> list[RolloutGroup]:
        """Return a step's groups: as many as it takes for `groups` to have a signal, or until the spares run out."""
        began = time.perf_counter()
        stale = self._drop_older_than(step - 1 - self._lag)
        with (
            self._progress.activity("sampling groups", self._config.groups) as advance,
            self._backend.counting_episodes() as self._count_episodes,
        ):
            groups = self._wait_for_groups(step, advance)
        for group in groups:
            self._curriculum.record(group.trajectories[0].task, group.passed and not group.has_signal)
        trajectories = [trajectory for group in groups for trajectory in group.trajectories]
        require_usable(trajectories, self._progress)
        if not self._config.shorten:
            suggest_shortening(trajectories, self._progress)
        self.metrics = {"stale_groups": stale, "sampling_seconds": time.perf_counter() - began}
        if self._opening_turns:
            self.metrics["opening_turns"] = self._opening_turns
        if self._config.judge:
            report = sum((group.judge_report for group in groups), JudgeReport())
            self.metrics["judge"] = asdict(report) | {"problem": None}
        return groups

    def close(self) -> None:
        for started in self._pending.values():
            started.stop.set()
        self._groups.close()
        self._scorers.close()

    def _wait_for_groups(self, step: int, on_group: Callable[[], None]) -> list[RolloutGroup]:
        config = self._config
        most = config.groups + (config.groups if config.spare_groups is None else config.spare_groups)
        # With overlap, even the last step has a group to spare, so that a slow one does not hold it up.
        ahead = max(min(self._lag, config.steps - step) * config.groups, min(self._lag, 1))
        taken: dict[int, RolloutGroup] = {}
        useful = counted = self._started_in_step = 0
        while useful < config.groups:
            if (wanted := min(config.groups - useful, most - len(taken))) > 0:
                self._keep_under_way(wanted + ahead, step)
            elif len(self._pending) <= min(useful, 1):
                # Failures end soonest, and may use up the spares. So wait for those under way, but for one straggler.
                break
            self._count_episodes(counted - len(taken))
            counted = len(taken)
            if started := self._pending.pop(ended := self._ended.get(), None):
                taken[started.number] = group = ended.result()
                if self._is_useful(group):
                    useful += 1
                    on_group()
        self._keep_under_way(ahead if step < config.steps else 0, step)
        return [taken[number] for number in sorted(taken)]

    def _is_useful(self, group: RolloutGroup) -> bool:
        """Tell whether a group gives data. Under a teacher or turn credit, equal scores may."""
        if self._teacher.weight:
            return any(trajectory.is_trainable for trajectory in group.trajectories)
        return group.has_signal or (self._config.credit == "turn" and any(map(any, turn_advantages(group.rollouts))))

    def _drop_older_than(self, version: int) -> int:
        stale = [group for group, started in self._pending.items() if started.version < version]
        for group in stale:
            self._pending.pop(group).stop.set()
        return len(stale)

    def _keep_under_way(self, count: int, step: int) -> None:
        self._count_episodes(max(0, count - len(self._pending)) * self._config.group_size)
        while len(self._pending) < count:
            started = _Started(self._started, step - 1)
            group = self._groups.submit(partial(self._play, self._curriculum.draw(), self._started_in_step, started))
            self._pending[group] = started
            self._started, self._started_in_step = self._started + 1, self._started_in_step + 1
            group.add_done_callback(self._ended.put)

    def _play(self, task: str, place: int, started: _Started) -> RolloutGroup:
        config = self._config
        episodes = training_group(task, config.seed, started.version + 1, place, config.group_size)
        policy = self._backend.policy(config.temperature, config.max_tokens, lane=started.number)
        # Shortening goes outside, so that a teacher labels the very prompt that the student had.
        watched = with_shortening(self._teacher.watching(policy), config.shorten)
        plan = [(watched, replace(episode, max_turns=self._opening_turns)) for episode in episodes]
        trajectories = play_group(self._pool, plan, started.stop, lambda change: self._count_episodes(change))
        return score_group(started.number, trajectories, self._env, config, self._scorers, bool(self._opening_turns))
