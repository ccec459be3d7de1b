"""What every result has in common: a JSON-ready `to_dict()`, and for tables a printout and a notebook view."""

import dataclasses
import math
import os
from collections.abc import Mapping

from toolkit._base.json import JsonObject
from toolkit._base.text import Table, encodable


class Result:
    """Base of the frozen dataclasses that functions return."""

    def to_dict(self) -> JsonObject:
        """Every public field and property as strict JSON data; NaN and infinities become strings."""
        kind: type = type(self)
        names = [field.name for field in dataclasses.fields(kind)]
        names += [name for name in dir(kind) if isinstance(getattr(kind, name, None), property)]
        return {name: _jsonable(getattr(self, name)) for name in names if not name.startswith("_")}

    def __str__(self) -> str:
        return encodable(repr(self))


class TabularResult(Result):
    """A result that reads as a table."""

    def _table(self) -> Table:
        raise NotImplementedError

    def __str__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()


def _jsonable(value: object) -> object:
    if isinstance(value, Result):
        return value.to_dict()
    if isinstance(value, Mapping):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value
