"""What passes between envhub and a worker: lines of JSON, since the two may have different pydantics and numpys."""

import json
import traceback
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from pydantic import TypeAdapter

from envhub.errors import ContextOverflow, EnvhubError, InfrastructureError, InputError, Refused, redact
from envhub.sdk.messages import Message, Observation
from envhub.sdk.trajectory import Trajectory, shared_length

MAX_LINE_BYTES = 1 << 30
TRAJECTORIES = TypeAdapter(list[Trajectory])
_KNOWN_ERRORS: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (
        *(Refused, ContextOverflow, InfrastructureError, InputError, EnvhubError, gymnasium.error.ResetNeeded),
        *(NotImplementedError, AttributeError, TypeError, ValueError, LookupError, OSError, RuntimeError),
    )
}


class WorkerTraceback(Exception):
    """Where an exception was raised in the worker. `--debug` shows it."""


def encode(message: Mapping[str, Any]) -> bytes:
    line = json.dumps(message, default=_plain, separators=(",", ":")).encode() + b"\n"
    if len(line) > MAX_LINE_BYTES:
        raise EnvhubError(f"An isolated environment can send or take at most {MAX_LINE_BYTES:,} bytes at once.")
    return line


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"A {type(value).__name__} cannot pass to or from an isolated environment. Only JSON can.")


def dump_error(error: BaseException) -> dict[str, Any]:
    base = next((kind.__name__ for kind in type(error).__mro__ if _KNOWN_ERRORS.get(kind.__name__) is kind), None)
    where = "".join(traceback.format_exception(error))
    return {"name": type(error).__name__, "base": base, "text": str(error), "traceback": redact(where)}


def load_error(saved: Mapping[str, Any]) -> Exception:
    """An exception with the same name and text, which the same `except` clauses catch."""
    base = _KNOWN_ERRORS.get(saved["base"], Exception)
    kind = base if base.__name__ == saved["name"] else type(saved["name"], (base,), {})
    error: Exception = kind(saved["text"])
    error.__cause__ = WorkerTraceback(f"\n{saved['traceback']}")
    return error


def dump_observation(before: Observation | None, after: Observation) -> dict[str, Any]:
    """Only the messages that are new, so that a long episode's cost grows linearly."""
    kept = shared_length(before.messages, after.messages) if before else 0
    new = [message.model_dump(mode="json") for message in after.messages[kept:]]
    return after.model_dump(mode="json", exclude={"messages"}) | {"kept": kept, "messages": new}


def load_observation(before: Observation | None, saved: dict[str, Any]) -> Observation:
    kept = before.messages[: saved["kept"]] if before else ()
    rest = {name: value for name, value in saved.items() if name != "kept"}
    return Observation.model_validate(rest | {"messages": (*kept, *map(Message.model_validate, saved["messages"]))})
