"""JSON schemas, as a grammar takes them."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias
from urllib.parse import unquote

from envhub.sdk.frozen import thaw

Schema: TypeAlias = dict[str, Any]

MOST_CHARACTERS, DEEPEST = 200_000, 32
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_UNIONS = ("anyOf", "oneOf")
_IN_PLACE = (*_UNIONS, "allOf", "items", "prefixItems", "additionalProperties")


class Unsupported(Exception):
    """Why a schema cannot be a grammar. Whoever catches it knows the schema's name."""


def prepared(schema: Any) -> Schema:
    """Check a schema's size, and return a copy in which an object that lists its properties takes no others.

    By default a schema allows any other property, and a model would be free to invent them.
    """
    if not isinstance(schema, Mapping):
        raise Unsupported("it is not a JSON object")
    copy: Schema = thaw(schema)
    parts = list(_parts(copy))
    if len(json.dumps(copy)) > MOST_CHARACTERS:
        raise Unsupported(f"it has more than {MOST_CHARACTERS:,} characters")
    # Where several schemas describe one object, closing each would forbid the others' properties.
    if not any(map(_is_combined, parts)):
        for part in parts:
            listed, required = part.get("properties"), part.get("required")
            if listed and isinstance(listed, dict) and all(str(name) in listed for name in _as_list(required)):
                part.setdefault("additionalProperties", False)
    return copy


def arguments_schema(parameters: Mapping[str, Any]) -> Schema:
    """Prepare a tool's schema. Arguments are always an object, and a tool that describes none takes none."""
    schema = {"type": "object"} | prepared(parameters)
    if not any(schema.get(key) for key in (*_IN_PLACE, "properties", "patternProperties", "required", "$ref")):
        schema.setdefault("additionalProperties", False)
    return schema


def referred(reference: object, root: Schema) -> Any:
    """Return the part of `root` that a $ref names."""
    found: Any = root if str(reference).partition("/")[0] == "#" else None
    for key in unquote(str(reference)).split("/")[1:]:
        found = found.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    if found is None:
        raise Unsupported(f"the $ref {reference!r} names no part of it")
    return found


def in_schema_order(value: Any, schema: Schema, root: Schema | None = None) -> Any:
    """Return a JSON value with each object's members in the order of its schema, which is the grammar's order."""
    root = root or schema
    options = list(_described_by(schema, root, seen=set()))
    if isinstance(value, list):
        array = next((option for option in options if "items" in option or "prefixItems" in option), {})
        schemas = [*_as_list(array.get("prefixItems")), *[array.get("items", {})] * len(value)]
        return [in_schema_order(item, own, root) for item, own in zip(value, schemas, strict=False)]
    if not isinstance(value, dict):
        return value
    fitting = [option for option in options if value.keys() <= option.get("properties", {}).keys()]
    listed = {name: own for option in fitting[:1] or options for name, own in option.get("properties", {}).items()}
    others: Any = next((one["additionalProperties"] for one in options if one.get("additionalProperties")), {})
    names = [name for name in listed | value if name in value]
    return {name: in_schema_order(value[name], listed.get(name, others), root) for name in names}


def _described_by(schema: Any, root: Schema, seen: set[int]) -> Iterator[Schema]:
    """Yield a schema, and those that it refers to or combines."""
    if isinstance(schema, dict) and id(schema) not in seen:
        seen.add(id(schema))
        yield schema
        combined = [part for key in ("allOf", *_UNIONS) for part in _as_list(schema.get(key))]
        for part in [referred(schema["$ref"], root), *combined] if "$ref" in schema else combined:
            yield from _described_by(part, root, seen)


def _parts(schema: Any, depth: int = 0) -> Iterator[Schema]:
    """Yield a schema and all those inside it."""
    if not isinstance(schema, dict):
        return
    if depth > DEEPEST:
        raise Unsupported(f"it is nested more than {DEEPEST} deep")
    yield schema
    named = [part for key in _BY_NAME if isinstance(schema.get(key), dict) for part in schema[key].values()]
    for part in (*named, *(part for key in _IN_PLACE for part in _as_list(schema.get(key)))):
        yield from _parts(part, depth + 1)


def _is_combined(schema: Schema) -> bool:
    sources = len(_as_list(schema.get("allOf"))) + sum(key in schema for key in ("properties", "$ref", *_UNIONS))
    return sources > 1


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
