"""A question, in ART-E's format."""

import json
import re
from datetime import date
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from envhub_email_search.view import moment

Split = Literal["train", "val", "test"]
_QUOTED = "|".join(rf"{quote}(?:[^{quote}\\]|\\.)*{quote}" for quote in "'\"")


class Question(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, str_strip_whitespace=True, allow_inf_nan=False)

    question: str = Field(min_length=1, max_length=10_000)
    answer: str = Field(min_length=1, max_length=10_000)
    message_ids: tuple[str, ...] = Field(default=(), max_length=100)
    """The mail that holds the answer. With none, the mailbox cannot answer it."""
    inbox_address: str = Field(min_length=1)
    query_date: str
    how_realistic: float = 1.0
    split: Split | None = None
    aliases: tuple[str, ...] = ()
    """Other ways to give the same answer."""
    kind: str = ""

    @field_validator("message_ids", "aliases", mode="before")
    @classmethod
    def _from_cell(cls, value: Any, info: ValidationInfo) -> Any:
        """A spreadsheet's cell holds a list as JSON, as Python or NumPy print it, or with separators."""
        if not isinstance(value, str):
            return value
        try:
            listed = json.loads(value)
        except (ValueError, RecursionError):
            listed = None
        if isinstance(listed, list):
            return listed
        if info.field_name == "message_ids":
            return re.findall(r"<[^<>]+>", value) or re.findall(r"[^\s,;|\[\]'\"]+", value)
        # An answer may hold commas and apostrophes, and a piece of one is not right.
        if value.startswith("[") and value.endswith("]"):
            return [re.sub(r"\\(.)", r"\1", quoted[1:-1]) for quoted in re.findall(_QUOTED, value)]
        return [alias for alias in re.split("[;|]", value) if alias.strip()]

    @field_validator("query_date", mode="before")
    @classmethod
    def _iso_date(cls, value: Any) -> str:
        when = moment(value.isoformat() if isinstance(value, date) else str(value))
        if when >= "9999":
            raise ValueError("the year must be before 9999")
        return when.removesuffix(" 00:00:00")

    @field_validator("how_realistic", mode="before")
    @classmethod
    def _decimal_comma(cls, value: Any) -> Any:
        return value.replace(",", ".") if isinstance(value, str) else value

    @field_validator("split", mode="before")
    @classmethod
    def _usual_names(cls, value: Any) -> Any:
        name = str(value).strip().lower()
        return None if value is None else {"validation": "val", "valid": "val", "dev": "val"}.get(name, name)
