"""What a tool's JSON schema says about its arguments."""

from collections.abc import Mapping
from typing import Any, TypeAlias

Schema: TypeAlias = Mapping[str, Any]

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_OPEN_ENDED = {"additionalProperties", "patternProperties", "anyOf", "oneOf", "allOf", "$ref"}
_MAX_BRANCHES = 256


def type_of(value: Any) -> str:
    """JSON Schema's name for a value's type."""
    return _TYPES.get(type(value), "null")


def closed(parameters: Schema) -> dict[str, Any]:
    """A function takes no argument that it does not list, unless its schema says so."""
    schema = {**parameters, "type": "object"}
    listed, required = schema.get("properties"), schema.get("required", [])
    if isinstance(listed, Mapping) and isinstance(required, list) and not _OPEN_ENDED & schema.keys():
        unlisted: Schema = {name: {} for name in required if isinstance(name, str) and name not in listed}
        schema |= {"properties": {**listed, **unlisted}, "additionalProperties": False}
    return schema


def resolve(root: Schema, reference: Any) -> Any:
    """What a `$ref` points to inside `root`; None if it is not there."""
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    node: Any = root
    for part in reference.split("/")[1:]:
        node = node.get(part.replace("~1", "/").replace("~0", "~")) if isinstance(node, Mapping) else None
    return node


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The schema as alternatives that are no reference or union, each with one `type` or none.

    What cannot be taken apart, such as a reference to another document, stays in its branch.
    """
    found: list[Schema] = []
    pending = [schema]
    for _ in range(_MAX_BRANCHES):
        if not pending:
            break
        node = pending.pop(0)
        if not isinstance(node, Mapping):
            found += [{}] * (node is not False)
        elif parts := _parts(node, root):
            pending += parts
        else:
            found.append(node)
    return found + [node for node in pending if isinstance(node, Mapping)]


def types(schema: Any, root: Schema) -> set[str]:
    """The types that a schema names, or that its listed values have."""
    found: set[str] = set()
    for branch in branches(schema, root):
        found |= {str(branch["type"])} if "type" in branch else set(map(type_of, listed_values(branch) or ()))
    return found | {"integer"} if "number" in found else found


def listed_values(schema: Schema) -> list[Any] | None:
    """Those of `const` or `enum` that have the schema's type, if it has either keyword."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(values, list):
        return None
    kind = schema.get("type")
    fitting = ("integer", "number") if kind == "number" else (kind,)
    return [value for value in values if kind is None or type_of(value) in fitting]


def _parts(node: Schema, root: Schema) -> list[Schema]:
    for keyword in ("$ref", "allOf", "anyOf", "oneOf", "type"):
        if keyword not in node:
            continue
        value, rest = node[keyword], {key: other for key, other in node.items() if key != keyword}
        parts = [resolve(root, value)] if keyword == "$ref" else value
        if not isinstance(parts, list) or (keyword == "allOf" and len(parts) > 1):
            continue
        if keyword == "type":
            return [rest | {"type": kind} for kind in parts]
        if all(isinstance(part, Mapping) for part in parts):
            return [rest | dict(part) for part in parts]
    return []
