"""An environment made of tasks, tools and reward functions."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import Any

from envhub.errors import InputError, did_you_mean
from envhub.sdk.awaiting import resolve
from envhub.sdk.env import Env, Step
from envhub.sdk.mcp_tools import McpServer, McpTool
from envhub.sdk.messages import Message, Messages, Observation, ToolCall, as_messages
from envhub.sdk.tasks import Task
from envhub.sdk.tools import Marking, Tool, ToolResult, failure, marking

MAX_CALLS_PER_MESSAGE = 64
_SCORER_PARAMETERS = ("task", "answer", "messages", "env")


class ToolEnv(Env):
    """The model calls tools until it replies with plain text or calls a `final` tool. Then the episode is scored.

    Reward and metric functions take any of `task`, `answer`, `messages` and `env`, by name. Each returns a number,
    which is named after the function, or a dict of named numbers.
    """

    system: str = ""
    tools: Sequence[Callable[..., Any] | McpServer] = ()
    """Plain functions and MCP servers. Methods marked with `@envhub.tool` are added, and can keep state on `self`."""
    rewards: Sequence[Callable[..., Any]] = ()
    metrics: Sequence[Callable[..., Any]] = ()
    max_turns = 10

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

    def close(self) -> None:
        episode, self._episode = self._episode, None
        if episode is not None:
            episode.close()

    def start(self, task: Task) -> Observation | Messages | Awaitable[Observation | Messages]:
        if task.prompt is None:
            raise InputError(f"Task {task.id!r} has no prompt. {type(self).__name__}.tasks() must give each one.")
        for name in ("tools", "rewards", "metrics"):
            if callable(getattr(self, name)) or isinstance(getattr(self, name), McpServer):
                raise InputError(f"{type(self).__name__}.{name} must be a list of functions, even for one.")
        if not self.rewards:
            raise InputError(f"{type(self).__name__} has no rewards. List at least one reward function.")
        for scorer in (*self.rewards, *self.metrics):
            _parameters(scorer)  # A mistake shows now, before any model time is spent.
        ToolEnv.close(self)
        episode = self._episode = ExitStack()
        resolve(self.setup(task))
        episode.callback(lambda: resolve(self.cleanup()))
        listed = (tool for one in self.tools for tool in _tools_of(one, episode))
        self._tools: dict[str, Tool | McpTool] = {}
        methods = (Tool(getattr(self, name), marked) for name, marked in _marked_methods(type(self)).items())  # type: ignore[arg-type]
        for tool in (*listed, *methods):
            if self._tools.setdefault(tool.schema.name, tool) is not tool:
                raise InputError(f"{type(self).__name__} has two tools named {tool.schema.name!r}.")
        self._counts = {"tool_calls": 0, "tool_errors": 0}
        system = (Message.system(self.system),) if self.system else ()
        schemas = tuple(tool.schema for tool in self._tools.values())
        return Observation(messages=(*system, *as_messages(task.prompt)), tools=schemas)

    def respond(self, message: Message) -> Step | Awaitable[Step]:
        if not hasattr(self, "_tools"):
            raise InputError(f"{type(self).__name__}.start must call super().start(task), which sets up the tools.")
        if not message.tool_calls:
            return self._finish(message.text, [])
        results = []
        # In order, not at once: tools that share state must replay.
        for index, call in enumerate(message.tool_calls):
            result = self._run(call, index)
            self._counts["tool_calls"] += 1
            self._counts["tool_errors"] += result.failed
            results.append(Message.tool(result.text, call.id))
            if not result.failed and self._tools[call.name].final:
                return self._finish(result.value, results)
        return Step(results, metrics=self._counts)

    def _run(self, call: ToolCall, index: int) -> ToolResult:
        if index >= MAX_CALLS_PER_MESSAGE:
            return failure(f"a message may hold at most {MAX_CALLS_PER_MESSAGE} tool calls.")
        if not call.name:
            return failure("this tool call could not be read. It needs a tool's name, and valid JSON arguments.")
        if call.name not in self._tools:
            return failure(f"there is no tool {call.name[:80]!r}. The tools are: {', '.join(self._tools) or 'none'}.")
        return self._tools[call.name].call(call.arguments)

    def _finish(self, answer: Any, results: list[Message]) -> Step:
        facts = {"task": self.task, "answer": answer, "messages": (*self.observation.messages, *results), "env": self}
        metrics = {**self._counts, **_score(self.metrics, facts)}
        return Step(results, rewards=_score(self.rewards, facts), metrics=metrics, done=True)


def _tools_of(source: Callable[..., Any] | McpServer, episode: ExitStack) -> Sequence[Tool | McpTool]:
    return source.tools(episode) if isinstance(source, McpServer) else [Tool(source)]


def _score(scorers: Sequence[Callable[..., Any]], facts: dict[str, Any]) -> dict[str, Any]:
    scores: dict[str, Any] = {}
    for scorer in scorers:
        value = resolve(scorer(**{name: facts[name] for name in _parameters(scorer)}))
        for name, score in (value if isinstance(value, Mapping) else {_name(scorer): value}).items():
            unique, copies = name, 1
            while unique in scores:  # Two lambdas share a name, and neither part may be lost.
                copies += 1
                unique = f"{name}_{copies}"
            scores[unique] = score
    return scores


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


@lru_cache(maxsize=256)
def _marked_methods(kind: type) -> dict[str, Marking]:
    """An override keeps its base's marking."""
    members = (member for base in reversed(kind.__mro__) for member in vars(base).items())
    return {name: marked for name, value in members if (marked := marking(value))}
