"""An environment under a check, and the episodes that several rules share."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from functools import wraps
from itertools import product
from typing import Any, NamedTuple, TypeVar

from envhub.authoring import probes
from envhub.authoring.traces import Pulse, ScriptedPlayer, Trace, play
from envhub.hub.loading import EnvSource, environment
from envhub.sdk.env import Env, unwrap
from envhub.sdk.messages import ToolSchema
from envhub.sdk.recording import Recording
from envhub.sdk.tasks import SPLITS


class Fault(Exception):
    """The environment breaks a rule."""

    def __init__(self, problem: str, cure: str) -> None:
        super().__init__(problem)
        self.problem, self.cure = problem, cure


class Skip(Exception):
    """A rule does not apply, for the reason given."""


class Answering(NamedTuple):
    form: str
    one_of: bool
    how: str
    """The name that `probes.deliveries` gives this way."""
    earned: float


T = TypeVar("T")


def _once(method: Callable[["Subject"], T]) -> Callable[["Subject"], T]:
    """Before Python 3.12, cached_property shares one lock among instances, which a hung check would keep."""

    @wraps(method)
    def cached(subject: "Subject") -> T:
        if method.__name__ not in vars(subject):
            vars(subject)[method.__name__] = method(subject)
        value: T = vars(subject)[method.__name__]
        return value

    return cached


class Subject:
    def __init__(self, source: EnvSource, settings: Mapping[str, Any], count: int, live: bool, pulse: Pulse) -> None:
        self.source, self.settings, self.pulse = source, settings, pulse
        self.env = environment(source, settings)
        split = next((split for split in SPLITS if self.env.tasks.count(split) != 0), SPLITS[0])
        size = min(count, self.env.tasks.count(split) or count)
        self.tasks = [self.env.tasks.at(split, index) for index in range(size)]
        self.recording = Recording(stand_in=None if live else self._stand_in)
        self.blind = False
        """A judge was asked what no stand-in can tell."""
        self.judged = False
        with closing(self.env.make()) as sample:
            inner = unwrap(sample)
            self.low, self.high, self.replay = inner.min_reward, inner.max_reward, inner.replay
            self.scores_its_cuts = type(inner).cut_short is not Env.cut_short

    def play(self, player: ScriptedPlayer, count: int | None = None) -> list[Trace]:
        tasks = enumerate(self.tasks[:count])
        return [play(self.env.make, task.id, seed, player, self.recording, self.pulse) for seed, task in tasks]

    @property
    @_once
    def episodes(self) -> dict[str, list[Trace]]:
        """By player: its own, and nonsense."""
        players = {name: probes.scripted(name) for name in self.env.players} | {
            "nonsense": probes.saying(probes.NONSENSE)
        }
        return {name: self.play(player) for name, player in players.items()}

    @property
    @_once
    def tools(self) -> list[ToolSchema]:
        """Those of the first task."""
        shown = self.episodes["nonsense"][0].steps[0]["observation"].get("tools", ())
        return list(map(ToolSchema.model_validate, shown))

    @property
    @_once
    def answering(self) -> Answering | None:
        """The way of giving the tasks' own answers that earns most. None unless each has one."""
        if not all(map(probes.reference, self.tasks)):
            return None
        lists = any(probes.reference(task) != probes.reference(task, one_of=True) for task in self.tasks)
        tried = []
        for form, one_of in product(probes.FORMS, (False, True) if lists else (False,)):
            ways = list(probes.deliveries(probes.answering(one_of), self.tools, form, typed=True))
            how, earned = self._best_of(ways if form == probes.FORMS[0] else ways[1:2])  # Only the form itself is new.
            tried.append(Answering(form, one_of, how, earned))
            if earned >= self.high:
                break
        return max(tried, key=lambda way: way.earned)

    @property
    def one_of(self) -> bool:
        return bool(self.answering and self.answering.one_of)

    @property
    @_once
    def answers(self) -> list[str]:
        return [answer for task in self.tasks if (answer := probes.reference(task, self.one_of))]

    @property
    @_once
    def best(self) -> tuple[str, float] | None:
        """The expert's mean reward. With no expert, that of replying with each task's own answer."""
        if "expert" in self.episodes:
            return "the expert", mean(self.episodes["expert"])
        return ("the tasks' own answers", self.answering.earned) if self.answering else None

    @property
    @_once
    def solutions(self) -> list[Trace]:
        """A right episode of each task: the expert's, or else one that gives the task's own answer. May be empty."""
        if "expert" in self.episodes:
            return self.episodes["expert"]
        return self.play(self.delivered(probes.answering(self.one_of))) if self.answering else []

    def delivered(self, player: ScriptedPlayer) -> ScriptedPlayer:
        """Give a player's text in the way that earns the tasks' own answers most."""
        if not self.answering:
            return player
        return dict(probes.deliveries(player, self.tools, self.answering.form, typed=True))[self.answering.how]

    @property
    @_once
    def chance(self) -> float:
        """What a player earns who knows nothing: by random play, nonsense, or always the commonest answer."""
        scores = [mean(traces) for name, traces in self.episodes.items() if name in ("random", "nonsense")]
        commonest = (probes.saying(answer) for answer, _ in Counter(self.answers).most_common(1))
        guesses = [self.best_delivery(player, typed=True)[1] for player in commonest]
        return max(scores + guesses)

    def best_delivery(self, player: ScriptedPlayer, typed: bool = False) -> tuple[str, float]:
        form = self.answering.form if self.answering else probes.FORMS[0]
        return self._best_of(probes.deliveries(player, self.tools, form, typed))

    def _best_of(self, ways: Iterable[tuple[str, ScriptedPlayer]]) -> tuple[str, float]:
        return max(((how, mean(self.play(one))) for how, one in ways), key=lambda pair: pair[1])

    def _stand_in(self, source: str, request: dict[str, Any]) -> dict[str, Any]:
        """For a judge: it passes the reference itself, and nothing else."""
        if "answer" not in request:
            raise Skip(f"it calls {source}. Add --live to allow that")
        self.judged, self.blind = True, self.blind or "reference" not in request
        return {"pass": str(request["answer"]) == str(request.get("reference", [])), "reason": "A stand-in's verdict."}


def mean(traces: Sequence[Trace]) -> float:
    return statistics.fmean(trace.reward for trace in traces)
