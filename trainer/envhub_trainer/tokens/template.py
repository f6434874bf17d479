"""A model's chat template, and what it can do. That is found by trying it, never from the model's name."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError
from pydantic_core import from_json

from envhub.errors import InputError, did_you_mean
from envhub.sdk.messages import Message, ToolCall, ToolSchema
from envhub.sdk.trajectory import shared_length
from envhub_trainer.tokens import portable
from envhub_trainer.tokens.codec import Codec
from envhub_trainer.tokens.parsing import Parser, library_parser, parse_bare, parse_tagged, write_tagged

_TOOL_GUIDE = """You can call these tools:
{tools}
To call one, reply:
<tool_call>
{{"name": "NAME", "arguments": {{...}}}}
</tool_call>"""
_RESERVED_OPTIONS = {"messages", "conversation", "tools", "tokenize", "add_generation_prompt", "chat_template"}

log = logging.getLogger(__name__)

_USER = Message.user("Probe question")
_TOOL = ToolSchema(
    name="probe_tool",
    description="Probes.",
    parameters={"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}},
)
_CALL = Message.assistant("", [ToolCall(_TOOL.name, {"word": "here"}, id="c00000000")])
_RESULT = Message.tool("Probe result", "c00000000")


class Template:
    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        if not tokenizer.chat_template:
            raise InputError(f"{tokenizer.name_or_path} has no chat template. Choose an instruction-tuned model.")
        if reserved := _RESERVED_OPTIONS & options.keys():
            raise InputError(f"{min(reserved)!r} is not a template option: envhub sets it.")
        words = set(re.findall(r"\w+", str(tokenizer.chat_template)))
        for unused in options.keys() - words:
            log.warning("The chat template does not use %r.%s", unused, did_you_mean(unused, words))
        self._tokenizer, self._options = tokenizer, dict(options)
        self._empty_reply = ""
        self.codec = Codec(tokenizer, str(tokenizer.chat_template))
        self.native_tools = self._has_system = self._allows_repeats = True
        if _USER.text not in self.render([_USER], ()):
            raise InputError(f"The chat template of {tokenizer.name_or_path} does not take plain text messages.")
        # Some templates refuse an empty turn, and any model may sample one.
        accepted = (text for text in ("", " ") if self._shows([_USER, Message.assistant(text), _USER], (), _USER.text))
        self._empty_reply = next(accepted, ".")
        self._has_system = self._shows([Message.system("Probe system"), _USER], (), "Probe system")
        self._allows_repeats = self._shows([_USER, Message.user("Probe again")], (), "Probe again")
        after_reply = self.render([_USER, Message.assistant("Probe reply")], (), reply=False).rpartition("Probe reply")
        self.closers: list[str] = self.codec.control_pattern.findall(after_reply[2])[:1]
        """The control strings with which the template ends an assistant's turn."""
        parser = self._native_parser()
        self.native_tools = parser is not None
        self.parse: Parser = parser or parse_tagged

    def render(self, messages: Sequence[Message], tools: Sequence[ToolSchema], reply: bool = True) -> str:
        """The text for a model that is about to `reply`, with the messages' own control strings masked."""
        if self._empty_reply:
            filler = Message.assistant(self._empty_reply)
            messages = [
                filler if m.role == "assistant" and not (m.text.strip() or m.tool_calls) else m for m in messages
            ]
        if not self.native_tools:
            messages, tools = _tools_as_text(messages, tools), ()
        if not self._has_system:
            messages = _joined([Message.user(m.text) if m.role == "system" else m for m in messages])
        elif not self._allows_repeats:
            messages = _joined(messages)
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    self.codec.mask([_as_dict(message) for message in messages]),
                    tools=self.codec.mask([tool.to_openai() for tool in tools]) or None,
                    tokenize=False,
                    add_generation_prompt=reply,
                    **self._options,
                )
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"The model's chat template refuses this conversation: {error}") from error

    def as_jinja(self) -> str:
        """`render`, with its options, as a chat template that needs no envhub."""
        parts = [portable.assign(name, value, True) for name, value in self._options.items() if name.isidentifier()]
        if self._empty_reply:
            parts += [portable.assign("envhub_filler", self._empty_reply), portable.FILL_EMPTY_REPLIES]
        if not self.native_tools:
            guide = _TOOL_GUIDE.format(tools="\0").split("\0")
            parts += [portable.assign("envhub_guide", guide), portable.TOOLS_AS_TEXT]
        if not self._has_system or not self._allows_repeats:
            roles = ["user"] if self._has_system else ["user", "system"]
            parts += [portable.assign("envhub_as_user", roles), portable.JOIN_USERS]
        own = self._tokenizer.get_chat_template(tools=[_TOOL.to_openai()] if self.native_tools else None)
        # The prelude must not take the whitespace that the model's own template begins with.
        return "".join(parts) + ('{{ "" }}' if parts else "") + str(own)

    @property
    def vllm_tool_parser(self) -> str | None:
        """vLLM's name for the format of its tool calls, where it is one of the two common ones."""
        return "hermes" if self.parse is parse_tagged else "llama3_json" if self.parse is parse_bare else None

    def _shows(self, messages: Sequence[Message], tools: Sequence[ToolSchema], text: str) -> bool:
        try:
            return text in self.render(messages, tools)
        except InputError:
            return False

    def _native_parser(self) -> Parser | None:
        """A parser that reads back the tool call that this template writes, if there is one."""
        if not self._shows([_USER], [_TOOL], _TOOL.name) or not self._shows([_USER, _CALL, _RESULT], [_TOOL], "result"):
            return None
        prompt = self.render([_USER], [_TOOL])
        whole = self.render([_USER, _CALL], [_TOOL], reply=False).rstrip()
        ending = [match for match in self.codec.control_pattern.finditer(whole) if match.end() == len(whole)]
        if not ending:
            return None
        shared = shared_length(prompt, whole)
        ends_turn = not ending[0][0].startswith("</")  # GLM's text ends with the call's own closing tag.
        prompt, written = whole[:shared], whole[shared : ending[0].start() if ends_turn else None]
        marks = [mark for mark in self.codec.control_pattern.findall(written) if "call" in mark.lower()]

        def reads_back(parser: Parser | None) -> bool:
            calls = parser(written, prompt, [_TOOL]).tool_calls if parser else ()
            return [(call.name, call_arguments(call)) for call in calls] == [(_TOOL.name, {"word": "here"})]

        parser: Parser | None = next(filter(reads_back, (parse_tagged, parse_bare)), None)
        if parser is None and not reads_back(parser := library_parser(self._tokenizer, marks)):
            return None
        self.closers += [ending[0][0]] if ends_turn else []
        return parser


