"""Reading the JSON files that come with a model."""

import json
from typing import Any, TypeAlias

JsonObject: TypeAlias = dict[str, Any]
"""A JSON object. Each reader knows, or checks, the types of the values that it takes."""


def parse_object(data: bytes, source: object) -> JsonObject:
    """The JSON object in `data`, or a ValueError that names `source`.

    Takes bytes because `json` then detects a BOM and UTF-16, which Windows editors and shells write.
    """
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{source} holds a JSON {type(value).__name__}; expected an object")
    return value
