"""An agent's episodes: recording them, gathering them into groups, and having a judge score them."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Iterable
from contextvars import ContextVar, Token
from dataclasses import dataclass, field, replace
from typing import Any, Self
from urllib.parse import quote

from envhub.client.connection import Connection
from envhub.errors import EnvhubError, InputError, describe
from envhub.llm.protocols import previous_response, request_type
from envhub.parts.ranking import JudgeReport, RankingJudge
from envhub.progress import episode_counter
from envhub.sdk.messages import AS_RECORDED, Message, Observation
from envhub.sdk.trajectory import Call
from envhub.terminal import counted

COMPLETIONS_HEADER = "x-envhub-completions"
_JUDGED_AT_ONCE = 16

_recording: ContextVar["Trajectory | None"] = ContextVar("envhub_trajectory", default=None)
log = logging.getLogger(__name__)


@dataclass
class Trajectory:
    """One episode. Inside `with`, it collects every completion that a model's own clients make in this task."""

    completions: list[str] = field(default_factory=list)
    reward: float | None = None
    calls: list[Call] = field(default_factory=list, repr=False)
    """The messages, for a judge."""
    model: str = ""
    """From `TrainableModel.trajectory()`: the model's name for this episode, which any client can ask for."""
    _tokens: list[Token["Trajectory | None"]] = field(default_factory=list, init=False, repr=False, compare=False)

    def __enter__(self) -> Self:
        self._tokens.append(_recording.set(self))
        return self

    def __exit__(self, *exception: object) -> None:
        _recording.reset(self._tokens.pop())


class Group(list[Trajectory]):
    """Episodes of one task, which training compares with each other."""

    def __init__(self, trajectories: Iterable[Trajectory] = (), failures: Iterable[Exception] = ()) -> None:
        super().__init__(trajectories)
        self.failures = list(failures)


async def record(server: Connection, response: Any) -> None:
    """A hook on a client's responses. With `n`, only the caller knows which choice it will use."""
    trajectory, names = _recording.get(), response.headers.get(COMPLETIONS_HEADER, "").split()
    if trajectory is None or len(names) != 1 or (kind := request_type(response.request.url.path)) is None:
        return
    await response.aread()  # A stream too, so that the trajectory is whole however much of it the agent reads.
    request, history = kind.model_validate_json(response.request.content), []
    if (reply := request.read_reply(response.text)) is None:
        return
    if previous := previous_response(request):
        history = _messages(await server.json("GET", f"/responses/{quote(previous, safe='')}/messages"))
    trajectory.completions += names
    trajectory.calls.append(Call(request.chat(history).observation(), reply))


async def collect(server: Connection, trajectory: Trajectory) -> None:
    """Fetch the completions that were asked of `trajectory.model`."""
    name, _, tag = trajectory.model.rpartition("+")
    messages: list[Message] = []
    for call in (await server.json("GET", f"/models/{quote(name, safe='')}/trajectories/{tag}"))["calls"]:
        messages = messages[: call["kept"]] + _messages(call)
        trajectory.completions.append(call["completion_id"])
        trajectory.calls.append(Call(Observation(messages=tuple(messages[:-1])), messages[-1]))


def _messages(answer: dict[str, Any]) -> list[Message]:
    return [Message.model_validate(message, context=AS_RECORDED) for message in answer["messages"]]


async def gather(
    groups: Iterable[Iterable[Awaitable[Trajectory]]],
    *,
    max_failures: float = 0,
    concurrency: int = 256,
    progress: bool = True,
) -> list[Group]:
    """Run every group's episodes at once. One that raises is left out, and kept in its group's `failures`.

    Args:
        groups: For each task, its episodes as coroutines.
        max_failures: A count, or a share under 1. Past it, the rest are cancelled and this raises.
        concurrency: Episodes under way at once.
        progress: Whether to show a bar on stderr.
    """
    listed = [list(group) for group in groups]
    total, failed, slots = sum(map(len, listed)), 0, asyncio.Semaphore(concurrency)
    allowed = max_failures * total if max_failures < 1 else max_failures

    async def run(episode: Awaitable[Trajectory]) -> Trajectory | Exception:
        nonlocal failed
        try:
            async with slots:
                result = await episode
        except Exception as error:
            if (failed := failed + 1) > allowed:
                raise EnvhubError(
                    f"{failed} of {counted(total, 'episode')} failed. The last: {describe(error)}"
                ) from error
            return error
        finally:
            advance()
        if not isinstance(result, Trajectory):
            raise InputError(f"An episode must return its Trajectory, not {type(result).__name__}.")
        return result

    with episode_counter("gathering", 0, total, progress) as advance:
        tasks = [[asyncio.ensure_future(run(episode)) for episode in group] for group in listed]
        every = [task for group in tasks for task in group]
        try:
            await asyncio.gather(*every)
        finally:
            for task in every:
                task.cancel()
            await asyncio.gather(*every, return_exceptions=True)
            for episode in (one for group in listed for one in group if inspect.iscoroutine(one)):
                episode.close()
    results = [[task.result() for task in group] for group in tasks]
    if failed:
        log.warning("%d of %s failed, and will be left out.", failed, counted(total, "episode"))
    return [
        Group(
            (one for one in group if isinstance(one, Trajectory)), (one for one in group if isinstance(one, Exception))
        )
        for group in results
    ]


async def rank(
    judge: RankingJudge, groups: Iterable[Iterable[Trajectory]], weight: float = 1.0
) -> tuple[list[Group], JudgeReport]:
    """Copies of the groups whose rewards are `weight` of the judge's score and the rest of their own.

    A group that the judge fails to rank is left out, and counted in the report. So is one with a single episode.
    """
    slots = asyncio.Semaphore(_JUDGED_AT_ONCE)

    async def ranked(group: list[Trajectory]) -> tuple[Group, JudgeReport]:
        if not all(one.calls for one in group):
            raise InputError("A judge needs the messages. Record each episode inside `with Trajectory()`.")
        if weight < 1 and any(one.reward is None for one in group):
            raise InputError("With a weight under 1, every trajectory needs a reward of its own.")
        if len(group) < 2:
            return Group(), JudgeReport(groups=1, dropped=1, problem="A group has fewer than two episodes.")
        async with slots:
            scores, report = await asyncio.to_thread(judge.blend, group, [one.reward or 0.0 for one in group], weight)
        return Group(replace(one, reward=score) for one, score in zip(group, scores or (), strict=False)), report

    if not 0 < weight <= 1:
        raise InputError("The judge's weight is above 0, and at most 1.")
    results = await asyncio.gather(*(ranked(list(group)) for group in groups))
    return [group for group, _ in results if group], sum((report for _, report in results), JudgeReport())
