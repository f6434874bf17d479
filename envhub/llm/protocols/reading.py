"""What the readers of all protocols' requests share."""

from collections.abc import Mapping
from typing import Annotated, Any, NoReturn, TypeVar

from pydantic import BaseModel, Field, ValidationError

from envhub.errors import InputError

MOST_MESSAGES, MOST_TOOLS, MOST_STOPS = 10_000, 256, 16

Stop = Annotated[str, Field(min_length=1, max_length=1000)]
TokenLimit = Annotated[int, Field(ge=1, le=10_000_000)]
_Model = TypeVar("_Model", bound=BaseModel)


class BadParameter(InputError):
    """A request is wrong at `param`, which is a dotted path."""

    def __init__(self, param: str, reason: str, code: str | None = None) -> None:
        self.param, self.code = param[:200], code
        super().__init__(f"{self.param or 'The request'}: {reason}.")


def read(model: type[_Model], values: Any, where: str = "") -> _Model:
    """Build `model` from the part of a request that lies at `where`."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        param = where or ".".join(map(str, problem["loc"]))
        inside = f"{problem['loc'][0]}: " if where and problem["loc"] else ""
        raise BadParameter(param, inside + problem["msg"].removeprefix("Value error, ")) from None


def refuse_type(where: str, part: Any, supported: str) -> NoReturn:
    """Refuse a typed part of a request by its type's name."""
    kind = part.get("type") if isinstance(part, Mapping) else None
    what = f"the type {kind[:80]!r} is not supported here" if isinstance(kind, str) else "this has no type"
    raise BadParameter(where, f"{what}. Send {supported}", "unsupported_parameter")


def with_extras(translated: Mapping[str, Any], extras: Mapping[str, Any] | None) -> dict[str, Any]:
    """Add the parameters that a protocol does not know, such as `seed`, to its translation."""
    given = {name: value for name, value in (extras or {}).items() if value is not None}
    if foreign := given.keys() & {"n", *translated}:
        raise BadParameter(min(foreign), "this belongs to chat completions. Leave it out", "unsupported_parameter")
    return given | {name: value for name, value in translated.items() if value is not None}
