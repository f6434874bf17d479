"""Typed functions as tools: their schemas, and calls to them that a model may get wrong."""

import inspect
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from typing import Annotated, Any, Protocol, TypeVar, get_type_hints, overload

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import from_json, to_json

from envhub.errors import InfrastructureError, InputError, ToolError, describe
from envhub.sdk.awaiting import resolve
from envhub.sdk.frozen import thaw
from envhub.sdk.messages import ToolCall, ToolSchema

MAX_ARGUMENT_CHARS = 1_000_000
_MOST_PROBLEMS_SHOWN = 5

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Marking:
    final: bool = False


@overload
def tool(function: Function, /) -> Function: ...
@overload
def tool(*, final: bool = False) -> Callable[[Function], Function]: ...
def tool(function: Any = None, /, *, final: bool = False) -> Any:
    """Make a method of a ToolEnv a tool. A `final` tool ends the episode, and what it returns is the answer."""
    if function is None:
        return partial(tool, final=final)
    getattr(function, "__func__", function).__envhub_tool__ = Marking(final)
    return function


def marking(function: Any) -> Marking | None:
    found = getattr(getattr(function, "__func__", function), "__envhub_tool__", None)
    return found if isinstance(found, Marking) else None


@dataclass(frozen=True)
class ToolResult:
    text: str
    value: Any = None
    failed: bool = False


class CallableTool(Protocol):
    """A tool as an episode uses it."""

    @property
    def schema(self) -> ToolSchema: ...

    @property
    def final(self) -> bool: ...

    def call(self, arguments: str) -> ToolResult: ...


class ToolSource(ABC):
    """Something that stands in `ToolEnv.tools` for several tools, such as an MCP server."""

    @abstractmethod
    def tools(self, episode: ExitStack) -> Sequence[CallableTool]:
        """Return one episode's tools. What they hold open is closed with `episode`."""


class Tool:
    def __init__(self, function: Callable[..., Any], marked: Marking | None = None) -> None:
        self._function = function
        self.final = (marked or marking(function) or Marking()).final
        # Schemas are slow to build and instances must be cheap, so methods are cached by their plain function.
        bound = inspect.ismethod(function)
        self.schema, self._arguments = _describe(getattr(function, "__func__", function), bound)

    def call(self, arguments: str) -> ToolResult:
        """Run the tool. Every failure but an InfrastructureError is a result for the model to read."""
        if len(arguments) > MAX_ARGUMENT_CHARS:
            return failure(f"the arguments are over the limit of {MAX_ARGUMENT_CHARS:,} characters.")
        try:
            parsed = self._arguments.model_validate_json(arguments.strip() or "{}")
        except ValidationError as error:
            problems = [
                f"{'.'.join(map(str, problem['loc']))[:80] or 'arguments'}: {problem['msg']}"
                for problem in error.errors()[:_MOST_PROBLEMS_SHOWN]
            ]
            return failure(f"bad arguments for {self.schema.name}. {'; '.join(problems)}.")
        fields = self._arguments.model_fields
        try:
            value = resolve(self._function(**{str(fields[key].alias): item for key, item in parsed}))
            return ToolResult(value if isinstance(value, str) else _as_json(value), value)
        except InfrastructureError:
            raise
        except ToolError as error:
            return failure(str(error))
        except Exception as error:
            return failure(describe(error))


def _as_json(value: Any) -> str:
    return to_json(value, fallback=lambda one: one.tolist() if hasattr(one, "tolist") else str(one)).decode()


def failure(reason: str) -> ToolResult:
    return ToolResult(f"Error: {reason}", failed=True)


def calls_as_text(calls: Sequence[ToolCall]) -> str:
    """Write a call as JSON with its `name` and `arguments`, and several as a list."""

    def written(call: ToolCall) -> dict[str, Any]:
        try:
            return {"name": call.name, "arguments": from_json(call.arguments or "{}", allow_inf_nan=False)}
        except ValueError:
            return {"name": call.name, "arguments": call.arguments}

    listed = list(map(written, calls))
    return json.dumps(listed[0] if len(listed) == 1 else listed, ensure_ascii=False)


class _Brief(GenerateJsonSchema):
    """Without titles and null defaults, which say nothing and cost tokens in every prompt."""

    def default_schema(self, schema: Any) -> dict[str, Any]:
        fields = super().default_schema(schema)
        return {key: value for key, value in fields.items() if key != "default" or value is not None}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


@lru_cache(maxsize=1024)
def _describe(function: Callable[..., Any], bound: bool) -> tuple[ToolSchema, type[BaseModel]]:
    name = getattr(function, "__name__", "")
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        raise InputError(f"{function!r} cannot be a tool. Use a def whose name has 1 to 64 letters, digits or _.")
    doc = docstring_parser.parse(inspect.getdoc(function) or "")
    explained = {parameter.arg_name: parameter.description for parameter in doc.params}
    fields: dict[str, Any] = {}
    try:
        hints = get_type_hints(function, include_extras=True)
        for index, parameter in enumerate(list(inspect.signature(function).parameters.values())[bound:]):
            if parameter.name not in hints or parameter.kind not in (
                parameter.POSITIONAL_OR_KEYWORD,
                parameter.KEYWORD_ONLY,
            ):
                raise InputError(f"Tool {name}: {parameter.name!r} must be a named parameter with a type annotation.")
            options: dict[str, Any] = {"description": text} if (text := explained.get(parameter.name)) else {}
            hint, default = hints[parameter.name], parameter.default
            if isinstance(default, FieldInfo):
                hint = Annotated[hint, default]
            elif default is not parameter.empty:
                options["default"] = default
            # Aliases let a parameter be called `schema`, `json` or `_id`, which pydantic keeps for itself.
            fields[f"field{index}"] = (hint, Field(alias=parameter.name, **options))
        arguments = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
        parameters = arguments.model_json_schema(schema_generator=_Brief)
    except (PydanticUserError, NameError) as error:
        raise InputError(f"Tool {name}: its types have no JSON schema. {str(error).splitlines()[0]}") from error
    del parameters["title"], parameters["additionalProperties"]
    description = "\n\n".join(filter(None, [doc.short_description, doc.long_description]))
    if doc.long_description and not doc.blank_after_short_description:
        description = f"{doc.short_description} {doc.long_description}"
    return ToolSchema(name=name, description=description, parameters=parameters), arguments


def schema_problem(schema: Mapping[str, Any]) -> str | None:
    from jsonschema import SchemaError

    try:
        _validator(schema).check_schema(thaw(schema))
    except SchemaError as error:
        return f"at {error.json_path}, {error.message[:200]}"
    return None


def problems_with(value: Any, schema: Mapping[str, Any]) -> list[str]:
    from referencing import Registry

    # With an empty registry, a $ref to a URL is never fetched.
    errors = _validator(schema)(thaw(schema), registry=Registry()).iter_errors(value)
    try:
        return [f"{error.json_path[:80]}: {error.message[:200]}" for error in islice(errors, _MOST_PROBLEMS_SHOWN)]
    except RecursionError:
        return ["it is nested too deeply"]


def _validator(schema: Mapping[str, Any]) -> Any:
    from jsonschema.validators import Draft202012Validator, validator_for

    return validator_for(schema, default=Draft202012Validator)
