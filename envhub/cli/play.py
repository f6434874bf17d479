"""The `play` command: a person in the model's seat."""

import secrets
import shlex
import sys
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from envhub.cli.options import EnvName, EnvSettings, EnvTimeoutOption, assignments
from envhub.cli.output import say
from envhub.errors import InputError

if TYPE_CHECKING:
    from envhub.rollout.workers import TimedThread
    from envhub.sdk.env import Env
    from envhub.sdk.messages import Message, Observation, ToolSchema


def play(
    env: EnvName,
    env_settings: EnvSettings = None,
    split: Annotated[str | None, Option(help="train, which is the default, val or test.")] = None,
    task: Annotated[str | None, Option(help="A task's id.")] = None,
    seed: Annotated[int | None, Option(min=0, metavar="N", help="By default, a new one.")] = None,
    env_timeout: EnvTimeoutOption = 600.0,
) -> None:
    """Play one episode yourself."""
    from envhub.evaluation.settings import EvalSettings
    from envhub.hub.loading import load, make
    from envhub.rollout.workers import Hung, TimedThread
    from envhub.validation import validate

    validate(EvalSettings, {"env_timeout": env_timeout}, "Settings")
    seed = secrets.randbelow(10**6) if seed is None else seed
    settings = assignments(env_settings, "--set")
    load(env)  # A first use may install packages, which is no hang.
    with closing(TimedThread(env_timeout)) as thread:
        game = thread.call(partial(make, env, **settings))
        try:
            _play_episode(game, thread, seed, {"task": task} | ({"split": split} if split else {}))
        finally:
            with suppress(Hung):
                thread.call(game.close)


def _play_episode(game: "Env", thread: "TimedThread", seed: int, options: dict[str, Any]) -> None:
    from envhub.rollout.policy import players

    seen, info = thread.call(partial(game.reset, seed=seed, options=options))
    hints = [*(["/TOOL key=value"] if seen.tools else []), *(f"/{name}" for name in players(game)), "/quit"]
    say(f"Task {info['task']}, seed {seed}. Type a reply, or {', '.join(hints)}. A line that ends in \\ goes on.")
    _show(seen, None)
    total, metrics = 0.0, dict[str, float]()
    while (reply := _next_reply(game, thread, seen)) is not None:
        after, reward, terminated, truncated, info = thread.call(partial(game.step, reply))
        _show(after, seen)
        seen, total, metrics = after, total + reward, metrics | info["metrics"]
        if any(info["rewards"].values()):
            say(f"\nReward: {_figures(info['rewards'])}")
        if terminated or truncated:
            ending = f"Out of {info.get('truncated', 'turns')}" if truncated else "Finished"
            say(f"\n{ending}. Total reward: {total:g}" + (f"\nMetrics: {_figures(metrics)}" if metrics else ""))
            return
    say("\nStopped before the end.")


def _figures(values: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:g}" for name, value in values.items())


def _show(now: "Observation", before: "Observation | None") -> None:
    from envhub.sdk.trajectory import shared_length

    if now.tools and (before is None or now.tools != before.tools):
        say("\n[tools]\n" + "\n".join(map(_usage, now.tools)))
    for message in now.messages[shared_length(before.messages, now.messages) if before else 0 :]:
        if before is None or message.role != "assistant":
            say(f"\n[{message.role}]\n{_written(message)}")


def _usage(tool: "ToolSchema") -> str:
    required = tool.parameters.get("required", ())
    names = (f"{name}=" if name in required else f"[{name}=]" for name in tool.parameters.get("properties", ()))
    return f"/{' '.join([tool.name, *names])}\n    {' '.join(tool.description.split())}".rstrip()


def _written(message: "Message") -> str:
    return "\n".join(filter(None, [message.text, *(f"/{call.name} {call.arguments}" for call in message.tool_calls)]))


def _next_reply(game: "Env", thread: "TimedThread", seen: "Observation") -> "Message | None":
    from envhub.sdk.messages import Message

    while (line := _typed()) is not None and line.strip() != "/quit":
        if not line.startswith("/") or line.startswith("//"):
            return Message.assistant(line.removeprefix("/"))
        try:
            return thread.call(partial(_command, game, seen, *line[1:].partition(" ")[::2]))
        except ValueError as error:
            say(f"{error}")
    return None


def _typed() -> str | None:
    try:
        line = input("\n> ")
    except EOFError:
        return None
    if not sys.stdin.isatty():
        say(line)
    line = line.removeprefix("\ufeff").removesuffix("\r")
    return f"{line[:-1]}\n{_typed() or ''}" if line.endswith("\\") else line


def _command(game: "Env", seen: "Observation", name: str, rest: str) -> "Message":
    import numpy as np

    from envhub.rollout.policy import players, scripted_reply
    from envhub.sdk.messages import Message, ToolCall, as_message

    tool = next((tool for tool in seen.tools if tool.name == name), None)
    if tool is None and name in players(game):
        reply = as_message(scripted_reply(game, name, np.random.default_rng()), "assistant")
        say(_written(reply))
        return reply
    if tool is None:
        raise InputError(f"There is no /{name}. To reply with a leading slash, type two.")
    if rest.lstrip().startswith("{"):
        return Message.assistant(tool_calls=[ToolCall(name, rest)])
    words = shlex.split(rest)
    arguments: dict[str, Any] = assignments(words, f"/{name}")
    for key, _, text in (word.partition("=") for word in words):
        if tool.parameters.get("properties", {}).get(key, {}).get("type") == "string":
            arguments[key] = text
    return Message.assistant(tool_calls=[ToolCall(name, arguments)])
