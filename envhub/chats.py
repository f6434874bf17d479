"""Conversations from a file: fine-tuning data, or a log of OpenAI chat requests."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from envhub.errors import InputError
from envhub.rows import Row, read_rows
from envhub.sdk.messages import Message, Observation, ToolSchema, as_action, as_message
from envhub.sdk.trajectory import Call
from envhub.validation import validate

_MARKS = {"messages", "choices", "role", "function"}
"""Keys that tell a chat's own JSON from a reply that happens to be JSON."""


@dataclass(frozen=True)
class Chat:
    where: str
    messages: tuple[Message, ...]
    tools: tuple[ToolSchema, ...]
    context_only: frozenset[int]
    """The places of assistant messages that are not to be learned."""

    def calls(self) -> list[Call]:
        return [
            Call(Observation(messages=self.messages[:place], tools=self.tools), message)
            for place, message in enumerate(self.messages)
            if place and message.role == "assistant" and place not in self.context_only
        ]


def read_chats(file: Path) -> list[Chat]:
    return [as_chat(row) for row in read_rows(file)]


def as_chat(row: Row) -> Chat:
    """From `messages`, from `prompt` and `completion`, or from a logged `request` and its `response`."""
    try:
        fields = {key.strip().lower(): value for key, value in row.items() if value not in (None, "")}
        request = _decoded(fields.get("request") or fields.get("body")) or fields
        if not isinstance(request, Mapping) or not (request.get("messages") or request.get("prompt")):
            raise InputError("A conversation needs `messages`, or `prompt` and `completion`.")
        given = _listed(request.get("messages") or request["prompt"], "user")
        reply = _listed(_first_choice(_decoded(fields.get("response"))) or fields.get("completion") or [], "assistant")
        messages = [as_message(item, "user") for item in (*given, *reply)]
        messages = [as_action(one, place) if one.role == "assistant" else one for place, one in enumerate(messages)]
        tools = [validate(ToolSchema, tool, "Bad tool") for tool in _listed(request.get("tools") or [], "tool")]
    except InputError as error:
        raise InputError(f"{row.where}: {error}") from None
    unweighted = (place for place, item in enumerate(given) if item.get("weight") == 0)
    return Chat(row.where, tuple(messages), tuple(tools), frozenset(range(len(given)) if reply else unweighted))


def _decoded(value: Any) -> Any:
    """A spreadsheet's cell, and many a log, holds JSON as text."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
    items = parsed if isinstance(parsed, list) and parsed else [parsed]
    ours = all(isinstance(item, Mapping) and _MARKS & {key.lower() for key in item} for item in items)
    return parsed if ours else value


def _first_choice(response: Any) -> Any:
    if not isinstance(response, Mapping) or "choices" not in response:
        return response
    try:
        return response["choices"][0]["message"]
    except (LookupError, TypeError):
        raise InputError("Its response holds no message.") from None


def _listed(value: Any, role: str) -> list[Mapping[str, Any]]:
    value = _decoded(value)
    items = value if isinstance(value, list) else [{"content": value} if isinstance(value, str) else value]
    if not all(isinstance(item, Mapping) for item in items):
        raise InputError("Messages and tools are lists of JSON objects.")
    listed = [{key.lower(): field for key, field in item.items()} for item in items]
    if role != "tool" and any(not item.keys() & {"content", "tool_calls"} for item in listed):
        raise InputError("Each message needs a `role`, and `content` or `tool_calls`.")
    if len(listed) > 1 and role != "tool" and not all("role" in item for item in listed):
        raise InputError("Each message needs a `role`.")
    return [item | {"role": str(item.get("role", role)).lower()} for item in listed]
