"""Random calls that fit a tool's schema, as a floor to compare models with."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import envhub

_DEEPEST = 8


def random_call(tools: Sequence[envhub.ToolSchema], legal: Any, rng: np.random.Generator) -> envhub.ToolCall:
    """`legal` is the observation's `legal_actions`, which many games give for their action's one field."""
    tool = _one_of(tools, rng)
    schema = tool.to_openai()["function"]["parameters"]
    if isinstance(legal, list) and legal and len(required := schema.get("required", ())) == 1:
        return envhub.ToolCall(tool.name, {required[0]: _one_of(legal, rng)})
    return envhub.ToolCall(tool.name, _value(schema | {"type": "object"}, schema.get("$defs", {}), rng, 0))


def _value(schema: Mapping[str, Any], definitions: Mapping[str, Any], rng: np.random.Generator, depth: int) -> Any:
    if depth > _DEEPEST:
        return None
    if "$ref" in schema:
        return _value(definitions.get(schema["$ref"].rpartition("/")[2], {}), definitions, rng, depth + 1)
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return _value(_one_of(options, rng), definitions, rng, depth + 1)
    if "const" in schema or "enum" in schema:
        return _one_of(schema.get("enum") or [schema["const"]], rng)
    match schema.get("type"):
        case "object":
            fields = schema.get("properties", {})
            wanted = schema.get("required", ())
            return {name: _value(fields.get(name, {}), definitions, rng, depth + 1) for name in wanted}
        case "integer" | "number":
            low = int(schema.get("minimum", min(0, schema.get("maximum", 0))))
            return int(rng.integers(low, min(int(schema.get("maximum", low + 9)), low + 10**6), endpoint=True))
        case "boolean":
            return bool(rng.integers(2))
        case "array":
            return [_value(schema.get("items", {}), definitions, rng, depth + 1)]
        case "null":
            return None
    return str(rng.integers(100))


def _one_of(options: Sequence[Any], rng: np.random.Generator) -> Any:
    return options[int(rng.integers(len(options)))]
