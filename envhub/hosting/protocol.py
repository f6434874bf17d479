"""What a client may send, and the schemas that describe it."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import from_json

from envhub.errors import InputError
from envhub.sdk.messages import Message, Observation, ToolCall, as_message
from envhub.sdk.tasks import Split
from envhub.validation import validate

FORMAT = 1
"""The version of what envhub adds to the protocol: the route `/envhub`, and the messages that its bridge sends."""
MAX_MESSAGE_BYTES = 16 << 20


class ProtocolError(InputError):
    """A mistake that OpenEnv has a code of its own for."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Request(_Strict):
    type: str
    data: dict[str, Any] = {}


class Reset(_Strict):
    seed: int | None = Field(default=None, ge=0, lt=2**128)
    task: str | None = Field(default=None, max_length=10_000)
    split: Split | None = None
    episode_id: str | None = Field(default=None, max_length=255)


class Reply(_Strict):
    """The assistant's next message."""

    # A client that parses the model's text as JSON makes a number of a move such as 5.
    model_config = ConfigDict(coerce_numbers_to_str=True)

    message: str | dict[str, Any] = Field(description="Text, or an OpenAI assistant message with `tool_calls`.")
    metadata: dict[str, Any] = {}

    def action(self) -> Message:
        return as_message(self.message, "assistant")


class CallTool(_Strict):
    type: Literal["call_tool"]
    tool_name: str
    arguments: dict[str, Any] = {}
    metadata: dict[str, Any] = {}

    def action(self) -> Message:
        return Message.assistant(tool_calls=[ToolCall(self.tool_name, self.arguments)])


class Cut(_Strict):
    reason: Literal["turns", "context"]


class Player(_Strict):
    name: str
    state: dict[str, Any]
    """That of the PCG64 generator which it draws from."""


class State(BaseModel):
    episode_id: str | None = None
    step_count: int = 0
    task: str | None = None
    split: Split | None = None
    seed: int | None = None


def read_request(raw: str | bytes) -> Request:
    try:
        value = from_json(raw, allow_inf_nan=False)  # It bounds the nesting, and refuses broken Unicode.
    except ValueError as error:
        raise ProtocolError(f"The message is not valid JSON: {error}.", "INVALID_JSON") from None
    return validate(Request, value, 'A message looks like {"type": "step", "data": {...}}')


def error_message(code: str, text: str, **facts: Any) -> dict[str, Any]:
    return {"type": "error", "data": {"message": text.encode(errors="replace").decode(), "code": code, **facts}}


def schemas() -> dict[str, Any]:
    kinds: dict[str, type[BaseModel]] = {"action": Reply, "observation": Observation, "state": State}
    return {name: kind.model_json_schema() for name, kind in kinds.items()}
