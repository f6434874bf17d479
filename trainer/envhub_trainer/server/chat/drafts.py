"""What a stream may send of a reply that is still being drawn."""

import re
from collections.abc import Sequence

from envhub.sdk.messages import Message, Observation
from envhub_trainer.tokens.parsing import parse_bare
from envhub_trainer.tokens.renderer import Renderer

_UNFINISHED_TAG = re.compile(r"[<\[◁]\S{0,48}\Z")
_PROMPT_TOKENS_READ = 64  # A parser looks at the prompt's end only, for a thought that the template opened.
_READINGS = 256


class Draft:
    """The sampler's thread appends to `sampled`, and another reads it with the parser of finished replies."""

    def __init__(self, renderer: Renderer, seen: Observation, prompt: Sequence[int], is_led: bool) -> None:
        """With `is_led`, the prompt ends in the start of a tool call, so none of the reply is text."""
        self.sampled: list[int] = []
        self.input_tokens = len(prompt)
        self._renderer, self._seen, self._is_led = renderer, seen, is_led
        self._prompt_end = renderer.codec.decode(prompt[-_PROMPT_TOKENS_READ:])
        self._tokens_read = 0

    def settled(self) -> Message | None:
        """Return the reasoning and text that later tokens will not change, or None if there is nothing new to read."""
        sampled = self.sampled[:]
        # Each reading takes the whole reply, so those of a very long one are spaced out.
        if self._is_led or len(sampled) <= self._tokens_read + self._tokens_read // _READINGS:
            return None
        self._tokens_read = len(sampled)
        renderer, seen = self._renderer, self._seen
        text = renderer.codec.decode([token for token in sampled if token not in renderer.stop_ids])
        text = _before_stops(text.rstrip("\ufffd"), seen.stop)  # A character may take several tokens.
        if tag := _UNFINISHED_TAG.search(text):
            text = text[: tag.start()]
        tools = () if seen.tool_choice == "none" else seen.tools
        reply = renderer.template.parse(text, self._prompt_end, tools)
        may_be_call = tools and renderer.template.parse is parse_bare and reply.text.lstrip().startswith("{")
        said = "" if may_be_call else self._before_controls(reply.text)
        thought = reply.reasoning if said else self._before_controls(reply.reasoning or "")
        return reply.model_copy(update={"content": said, "reasoning": thought})

    def _before_controls(self, text: str) -> str:
        """A control token may open a part that the parser will know only once it ends. Parsers also strip spaces."""
        return self._renderer.codec.control_pattern.split(text, 1)[0].rstrip()


def _before_stops(text: str, stops: Sequence[str]) -> str:
    """Cut a text at its first stop string, or at an ending that may become one."""
    end = len(text)
    for stop in stops:
        starts = range(max(0, len(text) - len(stop) + 1), len(text))
        begun = (start for start in starts if text[start] == stop[0] and stop.startswith(text[start:]))
        end = min(end, text.index(stop) if stop in text else next(begun, end))
    return text[:end]