def _as_dict(message: Message) -> dict[str, Any]:
    fields = message.to_openai()
    for written, call in zip(fields.get("tool_calls", ()), message.tool_calls, strict=True):
        written["function"]["arguments"] = call_arguments(call)
    if message.reasoning is not None:
        fields["reasoning_content"] = message.reasoning
    return fields


def call_arguments(call: ToolCall) -> Any:
    """Templates want a mapping, even for a call that was not one."""
    try:
        # Pydantic's parser bounds the nesting, and refuses the lone surrogates that no tokenizer takes.
        parsed = from_json(call.arguments)
    except ValueError:
        parsed = None
    return parsed if isinstance(parsed, dict) else {"invalid_json": call.arguments}


def _tools_as_text(messages: Sequence[Message], tools: Sequence[ToolSchema]) -> list[Message]:
    plain: list[Message] = []
    for index, message in enumerate(messages):
        if message.role == "tool":
            text = f"<tool_response>\n{message.text}\n</tool_response>"
            follows_another = index > 0 and messages[index - 1].role == "tool"
            plain.append(Message.user(f"{plain.pop().text}\n{text}" if follows_another else text))
        elif message.tool_calls:
            text = "\n".join(filter(None, [message.text, *map(write_tagged, message.tool_calls)]))
            plain.append(Message.assistant(text, reasoning=message.reasoning))
        else:
            plain.append(message)
    if tools:
        listed = "\n".join(json.dumps(tool.to_openai()["function"], ensure_ascii=False) for tool in tools)
        own = f"{plain.pop(0).text}\n\n" if plain[0].role == "system" else ""
        plain.insert(0, Message.system(own + _TOOL_GUIDE.format(tools=listed)))
    return plain


def _joined(messages: Sequence[Message]) -> list[Message]:
    """Merge a user's consecutive messages, for templates whose roles must alternate."""
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1].role == message.role == "user":
            message = Message.user(f"{joined.pop().text}\n\n{message.text}")
        joined.append(message)
    return joined
