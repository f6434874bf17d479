"""A model's reply as a message, in each family's way of writing tool calls.

A broken call stays a call, with its raw text, so that the environment can tell the model what was wrong. TRL's
parsers read one as plain text, which would end the episode, so they serve only the families not written here.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from envhub.sdk.messages import Message, ToolCall, ToolSchema

Parser: TypeAlias = Callable[[str, str, Sequence[ToolSchema]], Message]
"""Takes the reply without its stop token, the prompt's text, and the tools on offer."""

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_DECODER = json.JSONDecoder()
_KEY = re.compile(r'\s*[{,]\s*"([^"\\]*)"\s*:\s*')
_NAME = re.compile(r'"name"\s*:\s*"([^"\\]*)"')
_ARGUMENTS = re.compile(r'"(?:arguments|parameters)"\s*:\s*')


def parse_tagged(text: str, prompt: str, tools: Sequence[ToolSchema]) -> Message:
    """JSON between <tool_call> tags: Qwen, and the fallback for templates that have no tools."""
    reasoning, rest = _split_reasoning(text, prompt)
    if not tools or _OPEN not in rest:
        return Message.assistant(rest, reasoning=reasoning)
    content, calls = "", []
    while _OPEN in rest:
        before, _, rest = rest.partition(_OPEN)
        content += before
        # A string inside the arguments may itself hold the closing tag.
        end = rest.find(_CLOSE, _json_end(rest) or 0)
        calls.append(_read_call(rest if end < 0 else rest[:end]))
        rest = "" if end < 0 else rest[end + len(_CLOSE) :]
    return Message.assistant((content + rest).strip(), calls, reasoning)


def parse_bare(text: str, prompt: str, tools: Sequence[ToolSchema]) -> Message:
    """A reply that is one JSON object and nothing else: Llama 3.1 and later."""
    reasoning, rest = _split_reasoning(text, prompt)
    body = rest.strip().removeprefix("<|python_tag|>").strip()
    opens_as_call = re.match(r'\{\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:', body)
    if tools and opens_as_call:
        call = _read_call(body)
        # A final answer may be JSON with a "name" too.
        if _ARGUMENTS.search(body) or any(tool.name == call.name for tool in tools):
            return Message.assistant("", [call], reasoning)
    return Message.assistant(rest, reasoning=reasoning)


def library_parser(tokenizer: Any, marks: Sequence[str]) -> Parser | None:
    """The parser that the tokenizer or TRL declares for this template. `marks` are the control tokens of a call."""
    from transformers.utils.chat_parsing import parse_response

    if getattr(tokenizer, "response_template", None) is None:
        from trl.chat_template_utils import add_response_schema

        try:
            add_response_schema(tokenizer)
        except ValueError:
            return None
    grammar = tokenizer.response_template

    def parse(text: str, prompt: str, tools: Sequence[ToolSchema]) -> Message:
        try:
            schemas = [tool.to_openai() for tool in tools]
            parsed = parse_response(text, grammar, prefix=prompt, tools=schemas)
            parsed.setdefault("reasoning", parsed.get("thinking"))
            message = Message.model_validate({**parsed, "role": "assistant"})
        except (ValueError, TypeError, KeyError, RecursionError):
            return Message.assistant("", [ToolCall("", text)]) if tools else Message.assistant(text)
        spoken = text.replace(message.reasoning or "", "", 1)
        # The library reads a malformed call as text, and one that was cut off as if it were whole.
        opened, closed = (spoken.count(marks[0]), spoken.count(marks[-1])) if marks else (0, 0)
        if tools and (closed < opened or (opened and not message.tool_calls)):
            return Message.assistant("", [ToolCall("", spoken)], message.reasoning)
        return Message.assistant(text) if message.tool_calls and not tools else message

    return parse


def write_tagged(call: ToolCall) -> str:
    if not call.name:
        return f"{_OPEN}\n{call.arguments}\n{_CLOSE}"
    name = json.dumps(call.name, ensure_ascii=False)
    return f'{_OPEN}\n{{"name": {name}, "arguments": {call.arguments}}}\n{_CLOSE}'


def _split_reasoning(text: str, prompt: str) -> tuple[str | None, str]:
    if text.lstrip().startswith("<think>"):
        text = text.lstrip().removeprefix("<think>")
    elif not prompt.rstrip().endswith("<think>"):
        return None, text
    # With no closing tag the reply was cut while thinking, and its musings must not count as an answer.
    reasoning, _, rest = text.partition("</think>")
    return reasoning.strip("\n"), rest.lstrip("\n")


def _json_end(text: str, start: int = 0) -> int | None:
    """Where the JSON value at `start` ends, or None if it is broken."""
    start += len(text[start:]) - len(text[start:].lstrip())
    try:
        return _DECODER.raw_decode(text, start)[1]
    except (ValueError, RecursionError):
        return None


def _read_call(text: str) -> ToolCall:
    text = text.strip()
    if _json_end(text) != len(text):
        name, arguments = _NAME.search(text), _ARGUMENTS.search(text)
        raw = text[arguments.end() :].removesuffix("}") if arguments else text
        # If the arguments alone are sound, the fault is around them, and the call must still not run.
        broken = raw.strip() and _json_end(raw) != len(raw.rstrip())
        return ToolCall(name[1], raw) if name and broken else ToolCall("", text)
    members, position = {}, 0
    while (key := _KEY.match(text, position)) and (end := _json_end(text, key.end())):
        members[key[1]], position = text[key.end() : end], end
    called = json.loads(members.get("name", "null"))
    if not isinstance(called, str):
        return ToolCall("", text)
    raw = members.get("arguments", members.get("parameters", "{}"))
    return ToolCall(called, json.loads(raw) if raw.startswith('"') else raw)
