"""The rewards that need no model."""

import json
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, field_validator

from envhub.errors import InputError
from envhub.rewards.answers import MAX_ANSWER_CHARS, final_answer, is_bound, one_number, says, undressed
from envhub.rewards.maths import as_expression, compare
from envhub.sdk.explanation import Explained, Explanation
from envhub.sdk.messages import Message, as_messages
from envhub.sdk.tasks import Task
from envhub.sdk.tools import problems_with, schema_problem
from envhub.terminal import brief

_QUOTED_CHARS = 200


class _Reward(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, populate_by_name=True)

    weight: float = 1.0
    name: str | None = None

    @property
    def bounds(self) -> tuple[float, float]:
        return min(0.0, self.weight), max(0.0, self.weight)

    def _part(
        self, score: float, why: str, expected: str | None = None, confused: tuple[str, str] | None = None
    ) -> dict[str, float]:
        name, reward = self.name or type(self).__name__.lower(), self.weight * score + 0.0
        return Explained({name: reward}, Explanation(f"{why} So {name} is {reward:.3g}.", expected, confused))


class Compared(_Reward):
    field: str = "answer"
    """The task's attribute that holds the right answer."""

    def _reference(self, task: Task) -> Any:
        reference = getattr(task, self.field, None)
        if reference is None or reference == "":
            raise InputError(f"Task {task.id!r} has no `{self.field}` for {type(self).__name__} to compare with.")
        return reference

    def _references(self, task: Task) -> list[str]:
        reference = self._reference(task)
        return list(map(str, reference if isinstance(reference, list) else [reference]))

    def _matched(self, task: Task, right: bool, read: str, confused: tuple[str, str] | None = None) -> dict[str, float]:
        why = f"The answer was read as {read}, which {'matches' if right else 'does not match'}."
        return self._part(right, why, " or ".join(self._references(task)), None if right else confused)


class Exact(Compared):
    """The reply or its final answer is the reference, or one of a list of them, apart from case and dressing."""

    case_sensitive: bool = False

    def __call__(self, task: Task, answer: Any) -> dict[str, float]:
        references, given = self._references(task), final_answer(str(answer))
        right = any(says(str(answer), one, self.case_sensitive) for one in references)
        label = brief(undressed(given), _QUOTED_CHARS)
        wanted = " or ".join(references)
        confused = (wanted, label) if self.case_sensitive else (wanted.lower(), label.lower())
        return self._matched(task, right, _quoted(given), confused)


class Numeric(Compared):
    """The final answer holds one number, and it is a reference's. A working such as "2 + 3 = 5" counts as 5."""

    tolerance: float = Field(default=0.0, ge=0)
    relative: float = Field(default=0.0, ge=0)

    def __call__(self, task: Task, answer: Any) -> dict[str, float]:
        given, paid = one_number(str(answer)), False
        for reference in self._references(task):
            if (right := one_number(reference)) is None:
                raise InputError(f"Task {task.id!r}: its {self.field}, {reference[:80]!r}, is not one number.")
            allowed = max(Fraction(str(self.tolerance)), Fraction(str(self.relative)) * abs(right))
            is_hedged = is_bound(str(answer)) and not is_bound(reference)
            paid |= given is not None and abs(given - right) <= allowed and not is_hedged
        final = _quoted(final_answer(str(answer)))
        return self._matched(task, paid, final if given is not None else f"{final}, without one plain number")


class Math(Compared):
    """The final answer and the reference, or one of a list, are equal as mathematics. It needs the `math` extra.

    Both may be LaTeX or plain text. An answer that cannot be compared in `seconds` of CPU time earns nothing.
    """

    seconds: float = Field(default=5.0, gt=0, le=600)

    def __call__(self, task: Task, answer: Any) -> dict[str, float]:
        given = as_expression(final_answer(str(answer)))
        for reference in self._references(task):
            verdict = compare(as_expression(final_answer(reference)), given, self.seconds)
            if verdict == "unreadable reference":
                raise InputError(f"Task {task.id!r}: its {self.field}, {reference[:80]!r}, cannot be read as maths.")
            if verdict == "equal":
                return self._matched(task, True, _quoted(given))
        return self._matched(task, False, _quoted(given))


class Pattern(_Reward):
    """The whole reply matches a regular expression, in which a dot also matches a line end."""

    regex: str

    def __init__(self, regex: str, **settings: Any) -> None:
        BaseModel.__init__(self, regex=regex, **settings)

    @field_validator("regex")
    @classmethod
    def _compiles(cls, regex: str) -> str:
        try:
            return re.compile(regex).pattern
        except re.error as error:
            raise ValueError(str(error)) from None

    def __call__(self, answer: Any) -> dict[str, float]:
        text = str(answer).strip()
        fits = len(text) <= MAX_ANSWER_CHARS and re.fullmatch(self.regex, text, re.DOTALL) is not None
        return self._part(fits, f"The whole reply {'matches' if fits else 'does not match'} {self.regex}.")


