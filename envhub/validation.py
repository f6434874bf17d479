"""Reading users' settings, with errors that name the key."""

import codecs
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from envhub.errors import InputError, did_you_mean

MAX_TOML_BYTES = 1 << 20

Model = TypeVar("Model", bound=BaseModel)


def validate(model: type[Model], values: Mapping[str, Any], where: str) -> Model:
    """Build `model`, or raise an InputError. It never repeats a value, which may be a secret."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = ".".join(map(str, problem["loc"]))
            reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
            if problem["type"] == "extra_forbidden":
                known = model.model_fields if len(problem["loc"]) == 1 else {}
                hint = did_you_mean(key, known) or (f" Known: {', '.join(known)}." if known else "")
                problems.append(f"unknown setting {key!r}.{hint}")
            else:
                problems.append(f"{key}: {reason}." if key else f"{reason}.")
        raise InputError(f"{where}: " + "\n  ".join(problems)) from None


def read_text(path: Path, max_bytes: int) -> str:
    """A text file as editors save it: UTF-8 or UTF-16, with or without a BOM, with any line ending."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > max_bytes:
        raise InputError(f"{path} is over the limit of {max_bytes:,} bytes.")
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, MAX_TOML_BYTES))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    except RecursionError:
        raise InputError(f"{path} is nested too deeply.") from None
