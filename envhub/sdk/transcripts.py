"""An episode's calls as the conversations that a reader would follow."""

from collections.abc import Sequence

from envhub.sdk.messages import Message, Observation
from envhub.sdk.trajectory import Call


def conversations(calls: Sequence[Call], final: Observation | None = None) -> list[tuple[Message, ...]]:
    """One for a chat that only grows, and another wherever a context was replaced, as a sub-agent's is."""
    threads: list[tuple[Message, ...]] = []
    for messages in (
        *((*call.observation.messages, call.reply) for call in calls),
        *([final.messages] if final else []),
    ):
        grown = (index for index, thread in enumerate(threads) if _same(messages[: len(thread)], thread))
        if (index := next(grown, None)) is None:
            threads.append(messages)
        else:
            threads[index] = (*threads[index], *messages[len(threads[index]) :])
    return threads


def plain(message: Message) -> dict[str, object]:
    """Without what is particular to one sample: the ids of calls, and reasoning, which clients often drop."""
    calls = [{"name": call.name, "arguments": call.arguments} for call in message.tool_calls]
    return {"role": message.role, "content": message.text, **({"tool_calls": calls} if calls else {})}


def _same(first: Sequence[Message], second: Sequence[Message]) -> bool:
    return len(first) == len(second) and all(a is b or plain(a) == plain(b) for a, b in zip(first, second, strict=True))
