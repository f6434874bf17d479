"""Anthropic's Messages API, as a server speaks it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from envhub.llm.protocols.chat_completions import ChatRequest, OfferedTool
from envhub.llm.protocols.reading import (
    MOST_MESSAGES,
    MOST_STOPS,
    MOST_TOOLS,
    BadParameter,
    Stop,
    TokenLimit,
    read,
    refuse_type,
    with_extras,
)
from envhub.llm.protocols.writing import Answer, Events, Part, Reply, Writer, read_events
from envhub.llm.tool_calls import well_formed
from envhub.sdk.messages import Message

_Block = dict[str, Any]

_BLOCK_TYPES: dict[Part, str] = {"reasoning": "thinking", "text": "text"}
_SIGNATURE = "envhub"  # Clients send a thought back only if it has one. Nothing checks it.
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class _Turn(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class _ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def as_openai(self) -> str | dict[str, Any]:
        named = {"type": "function", "function": {"name": self.name}}
        return named if self.type == "tool" else "required" if self.type == "any" else self.type


class _Thinking(BaseModel):
    type: str = Field(description="Anything but `disabled` turns it on. Only `max_tokens` limits it.")


class _Format(BaseModel):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class _Output(BaseModel):
    effort: str | None = None
    format: _Format | None = None


class MessagesRequest(BaseModel):
    """Anthropic's request, with client tools and text. Any other parameter is read as in chat completions."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    ID_PREFIX: ClassVar[str] = "msg_"

    model: str = Field(max_length=1000)
    messages: list[_Turn] = Field(min_length=1, max_length=MOST_MESSAGES)
    system: str | list[_Block] | None = None
    tools: list[_Block] | None = Field(default=None, max_length=MOST_TOOLS)
    tool_choice: _ToolChoice | None = None
    output_config: _Output | None = None
    thinking: _Thinking | None = None
    stop_sequences: list[Stop] | None = Field(default=None, max_length=MOST_STOPS)
    max_tokens: TokenLimit | None = None
    temperature: float | None = None
    top_p: float | None = None
    stream: bool | None = None

    @property
    def thinks(self) -> bool:
        return self.thinking is not None and self.thinking.type != "disabled"

    def chat(self, history: Sequence[Message] = ()) -> ChatRequest:
        if (self.model_extra or {}).get("thread"):  # On this code, the official tool runner sends its whole history.
            raise BadParameter("thread", "no thread is kept here. Send every message", "thread_unsupported_request")
        messages = list(_messages("system", self.system, "system")) if self.system else []
        for place, turn in enumerate(self.messages):
            messages += _messages(turn.role, turn.content, f"messages.{place}")
        output, choice = self.output_config or _Output(), self.tool_choice
        schema = {"name": "output", "schema": output.format.json_schema} if output.format else None
        effort = (output.effort or "medium") if self.thinks else "none" if self.thinking else output.effort
        translated = {
            **self.model_dump(include={"model", "max_tokens", "temperature", "top_p", "stream"}),
            "messages": messages,
            "tools": [_tool(tool, f"tools.{place}") for place, tool in enumerate(self.tools or ())],
            "tool_choice": choice.as_openai() if choice else None,
            "parallel_tool_calls": not (choice and choice.disable_parallel_tool_use),
            "response_format": {"type": "json_schema", "json_schema": schema} if schema else None,
            "reasoning_effort": effort,
            "stop": self.stop_sequences,
        }
        return read(ChatRequest, with_extras(translated, self.model_extra))

    def writer(self, name: str, created: int) -> Writer:
        if self.messages[-1].role == "assistant":
            raise BadParameter("messages", "a reply cannot be prefilled. End with the user's message")
        return _MessagesWriter(self, name, created)

    @staticmethod
    def read_reply(body: str) -> Message | None:
        """Return the reply in a body that the writer wrote, or None if its stream broke off."""
        events = read_events(body)
        if events[-1]["type"] not in ("message", "message_stop"):
            return None
        blocks = events[0].get("content") or [event["content_block"] for event in events if "content_block" in event]
        for event in events:
            match event.get("delta"):
                case {"partial_json": arguments}:
                    blocks[event["index"]]["input"] = json.loads(arguments)
                case {"text": text} | {"thinking": text}:
                    block = blocks[event["index"]]
                    block[block["type"]] += text
        return next(_messages("assistant", blocks, "content"))


def error_body(message: str, status: int, code: str | None = None) -> dict[str, Any]:
    kind = "api_error" if status >= 500 else _ERROR_TYPES.get(status, "invalid_request_error")
    details = {"details": {"error_code": code}} if code else {}
    return {"type": "error", "error": {"type": kind, "message": message, **details}}


