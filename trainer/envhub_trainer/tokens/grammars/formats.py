"""What a chat template writes around an answer and around tool calls. It is found by rendering examples."""

import re
from dataclasses import dataclass
from functools import lru_cache

from envhub.errors import InputError
from envhub.sdk.messages import Message, ToolCall
from envhub.sdk.trajectory import shared_length
from envhub_trainer.tokens.grammars.arguments import SYNTAXES, Syntax
from envhub_trainer.tokens.renderer import Renderer

THOUGHTS = (("<think>", "</think>", "\n\n"), ("<|channel>thought", "<channel|>", ""), ("[THINK]", "[/THINK]", ""))
"""What opens a thought, what closes it, and what comes between it and the reply."""

_USER, _ANSWER, _NAME = Message.user("Probe question"), "Probe answer", "probe_tool"
_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
_GO_WITHOUT = "Leave constrain off, which in training is -o constrain=false."
_RENDERERS_KEPT = 8


@dataclass(frozen=True)
class CallFormat:
    """Calls are written as `opening name middle arguments`, then `separator name middle arguments`, then `closing`."""

    opening: str
    middle: str
    separator: str | None
    """None if a turn has one call at most."""
    closing: str
    syntax: Syntax

    @property
    def tag(self) -> str:
        """What `opening` starts with, which tells a call from text. Bare JSON has none."""
        return match[0] if (match := _TAG.match(self.opening)) else ""


@lru_cache(_RENDERERS_KEPT)
def answer_closing(renderer: Renderer) -> str:
    """Return what ends a plain answer."""
    before, _, after = _written(renderer, Message.assistant(_ANSWER)).partition(_ANSWER)
    if before.strip():
        raise InputError(
            f"envhub has no grammar for this model's answers, which begin with {before.strip()!r}. {_GO_WITHOUT}"
        )
    return after.strip(" ")


@lru_cache(_RENDERERS_KEPT)
def call_format(renderer: Renderer) -> CallFormat:
    calls = [ToolCall(_NAME, {"word": "here"}, id=f"c0000000{number}") for number in range(2)]
    one = _written(renderer, Message.assistant("", calls[:1]))
    try:
        two = _written(renderer, Message.assistant("", calls))
    except InputError:
        two = one
    for syntax in SYNTAXES:
        parts = re.fullmatch(f"(.*){_NAME}(.*){re.escape(syntax.example)}(.*)", one, re.DOTALL)
        if parts and calls[0].id not in one:
            opening, middle, closing = parts.groups()
            call = re.escape(_NAME + middle + syntax.example)
            several = re.fullmatch(f"{re.escape(opening)}{call}(.*){call}{re.escape(closing)}", two, re.DOTALL)
            return CallFormat(opening, middle, several[1] if several else None, closing, syntax)
    raise InputError(f"envhub has no grammar for this model's tool calls, which look like {one!r}. {_GO_WITHOUT}")


def _written(renderer: Renderer, reply: Message) -> str:
    """Return a reply as the template writes it, with no thought before it.

    It ends with its stop token, unless that is the end of text, which llguidance adds to every grammar.
    """
    encode, render = renderer.codec.encode, renderer.template.render
    whole = encode(render([_USER, reply], (), reply=False))
    ids = whole[shared_length(encode(render([_USER], ())), whole) :]
    stop = next((place for place, token in enumerate(ids) if token in renderer.stop_ids), None)
    if stop is not None:
        ids = ids[: stop + (ids[stop] != renderer.tokenizer.eos_token_id)]
    written = renderer.codec.decode(ids)
    for _, closing, _ in THOUGHTS:
        written = written.rpartition(closing)[2]
    return written.lstrip()
