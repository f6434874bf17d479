"""A log's tool calls with their results, to answer a model's calls from."""

import heapq
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from envhub.file_env.reading import Conversation
from envhub.hashing import digest
from envhub.rewards.tool_calls import arguments_of
from envhub.sdk.messages import Message, ToolCall
from envhub.terminal import brief

CallKey: TypeAlias = tuple[str, str]
"""A tool's name, and its arguments as JSON that is the same for equal calls."""
_OWN_SHOWN, _OTHERS_SHOWN, _MOST_SEARCHED, _LONGEST_SHOWN = 4, 4, 2000, 4000


class RecordedCall(NamedTuple):
    key: CallKey
    result: str


def key_of(call: ToolCall) -> CallKey:
    if (arguments := arguments_of(call)) is None:
        return call.name, call.arguments
    plain = json.loads(json.dumps(arguments), parse_float=_number)
    return call.name, json.dumps(plain, sort_keys=True, ensure_ascii=False)


def _number(text: str) -> float:
    return int(value) if (value := float(text)).is_integer() else value


def recorded_calls(messages: Sequence[Message]) -> Iterator[RecordedCall]:
    """Pair each call with its result: by its id, or else in order. Parallel calls may have a message each."""
    waiting: list[ToolCall] = []
    for at, message in enumerate(messages):
        if message.role == "assistant":
            waiting = [*(waiting if messages[at - 1].role == "assistant" else ()), *message.tool_calls]
        elif message.role == "tool" and waiting:
            place = next((place for place, call in enumerate(waiting) if call.id == message.tool_call_id), 0)
            yield RecordedCall(key_of(waiting.pop(place)), message.text)


class RecordedTools:
    def __init__(self, conversations: Sequence[Conversation]) -> None:
        results: dict[CallKey, Counter[str]] = defaultdict(Counter)
        self._examples: dict[str, dict[CallKey, tuple[frozenset[str], RecordedCall]]] = defaultdict(dict)
        for conversation in conversations:
            for call in recorded_calls(conversation.messages):
                results[call.key][call.result] += 1
                examples = self._examples[call.key[0]]
                if conversation.split == "train" and len(examples) < _MOST_SEARCHED:
                    examples.setdefault(call.key, (_words(call.key), call))
        self._count = len(results)
        commonest = {key: min(seen, key=lambda text: (-seen[text], text)) for key, seen in results.items()}
        # A call such as read(id="m1") means something else in each conversation, so it has no usual result.
        self._usual = {key: text for key, text in commonest.items() if 2 * results[key][text] >= results[key].total()}

    def stamp(self) -> str:
        """Hash the calls and their results."""
        return digest(sorted(digest([key, result]) for key, result in self._usual.items()))

    def __len__(self) -> int:
        return self._count

    def result(self, key: CallKey, own: Sequence[RecordedCall], times_before: int) -> str | None:
        """Return what the call got in this conversation, in order if it recurs, or else its usual result in others."""
        results = [call.result for call in own if call.key == key]
        return results[min(times_before, len(results) - 1)] if results else self._usual.get(key)

    def similar(self, key: CallKey, own: Sequence[RecordedCall]) -> list[dict[str, Any]]:
        """Return the tool's calls that share most words with this one: the conversation's own, then train's."""
        words = _words(key)

        def overlap(example: tuple[frozenset[str], RecordedCall]) -> float:
            return len(words & example[0]) / (len(words | example[0]) or 1)

        of_the_tool = [(_words(call.key), call) for call in own if call.key[0] == key[0]]
        nearest = heapq.nlargest(_OWN_SHOWN, of_the_tool, key=overlap)
        nearest += heapq.nlargest(_OTHERS_SHOWN, self._examples.get(key[0], {}).values(), key=overlap)
        calls = dict.fromkeys(call for _, call in nearest)
        return [{"arguments": call.key[1], "result": _shortened(call.result)} for call in calls]


def _words(key: CallKey) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", key[1].casefold()))


def _shortened(result: str) -> str:
    return result if len(result) <= _LONGEST_SHOWN else brief(result, _LONGEST_SHOWN)
