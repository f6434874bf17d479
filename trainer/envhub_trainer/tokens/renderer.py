"""Observations to prompt ids, and sampled ids to messages. Ids that were already used are reused, not rebuilt."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Self

from envhub.errors import InputError
from envhub.llm.tool_calls import call_arguments
from envhub.sdk.messages import Message, Observation, ToolCall, as_action
from envhub.sdk.trajectory import Call, Tokens, shared_length
from envhub_trainer.tokens.abridging import abridged
from envhub_trainer.tokens.compact import FixedPrompt
from envhub_trainer.tokens.parsing import opens_thought
from envhub_trainer.tokens.template import Template

_MARK = "envhub_argument"
_ABRIDGED_FROM = 16  # Messages.
_CALLS_TRIED = 8

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Prompt:
    ids: tuple[int, ...]
    text: str
    messages: Sequence[Message]
    """What `text` was rendered from. Of a long conversation they are an abridged form, which ends alike."""
    lead: str = ""
    """The start of a tool call that is forced. It ends `ids`, and is part of the reply."""


class Renderer:
    def __init__(self, tokenizer: Any, options: Mapping[str, Any] | None = None, stop_ids: Iterable[int] = ()) -> None:
        self.tokenizer = tokenizer
        self.template = Template(tokenizer, options or {})
        self.codec = self.template.codec
        ends = {*stop_ids, tokenizer.eos_token_id, *(self.codec.control[text] for text in self.template.closers)}
        self.stop_ids: frozenset[int] = frozenset(token for token in ends if token is not None)
        self._left_out_reasoning = False
        self._abridges: bool | None = None
        """Whether the template has treated abridged conversations as it does whole ones. None until it is tried."""

    def compacted(self, fixed: FixedPrompt | None) -> Self:
        """Return a renderer whose prompts leave out `fixed`. It still takes whole observations, and parses by them."""
        if fixed is None:
            return self
        compact = copy(self)
        compact.template = self.template.compacted(fixed)
        return compact

    def prompt(self, observation: Observation, earlier: Sequence[Call] = (), context: int | None = None) -> Prompt:
        """Return the ids to sample from: an earlier call's ids plus a new suffix where that is faithful, or else fresh.

        A prompt that is far over `context` tokens raises ContextOverflow, and is not tokenized whole.
        """
        messages, tools = observation.messages, observation.tools
        extended = (call for call in reversed(earlier) if call.tokens and _extends(observation, call))
        latest = list(islice(extended, 1))
        if latest and len(messages) >= _ABRIDGED_FROM and (prompt := self._abridged(observation, latest[0], context)):
            return prompt
        text = self.template.render(messages, tools)
        for call in islice(chain(latest, extended), _CALLS_TRIED):
            if ids := self._continue(call, self.template.render(call.observation.messages, tools), text, context):
                return Prompt(ids, text, messages)
        return Prompt(tuple(self.codec.encode(text, context)), text, messages)

    def reply(self, observation: Observation, prompt: Prompt, sampled: Sequence[int]) -> Message:
        text = self.codec.decode(self._without_stop(sampled))
        end = min((text.index(stop) for stop in observation.stop if stop in text), default=len(text))
        return as_action(self._parse(prompt.lead + text[:end], prompt.text, observation), len(observation.messages))

    def forcing(self, observation: Observation, prompt: Prompt, tool: str | None) -> Prompt:
        """The prompt, followed by the start of a call: up to the tool's name, or for a given tool past it."""
        name = tool or observation.tools[0].name
        example = as_action(Message.assistant("", [ToolCall(name, {_MARK: "x"})]), len(observation.messages))
        head = self.codec.decode(self._spelled(observation, example, prompt)).partition(_MARK)[0]
        start = head.rindex(name)
        opening = re.match(r'.*"(?:arguments|parameters)":|.?', head[start + len(name) :], re.DOTALL)
        lead = head[: start + len(name)] + (opening[0] if opening else "") if tool else head[:start]
        return Prompt((*prompt.ids, *self._after(prompt, lead)), prompt.text, prompt.messages, lead)

    def written(
        self,
        observation: Observation,
        reply: Message,
        earlier: Sequence[Call] = (),
        think_tags: bool = True,
        context: int | None = None,
    ) -> Tokens:
        """The prompt that sampling would use, and the ids that give `reply` after it, with their stop token.

        With `think_tags`, a template that knows no reasoning gets the reply's in <think> tags.
        """
        prompt = self.prompt(observation, earlier, context)
        ids = self._spelled(observation, reply, prompt, think_tags)
        if _substance(self.reply(observation, prompt, ids)) != _substance(reply):
            raise InputError("The model's chat template cannot write this reply so that it reads back the same.")
        return Tokens(prompt.ids, tuple(ids), (0.0,) * len(ids), 0)

    def _spelled(self, observation: Observation, reply: Message, prompt: Prompt, think_tags: bool = False) -> list[int]:
        text, stops = self._turn(observation, reply, prompt)
        if reply.reasoning:
            bare, _ = self._turn(observation, reply.model_copy(update={"reasoning": None}), prompt)
            text = self._with_reasoning(reply.reasoning, text, bare, prompt, think_tags)
        return self._after(prompt, text) + ([] if stops else [self.tokenizer.eos_token_id])

    def _with_reasoning(self, reasoning: str, text: str, bare: str, prompt: Prompt, think_tags: bool) -> str:
        """Return a turn to learn, given the template's `text` for it and the `bare` text without its reasoning."""
        thinking_is_off = prompt.text.rstrip().endswith("</think>")
        if text != bare and not thinking_is_off:
            return text
        if opens_thought(prompt.text) or (think_tags and not thinking_is_off and not self.template.has_reasoning):
            thought = self.codec.mask(reasoning.strip("\n"))
            answer = bare.removeprefix("<think>").lstrip("\n").removeprefix("</think>").lstrip("\n")
            return ("" if opens_thought(prompt.text) else "<think>\n") + f"{thought}\n</think>\n\n{answer}"
        if not self._left_out_reasoning:
            log.warning("The chat template has no place for the reasoning of some replies, so it is not learned.")
        self._left_out_reasoning = True
        return bare

    def _turn(self, observation: Observation, reply: Message, prompt: Prompt) -> tuple[str, bool]:
        """Return what the template writes after the prompt for this reply, and whether a stop token ends it."""
        whole = self.template.render((*prompt.messages, reply), observation.tools, reply=False)
        controls = list(self.codec.control_pattern.finditer(whole))
        # A prompt may end in text that a finished turn lacks, such as an empty thought.
        start = shared_length(prompt.text, whole)
        start = next((match.start() for match in controls if match.start() < start < match.end()), start)
        stops = (
            match for match in controls if match.start() >= start and self.codec.control[match[0]] in self.stop_ids
        )
        stop = next(stops, None)
        return whole[start : stop.end() if stop else None], stop is not None

    def _after(self, prompt: Prompt, text: str) -> list[int]:
        """Encoded in its place where the seam allows, because some tokenizers add a space to a text's start."""
        before, together = self.codec.encode(prompt.text), self.codec.encode(prompt.text + text)
        return together[len(before) :] if together[: len(before)] == before else self.codec.encode(text)

    def _parse(self, text: str, prompt: str, observation: Observation) -> Message:
        return self.template.parse(text, prompt, () if observation.tool_choice == "none" else observation.tools)

    def _without_stop(self, sampled: Sequence[int]) -> Sequence[int]:
        return sampled[:-1] if sampled and sampled[-1] in self.stop_ids else sampled

    def _abridged(self, observation: Observation, call: Call, context: int | None) -> Prompt | None:
        """Build on a call's ids without rendering the whole conversation. None if the template rewrites its history.

        The whole one is still compared the first time, and each time that it doubles in length.
        """
        if self._abridges is False:
            return None
        seen, tools = call.observation.messages, observation.tools
        messages = (*(kept := abridged(seen)), *observation.messages[len(seen) :])
        try:
            before, text = self.template.render(kept, tools), self.template.render(messages, tools)
        except InputError:
            return None
        ids = self._continue(call, before, text, context) or self._with_new_ending(call, before, text, context)
        doubled = len(observation.messages).bit_length() > len(seen).bit_length()
        if ids and len(kept) < len(seen) and (doubled or not self._abridges):
            whole = self.template.render(seen, tools), self.template.render(observation.messages, tools)
            self._abridges = _change(*whole) == _change(before, text) and self._abridges in (None, True)
        return Prompt(ids, text, messages) if ids and self._abridges is not False else None

    def _with_new_ending(self, call: Call, before: str, text: str, context: int | None) -> tuple[int, ...] | None:
        """Return `text` as the call's prompt with its last turn encoded afresh, if nothing else was rewritten."""
        assert call.tokens
        controls = list(self.codec.control_pattern.finditer(before))
        start = next(
            (match.start() for match in reversed(controls) if self.codec.control[match[0]] in self.stop_ids), 0
        )
        ending = tuple(self.codec.encode(before[start:]))
        if not start or text[:start] != before[:start] or call.tokens.prompt[-len(ending) :] != ending:
            return None
        return (*call.tokens.prompt[: -len(ending)], *self.codec.encode(text[start:], context))

    def _continue(self, call: Call, before: str, text: str, context: int | None) -> tuple[int, ...] | None:
        """Return `text` as the call's ids plus a suffix. None if the template rewrote `before` or the reply."""
        assert call.tokens
        if not text.startswith(before):
            return None
        controls = self.codec.control_pattern.finditer(text, len(before))
        end = next((match.start() for match in controls if self.codec.control[match[0]] in self.stop_ids), None)
        if end is None:
            return None
        body = self._without_stop(call.tokens.sampled)
        kept = self._parse(self.codec.unmask(text[len(before) : end]), before, call.observation)
        if _gist(kept) != _gist(self._parse(self.codec.decode(body), before, call.observation)):
            return None
        # The suffix opens with the template's own end of turn, which also closes a reply cut at the token limit.
        return (*call.tokens.prompt, *body, *self.codec.encode(text[end:], context))


def _extends(observation: Observation, call: Call) -> bool:
    context = (*call.observation.messages, call.reply)
    return observation.tools == call.observation.tools and observation.messages[: len(context)] == context


def _change(before: str, after: str) -> tuple[str, str]:
    """Return what is taken from the end of one text, and what is then added, to make the other."""
    shared = shared_length(before, after)
    return before[shared:], after[shared:]


def _gist(message: Message) -> tuple[str, str | None, int]:
    """What a template must keep of a reply. It may still trim it, or respace its JSON."""
    return message.text.strip(), message.reasoning and message.reasoning.strip(), len(message.tool_calls)


def _substance(message: Message) -> object:
    """What an environment acts on. Some templates drop the text beside a call, or take thinking out of the text."""
    calls = [(call.name, call_arguments(call)) for call in message.tool_calls]
    return calls or message.text.rpartition("</think>")[2].strip()