def _messages(role: str, content: str | list[_Block], where: str) -> Iterator[Message]:
    """Read a turn. A user's may hold the results of tools, each of which is a message of its own."""
    if isinstance(content, str) or not content:
        yield read(Message, {"role": role, "content": content or ""}, where)
    elif role == "assistant":
        calls = [
            {"id": block.get("id"), "name": block.get("name"), "arguments": block.get("input")}
            for block in content
            if block.get("type") == "tool_use"
        ]
        rest = [block for block in content if block.get("type") != "tool_use"]
        yield read(Message, {"role": role, "content": rest or "", "tool_calls": calls}, where)
    else:
        for are_results, blocks in groupby(content, lambda block: block.get("type") == "tool_result"):
            if are_results:
                yield from (_result(block, where) for block in blocks)
            else:
                yield _joined({"role": role, "content": list(blocks)}, where)


def _result(block: _Block, where: str) -> Message:
    result = _joined({"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": block.get("content")}, where)
    if block.get("is_error") and not result.text.lower().startswith("error"):  # No chat template has such a flag.
        return result.model_copy(update={"content": f"Error: {result.text}"})
    return result


def _joined(fields: Mapping[str, Any], where: str) -> Message:
    """Read a message whose blocks of text are paragraphs."""
    message = read(Message, fields, where)
    if isinstance(message.content, str):
        return message
    return message.model_copy(update={"content": "\n\n".join(part.text for part in message.content)})


def _tool(tool: _Block, where: str) -> OfferedTool:
    if tool.get("type") not in (None, "custom"):
        refuse_type(where, tool, "tools with an input_schema, which your agent runs itself")
    fields = {name: tool.get(name) for name in ("name", "description", "strict")} | {
        "parameters": tool.get("input_schema")
    }
    return read(OfferedTool, {name: value for name, value in fields.items() if value is not None}, where)


class _MessagesWriter(Writer):
    """Thoughts go only to a client that turned thinking on. Any other expects the text in the first block."""

    def __init__(self, request: MessagesRequest, name: str, created: int) -> None:
        super().__init__(name, created, bool(request.stream))
        self._request = request
        self._open: Part | None = None
        self._finished = 0
        """How many blocks of the stream are done."""

    def _body(self, answer: Answer) -> dict[str, Any]:
        [reply] = answer.replies
        message = reply.message
        blocks = [_block("reasoning", message.reasoning)] if message.reasoning and self._request.thinks else []
        if message.text or not message.tool_calls:
            blocks.append(_block("text", message.text))
        for call in message.tool_calls:  # An input must be an object, even if the model wrote none.
            arguments = json.loads(well_formed(call, [call.name]).arguments)
            blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": arguments})
        return self._message(answer.input_tokens, answer.output_tokens) | {"content": blocks} | _ending(reply)

    def _opening(self, input_tokens: int) -> Events:
        yield {"type": "message_start", "message": self._message(input_tokens, 0)}

    def _delta(self, index: int, part: Part, text: str) -> Events:
        if part == "reasoning" and not self._request.thinks:
            return
        if self._open != part:
            if self._open:
                yield from self._stop()
            self._open = part
            yield self._event("start", content_block=_block(part, ""))
        yield self._event("delta", delta={"type": f"{_BLOCK_TYPES[part]}_delta", _BLOCK_TYPES[part]: text})

    def _closing(self, answer: Answer) -> Events:
        if self._open:
            yield from self._stop()
        message = self._body(answer)
        for block in message["content"][self._finished :]:
            is_call = block["type"] == "tool_use"
            yield self._event("start", content_block=block | ({"input": {}} if is_call else {}))
            if is_call:
                yield self._event(
                    "delta", delta={"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
                )
            yield from self._stop()
        yield {"type": "message_delta", "delta": _ending(answer.replies[0]), "usage": message["usage"]}
        yield {"type": "message_stop"}

    def _failure(self, message: str, status: int) -> dict[str, Any]:
        return error_body(message, status)

    def _stop(self) -> Events:
        if self._open == "reasoning":
            yield self._event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        yield self._event("stop")
        self._open, self._finished = None, self._finished + 1

    def _event(self, kind: str, **fields: Any) -> dict[str, Any]:
        return {"type": f"content_block_{kind}", "index": self._finished, **fields}

    def _message(self, input_tokens: int, output_tokens: int) -> dict[str, Any]:
        head = {"type": "message", "id": self.name, "role": "assistant", "model": self._request.model}
        usage = {"input_tokens": input_tokens, "output_tokens": output_tokens}
        return head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}


def _block(part: Part, text: str) -> _Block:
    signed = {"signature": _SIGNATURE if text else ""} if part == "reasoning" else {}
    return {"type": _BLOCK_TYPES[part], _BLOCK_TYPES[part]: text, **signed}


def _ending(reply: Reply) -> dict[str, str | None]:
    if reply.cut_off or reply.message.tool_calls:
        return {"stop_reason": "max_tokens" if reply.cut_off else "tool_use", "stop_sequence": None}
    return {"stop_reason": "stop_sequence" if reply.stop else "end_turn", "stop_sequence": reply.stop}
