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


@dataclass(frozen=True)
class EndpointPolicy:
    chat: Callable[[dict[str, Any]], Completion]
    sampling: Mapping[str, Any]
    """With `constrain`, it asks for strict tools, and for an observation's choices in the way that vLLM takes them."""

    def __call__(self, turn: Turn) -> Call:
        seen = turn.observation
        limits = [limit for limit in (seen.max_tokens, self.sampling.get("max_tokens")) if limit]
        template, constrain = self.sampling.get("template"), self.sampling.get("constrain", False)
        choices = seen.choices if constrain else ()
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
        if choices and not (reply.text.strip() in map(str.strip, choices) or reply.tool_calls or done.hit_token_limit):
            raise InputError(
                f"The endpoint answered {reply.text[:80]!r}, which is not among the choices, so it does not enforce "
                "them. vLLM and `envhub serve` do. With any other, leave constrain off."
            )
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
