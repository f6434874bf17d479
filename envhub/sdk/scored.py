"""What ToolEnv and AgentEnv share: an episode's set-up, and functions that score its end."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from envhub.errors import InputError, did_you_mean
from envhub.sdk.awaiting import resolve
from envhub.sdk.env import Env, Step
from envhub.sdk.explanation import Explained, Explanation, as_explanation, joined
from envhub.sdk.messages import Message
from envhub.sdk.tasks import Task

_SCORER_PARAMETERS = ("task", "answer", "messages", "env")


class Measured(Explained):
    """A reward's named parts, with the metrics that it found on the way."""

    def __init__(self, parts: Mapping[str, Any], explanation: str | Explanation, metrics: Mapping[str, float]) -> None:
        super().__init__(parts, explanation)
        self.metrics = metrics


class ScoredEnv(Env):
    """Reward and metric functions take any of `task`, `answer`, `messages` and `env`, by name. Each returns a number,
    which is named after the function, or a dict of named numbers, which may be `Explained`.
    """

    rewards: Sequence[Callable[..., Any]] = []
    metrics: Sequence[Callable[..., Any]] = ()

    _episode: ExitStack | None = None

    def __init_subclass__(cls) -> None:
        """Ready-made rewards know their range. Beside them, any other counts as 0 to 1."""
        listed = vars(cls).get("rewards")
        if isinstance(listed, Sequence) and any(isinstance(getattr(one, "bounds", None), tuple) for one in listed):
            ends = zip(*(getattr(one, "bounds", (0.0, 1.0)) for one in listed), strict=True)
            for name, values in zip(("min_reward", "max_reward"), ends, strict=True):
                setattr(cls, name, vars(cls).get(name, sum(values)))

    def setup(self, task: Task) -> Awaitable[None] | None:
        """Make the episode's state, on `self`."""
        return None

    def cleanup(self) -> Awaitable[None] | None:
        """Undo `setup`. It runs once for each that succeeded: at the next `reset`, or at `close`."""
        return None

    def cut_short(self, reason: str) -> Step | Awaitable[Step]:
        step = resolve(super().cut_short(reason))
        return replace(step, explanation=self._with_answer(as_explanation(step.explanation)))

    def close(self) -> None:
        episode, self._episode = self._episode, None
        if episode is not None:
            episode.close()

    def _begin(self, task: Task) -> ExitStack:
        """Returns what is undone at the episode's end."""
        for name in ("rewards", "metrics"):
            if callable(getattr(self, name)):
                raise InputError(f"{type(self).__name__}.{name} must be a list of functions, even for one.")
        if self.rewards is ScoredEnv.rewards:
            raise InputError(
                f"{type(self).__name__} has no rewards. List a reward function. For --judge alone, set rewards = []."
            )
        for scorer in (*self.rewards, *self.metrics):
            _parameters(scorer)  # A mistake shows now, before any model time is spent.
        ScoredEnv.close(self)
        episode = self._episode = ExitStack()
        resolve(self.setup(task))
        episode.callback(lambda: resolve(self.cleanup()))
        return episode

    def _finish(self, answer: Any, added: Sequence[Message], counts: Mapping[str, float]) -> Step:
        facts = {"task": self.task, "answer": answer, "messages": (*self.observation.messages, *added), "env": self}
        metrics, _, _ = _score(self.metrics, facts)
        rewards, explanation, found = _score(self.rewards, facts)
        explanation = self._with_answer(explanation)
        return Step(added, rewards=rewards, metrics={**counts, **found, **metrics}, done=True, explanation=explanation)

    def _with_answer(self, explanation: Explanation | None) -> Explanation | None:
        """Take the task's `answer` for the expected one, if no reward named any."""
        answer = getattr(self.task, "answer", None)
        if answer is None or (explanation and explanation.expected is not None):
            return explanation
        return replace(explanation or Explanation(), expected=answer)


def _score(
    scorers: Sequence[Callable[..., Any]], facts: dict[str, Any]
) -> tuple[dict[str, Any], Explanation | None, dict[str, float]]:
    """Return the named scores, their explanation, and the metrics of those that are `Measured`."""
    scores: dict[str, Any] = {}
    found: dict[str, float] = {}
    explanations = []
    for scorer in scorers:
        value = resolve(scorer(**{name: facts[name] for name in _parameters(scorer)}))
        if isinstance(value, Explained):
            explanations.append(value.explanation)
        if isinstance(value, Measured):
            found.update(value.metrics)
        for name, score in (value if isinstance(value, Mapping) else {_name(scorer): value}).items():
            unique, copies = name, 1
            while unique in scores:  # Two lambdas share a name, and neither part may be lost.
                copies += 1
                unique = f"{name}_{copies}"
            scores[unique] = score
    return scores, joined(explanations), found


def _name(scorer: Any) -> str:
    name: str = getattr(getattr(scorer, "func", scorer), "__name__", type(scorer).__name__)
    return "score" if name == "<lambda>" else name


def _parameters(scorer: Callable[..., Any]) -> list[str]:
    if inspect.isclass(scorer):
        raise InputError(f"{scorer.__name__} is a class. List an instance of it, as in {scorer.__name__}().")
    wanted = []
    for name, parameter in inspect.signature(scorer).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            return list(_SCORER_PARAMETERS)
        if name in _SCORER_PARAMETERS:
            wanted.append(name)
        elif name == "self":
            raise InputError(f"{_name(scorer)} is listed as a plain function. Name its parameter `env`, not `self`.")
        elif parameter.default is parameter.empty:
            hint = did_you_mean(name, _SCORER_PARAMETERS)
            raise InputError(f"{_name(scorer)} asks for {name!r}, but may take only task, answer, messages, env.{hint}")
    return wanted
