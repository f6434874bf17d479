"""On-policy distillation: a teacher that scores the student's own tokens, which gives a reverse KL for each."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from envhub.evaluation.players import ResolvedPlayer
from envhub.sdk.trajectory import Tokens
from envhub_trainer.config import TrainConfig
from envhub_trainer.learning.datum import Datum
from envhub_trainer.rl.groups import RolloutGroup, tokens_of
from envhub_trainer.rl.teachers.teacher import Teacher
from envhub_trainer.run.run import Run


class ModelTeacher(Teacher):
    """A local model with the student's tokenizer. It reads the student's own tokens, and writes nothing."""

    _logprobs: Callable[[Sequence[Tokens]], list[float]]

    def __init__(self, run: Run[TrainConfig], resolved: ResolvedPlayer) -> None:
        from envhub_trainer.backends.teacher_model import require_same_tokens

        super().__init__(run.config.teacher_weight)
        self._run, self._adapter, player = run, resolved.adapter, resolved.player
        self._model = player.base or player.name
        self.facts = {"teacher": player.name}  # It names the very checkpoint or folder, for a run that resumes.
        # A student that is chosen only when the run starts is compared then. The teacher can be found now.
        require_same_tokens(self._model, run.config.model or self._model)

    @contextmanager
    def start(self) -> Iterator[None]:
        from envhub_trainer.backends.teacher_model import load_teacher

        self._logprobs = load_teacher(self._model, self._adapter, self._run.local_backend, self._run.context)
        try:
            yield
        finally:
            del self._logprobs

    def teach(self, groups: Sequence[RolloutGroup], data: Sequence[Datum]) -> list[Datum]:
        episodes = [tokens_of(episode) for group in groups for episode in group.trajectories if episode.is_trainable]
        calls = [call for episode in episodes for call in episode]
        divergences = reverse_kl(calls, self._logprobs(calls))
        self.metrics = {"teacher_kl": statistics.fmean(divergences)}
        return distilled(episodes, divergences, data, self.weight)


def reverse_kl(calls: Sequence[Tokens], teacher_logprobs: Sequence[float]) -> list[float]:
    """Estimate KL(student || teacher) at each sampled token: the student's log-probability less the teacher's."""
    sampled = (logprob for call in calls for logprob in call.logprobs)
    return [own - theirs for own, theirs in zip(sampled, teacher_logprobs, strict=True)]


def distilled(
    episodes: Sequence[Sequence[Tokens]], divergences: Sequence[float], data: Sequence[Datum], weight: float
) -> list[Datum]:
    """Give each token of the episodes (1 - weight) x its advantage in `data`, if it has one, less weight x its KL."""
    from_rewards: dict[tuple[int, int], float] = defaultdict(float)
    for datum in data:
        for token, advantage in zip(_tokens(datum.calls), datum.advantages, strict=True):
            from_rewards[token] += advantage
    divergence = iter(divergences)
    return [
        Datum(calls, [(1 - weight) * from_rewards[token] - weight * next(divergence) for token in _tokens(calls)])
        for calls in episodes
    ]


def _tokens(calls: Sequence[Tokens]) -> list[tuple[int, int]]:
    """Name each sampled token by its call and its place there."""
    return [(id(call), place) for call in calls for place in range(len(call.sampled))]
