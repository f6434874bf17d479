"""Whole logged conversations as episodes, with tools that answer from the log."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from envhub.data.rows import warn_of
from envhub.errors import InputError
from envhub.file_env.reading import Conversation
from envhub.file_env.recorded_tools import CallKey, RecordedTools, key_of, recorded_calls
from envhub.file_env.tasks import TaskMaker, Turn
from envhub.hashing import digest
from envhub.parts.tool_simulator import ToolSimulator
from envhub.rewards.tool_calls import arguments_of
from envhub.sdk.messages import Message, ToolCall
from envhub.sdk.tool_env import refusal_of
from envhub.sdk.tools import failure, problems_with, schema_problem

_FINAL_SHARE = 0.9
"""A tool gives the final answer if this share of its calls end their conversation."""


@dataclass(frozen=True)
class Log:
    conversations: dict[str, Conversation]
    """By task."""
    tools: RecordedTools
    final_tools: frozenset[str]

    @cached_property
    def stamp(self) -> str:
        return digest([self.tools.stamp(), sorted(self.final_tools)])


def last_turns(conversations: Sequence[Conversation], maker: TaskMaker) -> tuple[list[Turn], frozenset[str]]:
    """Return the last turn of each finished conversation, and the tools that end one.

    A log has a line for each request, so a conversation that a longer one goes on from is left out.
    """
    ends: dict[str, Turn] = {}
    continued: set[str] = set()
    for conversation in conversations:
        *earlier, last = maker.turns(conversation)
        continued.update(turn.digest for turn in earlier)
        ends.setdefault(last.digest, last)
    whole = [turn for digest, turn in ends.items() if digest not in continued]
    replies = (turn.conversation.messages[place] for turn in whole for place in turn.conversation.turns)
    calls = Counter(call.name for reply in replies for call in reply.tool_calls)
    closing = Counter(call.name for turn in whole for call in turn.reply.tool_calls)
    final = frozenset(name for name, count in closing.items() if count >= _FINAL_SHARE * calls[name])

    def is_finished(turn: Turn) -> bool:
        return all(call.name in final for call in turn.reply.tool_calls)

    warn_of(
        [turn.conversation.where for turn in whole if not is_finished(turn)], "it has no final answer, and is left out"
    )
    if not (finished := list(filter(is_finished, whole))):
        raise InputError("No conversation in the file reaches a final answer. Leave out episode=conversation.")
    return finished, final


def _is_preamble(message: Message, following: Message) -> bool:
    """Say whether this is a text such as "Let me check", which nobody answers."""
    return message.role == "assistant" and not message.tool_calls and following.role in ("assistant", "tool")


class Episode:
    """The other side of one conversation: its tools, and its user, who says what the log has in order."""

    def __init__(self, task: str, log: Log, simulator: ToolSimulator | None) -> None:
        self._task, self._log, self._simulator = task, log, simulator
        conversation = log.conversations[task]
        logged = conversation.messages[conversation.turns[0] : conversation.turns[-1] + 1]
        played = [message for message, following in pairwise(logged) if not _is_preamble(message, following)]
        self.steps = [one.model_copy(update={"reasoning": None}) for one in played if one.role == "assistant"]
        """What the log's assistant said before its final answer."""
        self._own = list(recorded_calls(played))
        self._tools = {tool.name: tool for tool in conversation.tools}
        self._after_text: list[list[Message]] = []
        self._after_call: dict[CallKey, list[list[Message]]] = defaultdict(list)
        said: list[Message] = []
        for message in played:
            if message.role == "assistant" and message.tool_calls:
                self._after_call[key_of(message.tool_calls[-1])].append(said := [])
            elif message.role == "assistant":
                self._after_text.append(said := [])
            elif message.role != "tool":
                said.append(message)
        self._made: Counter[CallKey] = Counter()
        self._counts = dict.fromkeys(("tool_errors", "unseen", "simulated"), 0)

    def is_final(self, reply: Message) -> bool:
        if not reply.tool_calls:
            return not self._after_text
        is_logged_step = any(call.key == key_of(reply.tool_calls[0]) for call in self._own)
        return not is_logged_step and any(call.name in self._log.final_tools for call in reply.tool_calls)

    def respond(self, reply: Message) -> list[Message]:
        if not reply.tool_calls:
            return self._after_text.pop(0)
        results = [Message.tool(self._result(call, place), call.id) for place, call in enumerate(reply.tool_calls)]
        said = self._after_call[key_of(reply.tool_calls[-1])]
        return results + (said.pop(0) if said else [])

    def metrics(self) -> dict[str, float]:
        """Count the calls and the errors. `unseen` and `simulated` are shares of the calls."""
        calls = self._made.total()
        shares = {name: self._counts[name] / (calls or 1) for name in ("unseen", "simulated")}
        return {"tool_calls": calls, "tool_errors": self._counts["tool_errors"], **shares}

    def _result(self, call: ToolCall, place: int) -> str:
        key = key_of(call)
        self._made[key] += 1
        refusal = refusal_of(call, place, self._tools)
        if refusal is None and (logged := self._log.tools.result(key, self._own, self._made[key] - 1)) is not None:
            return logged
        self._counts["unseen"] += 1
        refusal = refusal or self._bad_arguments(call)
        if refusal or self._simulator is None:
            self._counts["tool_errors"] += 1
            return failure(refusal or "there is no result for this call. Try other arguments.").text
        self._counts["simulated"] += 1
        tool = self._tools[call.name]
        return self._simulator.result(self._task, tool, key[1], lambda: self._log.tools.similar(key, self._own))

    def _bad_arguments(self, call: ToolCall) -> str | None:
        schema = self._tools[call.name].parameters
        if (arguments := arguments_of(call)) is None:
            return f"the arguments of {call.name} are not a JSON object."
        problems = [] if schema_problem(schema) else problems_with(arguments, schema)
        return f"bad arguments for {call.name}. {'; '.join(problems)}." if problems else None
