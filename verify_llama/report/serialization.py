"""The keys and value types of a version 1 report. Renaming an attribute must not change them."""

from types import UnionType
from typing import Any, get_args, get_origin

from llama_impl.errors import InputError

SCHEMA_VERSION = 1
Schema = dict[str, Any]

_NUMBER = int | float | None
FINDING_SCHEMA: Schema = {
    "block": str | None,
    "layer": int | None,
    "cause": str | None,
    "observed": _NUMBER,
    "allowed": _NUMBER,
    "reproduce": str,
    "probe": str,
    "about": str,
    "cause_id": str | None,
    "fitted": _NUMBER | str,
    **dict.fromkeys(("fix", "problem", "hint", "traceback", "smallest_case"), str | None),
    "shown_by": list[str],
    "error_by": dict[str, list[list[int | float | None]]],
    "direction?": str,
}
CHECK_SCHEMA: Schema = {
    **dict.fromkeys(("name", "group", "about"), str),
    "passed": bool,
    "ratio": _NUMBER,
    "layer": int | None,
    "stage": str | None,
}
NOT_CHECKED_SCHEMA: Schema = {"what": str, "reason": str, "traceback?": str}
# A list stands for a list of objects. A key that ends in "?" is omitted when its value is None.
REPORT_SCHEMA: Schema = {
    "verdict": str,
    "subject": str,
    "settings": dict,
    "versions": dict[str, str],
    "findings": [FINDING_SCHEMA],
    "checks": [CHECK_SCHEMA],
    "not_checked": [NOT_CHECKED_SCHEMA],
    "inconclusive": str | None,
    "scope?": str,
}


def serialize(instance: object, schema: Schema) -> dict[str, Any]:
    data = {}
    for key, kind in schema.items():
        value = getattr(instance, key.rstrip("?"))
        if value is not None or not key.endswith("?"):
            data[key.rstrip("?")] = [serialize(entry, kind[0]) for entry in value] if isinstance(kind, list) else value
    return data


def validate(data: Any, schema: Schema, location: str) -> dict[str, Any]:
    """Return the keys of `data` that `schema` has. Others, from a later release, are dropped."""
    if not isinstance(data, dict):
        raise InputError(f"{location} must be an object, got {type(data).__name__}")
    values = {}
    for key, kind in schema.items():
        name = key.rstrip("?")
        if name not in data and key.endswith("?"):
            continue
        if name not in data:
            raise InputError(f"{location} has no key {name!r}")
        value = data[name]
        if isinstance(kind, list) and isinstance(value, list):
            value = [validate(entry, kind[0], f"{location}.{name}[{index}]") for index, entry in enumerate(value)]
        elif isinstance(kind, list) or not _has_type(value, kind):
            raise InputError(f"{location}.{name} has the wrong type: {value!r:.60}")
        values[name] = value
    return values


def _has_type(value: Any, kind: Any) -> bool:
    if isinstance(kind, UnionType) or not (origin := get_origin(kind)):
        return isinstance(value, kind)
    elements = value.values() if isinstance(value, dict) else value
    return isinstance(value, origin) and all(_has_type(element, get_args(kind)[-1]) for element in elements)
