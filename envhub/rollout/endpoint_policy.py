"""A model at an OpenAI-compatible endpoint, as a policy."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from envhub.errors import InputError
from envhub.llm.completion import PROVIDER_FIELDS, Completion
from envhub.llm.tool_calls import call_arguments, well_formed
from envhub.rollout.policy import Turn
from envhub.sdk.frozen import thaw
from envhub.sdk.messages import Message, Observation, ToolSchema, as_action
from envhub.sdk.trajectory import Call
from envhub.validation import is_json

_MAY_ANSWER = (None, "auto", "none")


@dataclass(frozen=True)
class EndpointPolicy:
    chat: Callable[[dict[str, Any]], Completion]
    sampling: Mapping[str, Any]
    """With `constrain`, it asks for strict tools, and for an observation's choices in the way that vLLM takes them."""

    def __call__(self, turn: Turn) -> Call:
        seen = turn.observation
        limits = [limit for limit in (seen.max_tokens, self.sampling.get("max_tokens")) if limit]
        template, constrain = self.sampling.get("template"), self.sampling.get("constrain", False)
        choices = seen.choices if constrain and seen.tool_choice in _MAY_ANSWER else ()
        is_envhub = "return_tokens" in self.sampling.get("extra", {})
        if choices and seen.tools and seen.tool_choice != "none" and not is_envhub:
            raise InputError("An endpoint that is held to choices can call no tool. Leave constrain off.")
        request = {
            "messages": _history(seen, turn.earlier),
            "tools": [_strict(tool) if constrain else tool.to_openai() for tool in seen.tools] or None,
            "tool_choice": thaw(seen.tool_choice) if seen.tools else None,
            "response_format": thaw(seen.response_format),
            "stop": list(seen.stop) or None,
            "max_tokens": min(limits, default=None),
            "temperature": self.sampling["temperature"],
            "seed": turn.seed % 2**31,  # Some servers take no more than 32 bits.
            "chat_template_kwargs": template or None,
            "structured_outputs": {"choice": list(choices)} if choices else None,
        }
        done = self.chat(
            {name: value for name, value in request.items() if value is not None} | self.sampling.get("extra", {})
        )
        reply = as_action(done.message, len(seen.messages))
        if constrain and not (done.hit_token_limit or seen.stop) and (breach := _breach(seen, reply)):
            raise InputError(f"The endpoint does not enforce constrain: it gave {breach}. Leave constrain off.")
        return Call(
            seen,
            reply,
            None,
            done.usage,
            done.hit_token_limit,
            done.seconds,
            completion_id=done.id,
            provider_fields=done.provider_fields,
        )


def _strict(tool: ToolSchema) -> dict[str, Any]:
    written = tool.to_openai()
    return written | {"function": written["function"] | {"strict": True}}


def _breach(seen: Observation, reply: Message) -> str | None:
    """Say how a whole reply shows that no grammar held it. A server ignores the fields that it does not know."""
    if reply.tool_calls:
        names = {tool.name for tool in seen.tools}
        broken = [call for call in reply.tool_calls if call.name not in names or not is_json(call.arguments or "{}")]
        return f"a broken call of {broken[0].name[:80]!r}" if broken else None
    if seen.tools and seen.tool_choice not in _MAY_ANSWER:
        return "no tool call, where one is required"
    if seen.choices and reply.text.strip() not in map(str.strip, seen.choices):
        return f"{reply.text[:80]!r}, which is not among the choices"
    if seen.response_format not in (None, {"type": "text"}) and not is_json(reply.text):
        return f"{reply.text[:80]!r}, which is not JSON"
    return None


def _history(seen: Observation, earlier: Sequence[Call]) -> list[dict[str, Any]]:
    """Return the messages to send: with calls that any server can parse, and with what the provider attached."""
    tools = {tool.name for tool in seen.tools}
    history = [message.to_openai() for message in seen.messages]
    for written, message in zip(history, seen.messages, strict=True):
        if message.tool_calls:
            written["tool_calls"] = [well_formed(call, tools).to_openai() for call in message.tool_calls]
    for place, call in _own_replies(seen, earlier).items():
        # An environment may leave reasoning out to save room. Only with tools does a provider insist on it.
        if seen.tools or call.reply.tool_calls or seen.messages[place].reasoning == call.reply.reasoning:
            history[place][PROVIDER_FIELDS] = call.provider_fields
    return history


def _own_replies(seen: Observation, earlier: Sequence[Call]) -> dict[int, Call]:
    """Find the earlier replies that have provider's fields in the context, which an agent may have rebuilt or cut."""
    calls = [call for call in reversed(earlier) if call.provider_fields]
    free = {place: _gist(one) for place, one in enumerate(seen.messages) if calls and one.role == "assistant"}
    found: dict[int, Call] = {}
    for call in calls:
        gist, written_at = _gist(call.reply), len(call.observation.messages)
        places = [place for place in free if free[place] == gist]
        if places:
            # Replies may be alike. The call's own has its ids and reasoning, or else its place, or else is the last.
            place = max((seen.messages[at] == call.reply, at == written_at, at) for at in places)[2]
            found[place] = call
            del free[place]
    return found


def _gist(message: Message) -> object:
    return [(call.name, call_arguments(call)) for call in message.tool_calls] or message.text.strip()
