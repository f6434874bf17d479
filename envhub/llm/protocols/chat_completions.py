"""OpenAI's chat completions. The other protocols translate their requests into this one's."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from envhub.llm.protocols.reading import MOST_MESSAGES, MOST_STOPS, MOST_TOOLS, Stop, TokenLimit, read
from envhub.llm.protocols.writing import Answer, Events, Part, Reply, Writer, read_events
from envhub.sdk.messages import MOST_CHOICES, Message, Observation, ToolSchema

_FIELDS: dict[Part, str] = {"reasoning": "reasoning_content", "text": "content"}


class OfferedTool(ToolSchema):
    strict: bool | None = Field(default=None, description="Hold the arguments to the schema.")

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_types(cls, value: Any) -> Any:
        if isinstance(value, Mapping) and (kind := value.get("type", "function")) != "function":
            raise ValueError(f"the type {str(kind)[:80]!r} is not supported here. Send function tools")
        return value


class _Choices(BaseModel):
    """Every text that the reply may be, as vLLM takes them."""

    model_config = ConfigDict(extra="forbid")

    choice: list[Annotated[str, Field(min_length=1)]] = Field(min_length=1, max_length=MOST_CHOICES)


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    """OpenAI's request. Any other parameter is kept in `model_extra`."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    ID_PREFIX: ClassVar[str] = "chatcmpl-"

    model: str = Field(max_length=1000)
    messages: list[Message] = Field(min_length=1, max_length=MOST_MESSAGES)
    tools: list[OfferedTool] | None = Field(default=None, max_length=MOST_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    response_format: dict[str, Any] | None = None
    structured_outputs: _Choices | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=MOST_STOPS)] | None = None
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    temperature: float | None = Field(default=None, ge=0, le=10)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, le=10_000_000)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    seed: int | None = None
    n: int | None = Field(default=None, ge=1, le=128)
    logprobs: bool | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    def chat(self, history: Sequence[Message] = ()) -> Self:
        return self

    def observation(self) -> Observation:
        fields = {
            "messages": self.messages,
            "tools": [dict(tool) for tool in self.tools or ()],
            "tool_choice": self.tool_choice,
            "response_format": self.response_format,
            "choices": self.structured_outputs.choice if self.structured_outputs else (),
            "stop": [self.stop] if isinstance(self.stop, str) else self.stop or (),
            "max_tokens": self.max_completion_tokens or self.max_tokens,
        }
        return read(Observation, fields)

    def limit_calls(self, reply: Message) -> Message:
        """Return a reply with no more tool calls than `parallel_tool_calls` allows."""
        kept = reply.tool_calls[: 1 if self.parallel_tool_calls is False else None]
        return reply.model_copy(update={"tool_calls": kept})

    def writer(self, name: str, created: int) -> Writer:
        return _ChatWriter(self, name, created)

    @staticmethod
    def read_reply(body: str) -> Message | None:
        """Return the first reply in a body that the writer wrote, or None if its stream broke off."""
        choices = [choice for event in read_events(body) for choice in event.get("choices", ())[:1]]
        if not any(choice["finish_reason"] for choice in choices):
            return None
        parts = [choice.get("message") or choice["delta"] for choice in choices]
        texts = {name: "".join(part.get(name) or "" for part in parts) or None for name in _FIELDS.values()}
        calls = [call for part in parts for call in part.get("tool_calls", ())]
        return Message.model_validate({"role": "assistant", "tool_calls": calls, **texts})


def choice_ids(name: str, count: int) -> list[str]:
    """Return the id under which a training server keeps each choice of the completion `name`."""
    return [name] if count == 1 else [f"{name}:{index}" for index in range(count)]


def error_body(message: str, status: int, param: str | None = None, code: str | None = None) -> dict[str, Any]:
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = "server_error" if status >= 500 else kinds.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _ChatWriter(Writer):
    def __init__(self, request: ChatRequest, name: str, created: int) -> None:
        super().__init__(name, created, bool(request.stream))
        self._request, self._head = request, {"id": name, "created": created, "model": request.model}
        self._ids = choice_ids(name, request.n or 1)

    def finish(self, answer: Answer) -> str:
        return f"{super().finish(answer)}data: [DONE]\n\n"

    def _framed(self, events: Events) -> str:
        return "".join(f"data: {json.dumps(event)}\n\n" for event in events)

    def _body(self, answer: Answer) -> dict[str, Any]:
        choices = [
            {"index": index, "message": _message(reply.message), "completion_id": self._ids[index], **_ending(reply)}
            for index, reply in enumerate(answer.replies)
        ]
        return self._head | {"object": "chat.completion", "choices": choices, "usage": _usage(answer)}

    def _opening(self, input_tokens: int) -> Events:
        for index, name in enumerate(self._ids):
            yield self._chunk(index, {"role": "assistant", "content": ""}, completion_id=name)

    def _delta(self, index: int, part: Part, text: str) -> Events:
        yield self._chunk(index, {_FIELDS[part]: text})

    def _closing(self, answer: Answer) -> Events:
        for index, reply in enumerate(answer.replies):
            if calls := [{"index": place, **call.to_openai()} for place, call in enumerate(reply.message.tool_calls)]:
                yield self._chunk(index, {"tool_calls": calls})
            yield self._chunk(index, {}, **_ending(reply))
        if self._request.stream_options and self._request.stream_options.include_usage:
            yield self._chunk(0, {}) | {"choices": [], "usage": _usage(answer)}

    def _failure(self, message: str, status: int) -> dict[str, Any]:
        return error_body(message, status)

    def _chunk(self, index: int, delta: Mapping[str, Any], **fields: Any) -> dict[str, Any]:
        choice = {"index": index, "delta": delta, "finish_reason": None, "logprobs": None} | fields
        return self._head | {"object": "chat.completion.chunk", "choices": [choice]}


def _message(reply: Message) -> dict[str, Any]:
    message = reply.to_openai() | ({"reasoning_content": reply.reasoning} if reply.reasoning else {})
    return message | ({"content": reply.text or None} if reply.tool_calls else {})


def _ending(reply: Reply) -> dict[str, Any]:
    reason = "length" if reply.cut_off else "tool_calls" if reply.message.tool_calls else "stop"
    tokens: list[dict[str, Any]] = [
        {"token": text, "logprob": value, "bytes": None, "top_logprobs": []} for text, value in reply.logprobs or ()
    ]
    return {"finish_reason": reason, "logprobs": {"content": tokens} if tokens else None, **reply.extras}


def _usage(answer: Answer) -> dict[str, int]:
    read, wrote = answer.input_tokens, answer.output_tokens
    return {"prompt_tokens": read, "completion_tokens": wrote, "total_tokens": read + wrote}
