"""Writing an answer, whole or as a stream of server-sent events. Each protocol has a subclass of `Writer`."""

import json
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from envhub.sdk.messages import Message

STREAM = "text/event-stream"

Part: TypeAlias = Literal["reasoning", "text"]
Events: TypeAlias = Iterator[Mapping[str, Any]]


@dataclass(frozen=True)
class Reply:
    message: Message
    cut_off: bool = False
    stop: str | None = None
    """The stop string that ended it."""
    logprobs: Sequence[tuple[str, float]] | None = None
    """Each token's text and log-probability, if they were asked for."""
    extras: Mapping[str, Any] = field(default_factory=dict)
    """What the training server adds to a choice of chat completions."""


@dataclass(frozen=True)
class Answer:
    replies: Sequence[Reply]
    input_tokens: int = 0
    output_tokens: int = 0


class Writer(ABC):
    """Writes one answer. A stream is `start`, any number of `progress`, and then `finish` or `fail`."""

    def __init__(self, name: str, created: int, streams: bool) -> None:
        self.name, self.created, self.streams = name, created, streams
        self._sent: defaultdict[tuple[int, Part], str] = defaultdict(str)

    def whole(self, answer: Answer) -> tuple[str, str]:
        """Return the body and the media type of an answer that is already complete."""
        if self.streams:
            return self.start(answer.input_tokens) + self.finish(answer), STREAM
        return json.dumps(self._body(answer)), "application/json"

    def start(self, input_tokens: int) -> str:
        return self._framed(self._opening(input_tokens))

    def progress(self, index: int, so_far: Message) -> str:
        """Return the events for what an unfinished reply has gained since the last call."""
        return self._framed(self._gains(index, so_far, is_final=False))

    def finish(self, answer: Answer) -> str:
        rest, replies = "", []
        for index, reply in enumerate(answer.replies):
            rest += self._framed(self._gains(index, reply.message, is_final=True))
            sent = {"content": self._sent[index, "text"], "reasoning": self._sent[index, "reasoning"] or None}
            replies.append(replace(reply, message=reply.message.model_copy(update=sent)))
        return rest + self._framed(self._closing(replace(answer, replies=replies)))

    def fail(self, message: str, status: int) -> str:
        return self._framed(iter([self._failure(message, status)]))

    def _gains(self, index: int, message: Message, is_final: bool) -> Events:
        parts: dict[Part, str] = {"reasoning": message.reasoning or "", "text": message.text}
        if self._sent[index, "text"]:  # A late </think> turns text into reasoning, but it has gone out as text.
            del parts["reasoning"]
        for part, now in parts.items():
            sent = self._sent[index, part]
            # A parser strips the text beside a tool call, whose start may have gone out with its spaces.
            known = next((start for start in (sent, sent.lstrip()) if now.startswith(start)), None)
            if (known is not None or is_final) and (gain := now[len(known or "") :]):
                yield from self._delta(index, part, gain)
                self._sent[index, part] += gain

    def _framed(self, events: Events) -> str:
        return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)

    @abstractmethod
    def _body(self, answer: Answer) -> dict[str, Any]: ...

    @abstractmethod
    def _opening(self, input_tokens: int) -> Events: ...

    @abstractmethod
    def _delta(self, index: int, part: Part, text: str) -> Events: ...

    @abstractmethod
    def _closing(self, answer: Answer) -> Events:
        """The replies' reasoning and text have gone out by now, and their tool calls have not."""

    @abstractmethod
    def _failure(self, message: str, status: int) -> dict[str, Any]: ...


def read_events(body: str) -> list[dict[str, Any]]:
    """Return the events of a stream that a `Writer` wrote. A plain body is one event."""
    if body.startswith("{"):
        return [json.loads(body)]
    return [json.loads(line.removeprefix("data: ")) for line in body.split("\n") if line.startswith("data: {")]
