"""JSON schemas: whether one is sound, and whether a value fits it."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from envhub.sdk.frozen import thaw

_MOST_PROBLEMS = 5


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
        return [f"{error.json_path[:80]}: {error.message[:200]}" for error in islice(errors, _MOST_PROBLEMS)]
    except RecursionError:
        return ["it is nested too deeply"]


def _validator(schema: Mapping[str, Any]) -> Any:
    from jsonschema.validators import Draft202012Validator, validator_for

    return validator_for(schema, default=Draft202012Validator)
