"""Compact prompts: the part of a request that never changes, which a trained model can do without.

Nothing here loads torch.
"""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from envhub.files import read_versioned, write_versioned
from envhub.sdk.messages import Message, Observation, ToolSchema
from envhub.terminal import counted

FILE, FORMAT = "compact.json", 1
_MAX_FILE_BYTES = 64 << 20
_SHARES = (1.0, 0.9, 0.5)
"""How many of the requests a fixed part may be asked to cover. The share that saves most is taken."""
_SENTENCE_END = re.compile(r"(?<=\n)|(?<=[.!?] )")

log = logging.getLogger(__name__)


class FixedPrompt(BaseModel):
    """What a compact model's prompts leave out."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    system: str = ""
    """The whole system prompt, or if a part of it varies, the text before that part."""
    system_end: str | None = None
    """The text after the part that varies. None if nothing does."""
    tools: tuple[ToolSchema, ...] = ()

    @classmethod
    def find(cls, requests: Sequence[Observation]) -> Self | None:
        """Find the system prompt and the tools that at least half of the requests share. None if there are none."""
        least = max(len(requests) / 2, min(len(requests), 2))
        prompts = [request.messages[0].text for request in requests if request.messages[0].role == "system"]
        candidates = [cls(**_shared_text(prompts, max(share * len(requests), least))) for share in _SHARES]
        best = max(candidates, key=lambda fixed: sum(len(text) - len(fixed.kept_of(text)) for text in prompts))
        offers = Counter(frozenset(request.tools) for request in requests if request.tools)
        usual = next((tools for tools, count in offers.most_common(1) if count >= least), frozenset())
        tools = next((request.tools for request in requests if frozenset(request.tools) == usual), ())
        return best.model_copy(update={"tools": tools}) if best.has_system or tools else None

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Read what the adapter in `folder` leaves out. None if it is not compact."""
        if not (file := folder / FILE).exists():
            return None
        return read_versioned(cls, file, FORMAT, _MAX_FILE_BYTES, "Every checkpoint of its run has a copy.")

    def write(self, folder: Path) -> None:
        write_versioned(self, folder / FILE, FORMAT)

    @property
    def has_system(self) -> bool:
        return bool(self.system or self.system_end)

    def __str__(self) -> str:
        size = counted(len(self.system) + len(self.system_end or ""), "character")
        system = f"the system prompt ({size})" if self.system_end is None else f"{size} of the system prompt"
        parts = [system] * self.has_system + [f"the schemas of {counted(len(self.tools), 'tool')}"] * bool(self.tools)
        return " and ".join(parts)

    def kept_of(self, system: str) -> str:
        """Return what is left of a system prompt. Of another prompt, that is all of it."""
        if self.system_end is None:
            return "" if system == self.system else system
        rest = system.removeprefix(self.system)
        matches = system.startswith(self.system) and rest.endswith(self.system_end)
        return rest.removesuffix(self.system_end) if matches else system


class Compactor:
    """Takes a fixed prompt out of requests. It warns once of another system prompt, and once of other tools."""

    def __init__(self, fixed: FixedPrompt, blank_system: bool) -> None:
        self.fixed = fixed
        self.blank_system = blank_system
        """Whether an empty system message is needed, to keep the chat template from adding its own."""
        self._warned: set[str] = set()

    def __call__(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema]
    ) -> tuple[Sequence[Message], Sequence[ToolSchema]]:
        fixed = self.fixed
        if len(tools) == len(fixed.tools) and all(tool in tools for tool in fixed.tools):
            tools = ()
        elif tools and fixed.tools:
            self._warn("other tools")
        if fixed.has_system and messages[0].role == "system":
            kept = fixed.kept_of(messages[0].text)
            if kept and kept == messages[0].text:
                self._warn("another system prompt")
            # A chat of nothing else still needs a message.
            messages = [Message.system(kept), *messages[1:]] if kept or len(messages) == 1 else messages[1:]
        if self.blank_system and not tools and messages[0].role != "system":
            messages = [Message.system(""), *messages]
        return messages, tools

    def _warn(self, what: str) -> None:
        if what not in self._warned:
            self._warned.add(what)
            log.warning(
                "A request has %s than this compact model leaves out, so that part goes to the model in full. "
                "It is slower, and the answer may be worse.",
                what,
            )


def _shared_text(prompts: Sequence[str], least: float) -> dict[str, Any]:
    """Return the whole sentences that at least `least` prompts start and end with, as fields of a FixedPrompt."""
    sentences = Counter({tuple(_SENTENCE_END.split(text)): count for text, count in Counter(prompts).items()})
    start, rests = _shared_start(sentences, least)
    if not any(rests):
        return {"system": "".join(start)}
    end, _ = _shared_start(Counter({rest[::-1]: count for rest, count in rests.items()}), least)
    return {"system": "".join(start), "system_end": "".join(reversed(end))} if any(start + end) else {}


def _shared_start(texts: Counter[tuple[str, ...]], least: float) -> tuple[list[str], Counter[tuple[str, ...]]]:
    """Return the longest start of at least `least` texts, and what follows it in each of them."""
    start: list[str] = []
    matching = list(texts.items())
    while True:
        following: Counter[str] = Counter()
        for text, count in matching:
            if len(text) > len(start):
                following[text[len(start)]] += count
        if not following or (usual := following.most_common(1)[0])[1] < least:
            return start, Counter({text[len(start) :]: count for text, count in matching})
        matching = [(text, count) for text, count in matching if text[len(start) : len(start) + 1] == usual[:1]]
        start.append(usual[0])