class Json(Compared):
    """The reply is JSON that equals the reference. With a `schema`, it need only fit that."""

    json_schema: dict[str, Any] | None = Field(default=None, alias="schema")
    partial: bool = False
    """Pay for the share of an object's keys that are right, where an extra key counts as a wrong one.

    A null counts as no key, so that a mostly empty object earns nothing for its gaps.
    """

    @field_validator("json_schema")
    @classmethod
    def _sound(cls, schema: dict[str, Any] | None) -> dict[str, Any] | None:
        if schema is not None and (problem := schema_problem(schema)):
            raise ValueError(problem)
        return schema

    def __call__(self, task: Task, answer: Any) -> dict[str, float]:
        given = json_in(answer)
        if self.json_schema is not None:
            problems = "it is not JSON" if given is NOT_JSON else "; ".join(problems_with(given, self.json_schema))
            why = f"The reply does not fit the schema: {problems}." if problems else "The reply fits the schema."
            return self._part(not problems, why, f"JSON that fits {_written(self.json_schema)}")
        if (right := json_in(self._reference(task))) is NOT_JSON:
            raise InputError(f"Task {task.id!r}: its {self.field} is not JSON.")
        if given is NOT_JSON:
            return self._part(0, "The reply is not JSON.", _written(right))
        if self.partial and isinstance(right, Mapping) and isinstance(given, Mapping):
            right, given = ({key: item for key, item in own.items() if item is not None} for own in (right, given))
        confused = None if same_json(right, given) else _first_difference(right, given)
        why = f"It has {confused[1]} in place of {confused[0]}." if confused else "The reply is the expected JSON."
        if self.partial and right and isinstance(right, Mapping) and isinstance(given, Mapping):
            agreed = sum(same_json(right[key], given[key]) for key in right.keys() & given.keys())
            keys = len(right.keys() | given.keys())
            return self._part(agreed / keys, f"{why} Right keys: {agreed} of {keys}.", _written(right), confused)
        return self._part(not confused, why, _written(right), confused)


NOT_JSON = object()


def json_in(value: Any) -> Any:
    """Return the JSON that a text or its one code block holds, or NOT_JSON. Data stays as it is."""
    if not isinstance(value, str):
        return value.model_dump(mode="json") if isinstance(value, BaseModel) else value
    if (whole := parsed_json(value)) is not NOT_JSON or len(fenced := value.split("```")) != 3:
        return whole
    return parsed_json(re.sub(r"(?i)^json", "", fenced[1]))


def parsed_json(text: str) -> Any:
    """Return the value that all of a text spells, or NOT_JSON."""
    try:
        parsed = json.loads(text) if len(text) <= MAX_ANSWER_CHARS else NOT_JSON
        json.dumps(parsed, allow_nan=False)
    except (ValueError, TypeError, RecursionError):
        return NOT_JSON
    return parsed


def same_json(right: Any, given: Any) -> bool:
    """Say whether two JSON values are equal. 1.0 is 1, and true is not."""
    if isinstance(right, Mapping) and isinstance(given, Mapping):
        return right.keys() == given.keys() and all(same_json(right[key], given[key]) for key in right)
    if isinstance(right, list) and isinstance(given, list):
        return len(right) == len(given) and all(map(same_json, right, given))
    return isinstance(right, bool) == isinstance(given, bool) and bool(right == given)


def _first_difference(right: Any, given: Any, path: str = "") -> tuple[str, str]:
    """Describe the first place where two unequal values differ, on each side. A tool call's `name` comes first."""
    if isinstance(right, list) and isinstance(given, list):
        right, given = dict(enumerate(right)), dict(enumerate(given))
    if isinstance(right, Mapping) and isinstance(given, Mapping):
        for key in sorted({**right, **given}, key=lambda key: key != "name"):
            if not same_json(own := right.get(key, NOT_JSON), other := given.get(key, NOT_JSON)):
                return _first_difference(own, other, f"{path}.{key}" if path else str(key))

    def side(value: Any) -> str:
        return f"no {path}" if value is NOT_JSON else brief(f"{path and f'{path}='}{_written(value)}", _QUOTED_CHARS)

    return side(right), side(given)


def _written(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)


def _quoted(text: str) -> str:
    return f'"{brief(text, _QUOTED_CHARS)}"'


class Length(_Reward):
    """A penalty for writing more than `limit` characters in an episode. It is `weight` at twice the limit."""

    limit: int = Field(ge=1)
    weight: float = Field(default=0.1, ge=0)

    def __init__(self, limit: int, **settings: Any) -> None:
        BaseModel.__init__(self, limit=limit, **settings)

    @property
    def bounds(self) -> tuple[float, float]:
        return -self.weight, 0.0

    def __call__(self, task: Task, messages: Sequence[Message]) -> dict[str, float]:
        examples = sum(message.role == "assistant" for message in as_messages(task.prompt or ()))
        replies = [message for message in messages if message.role == "assistant"][examples:]
        texts = (text for one in replies for text in (one.text, one.reasoning, *(c.arguments for c in one.tool_calls)))
        written = sum(len(text or "") for text in texts)
        why = f"It wrote {written:,} characters, and {self.limit:,} are free."
        return self._part(-min(1.0, max(0.0, written / self.limit - 1)), why)
