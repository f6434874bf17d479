"""One client's instance of the environment, with the protocol's messages in and out."""

import logging
from collections.abc import Callable
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from pydantic import ValidationError
from pydantic_core import to_json

from envhub.errors import InputError, describe
from envhub.hosting import protocol
from envhub.hosting.protocol import ProtocolError, error_message
from envhub.hub.isolation.wire import TRAJECTORIES
from envhub.hub.loading import Environment
from envhub.rollout.policy import scripted_reply
from envhub.sdk.awaiting import resolve
from envhub.sdk.env import cut, is_running, unwrap
from envhub.sdk.messages import Observation, as_action, as_message, as_observation
from envhub.validation import validate

log = logging.getLogger(__name__)

_Data = dict[str, Any]


class _EnvironmentFailed(Exception):
    """The environment's own code raised, whatever the exception's class."""


class Session:
    """All its calls come from one thread, as an episode's do in the runner."""

    def __init__(self, source: Environment, stamp: str) -> None:
        self._source, self._stamp = source, stamp
        self._env: gymnasium.Env[Any, Any] | None = None
        self._state, self._failed = protocol.State(), False
        self._handlers: dict[str, Callable[[_Data], tuple[str, Any]]] = {
            "reset": self._reset,
            "step": self._step,
            "state": lambda _: ("state", self._state),
            "envhub.cut": self._cut,
            "envhub.player": self._player,
            "envhub.score_group": self._score_group,
        }

    def answer(self, raw: str | bytes) -> bytes | None:
        """Return the reply as JSON, or None if the client is closing."""
        try:
            request = protocol.read_request(raw)
            if request.type == "close":
                return None
            if request.type not in self._handlers:
                text = f"Unknown message type {request.type[:80]!r}. Send reset, step, state or close."
                raise ProtocolError(text, "UNKNOWN_TYPE")
            kind, data = self._handlers[request.type](request.data)
            return to_json({"type": kind, "data": data}, fallback=lambda one: getattr(one, "tolist", one.__str__)())
        except InputError as error:
            return to_json(error_message(getattr(error, "code", "VALIDATION_ERROR"), str(error)))
        except _EnvironmentFailed as error:
            return to_json(error_message("EXECUTION_ERROR", str(error)))

    def close(self) -> None:
        env, self._env = self._env, None
        if env is not None:
            env.close()

    def _reset(self, data: _Data) -> tuple[str, Any]:
        asked = validate(protocol.Reset, data, "Bad reset")
        if asked.task is not None:
            self._source.tasks.get(asked.task)
        if self._env is None:
            self._env = self._guarded(self._source.make)
        env, options = self._env, asked.model_dump(include={"task", "split"}, exclude_none=True)
        observation, info = self._guarded(lambda: env.reset(seed=asked.seed, options=options))
        self._failed = False
        where = {key: info.get(key) for key in ("task", "split", "seed")}
        self._state = protocol.State(episode_id=asked.episode_id or f"{where['task']}/{where['seed']}", **where)
        return self._observed(observation, None, False, info | {"stamp": self._stamp})

    def _step(self, data: _Data) -> tuple[str, Any]:
        if data.get("type") == "list_tools":
            return self._list_tools()
        asked: protocol.Reply | protocol.CallTool
        if data.get("type") == "call_tool":
            asked = validate(protocol.CallTool, data, "Bad action")
        else:
            asked = validate(protocol.Reply, data, "Bad action")
        env = self._playing()
        action = as_action(asked.action(), len(unwrap(env).observation.messages))
        kind, answer = self._after(self._guarded(lambda: env.step(action)))
        if isinstance(asked, protocol.CallTool):
            said = (one.text for one in unwrap(env).observation.messages if one.tool_call_id == action.tool_calls[0].id)
            answer["observation"] |= {"tool_name": asked.tool_name, "result": next(said, None), "error": None}
        return kind, answer

    def _list_tools(self) -> tuple[str, Any]:
        if self._state.task is None:
            raise InputError("An episode's tools are known once it starts. Send reset first.")
        tools = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
            for tool in unwrap(self._playing()).observation.tools
        ]
        return "observation", {"observation": {"tools": tools}, "reward": None, "done": False}

    def _cut(self, data: _Data) -> tuple[str, Any]:
        reason, env = validate(protocol.Cut, data, "Bad cut").reason, self._playing()
        return self._after(self._guarded(lambda: cut(env, reason)))

    def _player(self, data: _Data) -> tuple[str, Any]:
        asked, env, bits = validate(protocol.Player, data, "Bad player"), self._playing(), np.random.PCG64()
        if asked.name not in self._source.players:
            raise InputError(f"{self._source.name} has no player {asked.name[:80]!r}.")
        try:
            bits.state = asked.state  # type: ignore[assignment]
        except (LookupError, TypeError, ValueError, OverflowError):
            raise InputError("A hosted player draws from a PCG64 generator, as default_rng makes.") from None
        rng = np.random.Generator(bits)
        reply = self._guarded(lambda: as_message(scripted_reply(unwrap(env), asked.name, rng), "assistant"))
        return "envhub.player", {"message": reply, "state": bits.state}

    def _score_group(self, data: _Data) -> tuple[str, Any]:
        try:
            group, env = TRAJECTORIES.validate_python(data.get("trajectories")), unwrap(self._playing())
        except ValidationError:
            raise InputError("`trajectories` must be a list of envhub's trajectories.") from None
        scores = self._guarded(lambda: [float(score) for score in resolve(env.score_group(group))])
        return "envhub.score_group", {"scores": scores}

    def _playing(self) -> gymnasium.Env[Any, Any]:
        if self._env is None or self._failed or not is_running(self._env):
            raise InputError("No episode is under way. Send reset first.")
        return self._env

    def _guarded(self, run: Callable[[], Any]) -> Any:
        try:
            return run()
        except (Exception, SystemExit) as error:
            self._failed = True  # It may have stopped halfway, so its episode cannot go on.
            log.warning("An episode of %s failed. %s", self._source.name, describe(error))
            log.debug("It was raised here", exc_info=True)
            raise _EnvironmentFailed(describe(error)) from error

    def _after(self, transition: tuple[Any, SupportsFloat, bool, bool, _Data]) -> tuple[str, Any]:
        observation, reward, terminated, truncated, info = transition
        self._state.step_count += 1
        return self._observed(observation, float(reward), terminated or truncated, info | {"terminated": terminated})

    def _observed(self, observation: Observation, reward: float | None, done: bool, info: _Data) -> tuple[str, Any]:
        assert self._env is not None
        seen = as_observation(observation).model_dump(mode="json", exclude_defaults=True, exclude={"messages"})
        # In OpenAI's form, so that a client can hand them to its model as they are.
        seen["messages"] = [
            message.to_openai() | ({"reasoning": message.reasoning} if message.reasoning else {})
            for message in as_observation(observation).messages
        ]
        if "tools" in seen:
            seen["tools"] = [tool.to_openai() for tool in as_observation(observation).tools]
        # The explanation holds the right answer, so it stays out of the observation, which a model may be shown.
        metadata = info | {"max_turns": unwrap(self._env).max_turns}
        return "observation", {"observation": seen, "reward": reward, "done": done, "metadata": metadata}
