"""Checks on the numbers that users pass. They may be Python's, numpy's, or tensors with one value."""

import math
import numbers
import operator
from typing import SupportsIndex


def as_integer(value: object) -> int | None:
    """`value` as an int, or None if it is no integer. `True` is a mistake wherever a count is wanted, so it is none."""
    if type(value) is int:  # checking for a protocol is slow
        return value
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        return None
    try:
        return operator.index(value)
    except TypeError:
        return None


def check_integer(name: str, value: object, *, least: int = 1) -> int:
    """The argument called `name` as an int of at least `least`."""
    number = as_integer(value)
    if number is None:
        raise TypeError(f"{name} is {value!r}, but it must be an int")
    if number < least:
        raise ValueError(f"{name} is {number}, but {name} must be at least {least}")
    return number


def check_number(name: str, value: object, *, allow_zero: bool = False) -> float:
    """The argument called `name` as a finite float above zero."""
    scalar = value.item() if hasattr(value, "item") and getattr(value, "ndim", None) == 0 else value
    if isinstance(scalar, bool) or not isinstance(scalar, numbers.Real):
        raise TypeError(f"{name} is {value!r}; expected a number")
    number = float(scalar)
    is_large_enough = number >= 0 if allow_zero else number > 0
    if not (is_large_enough and math.isfinite(number)):
        bound = "of at least zero" if allow_zero else "above zero"
        raise ValueError(f"{name} is {value!r}; expected a finite number {bound}")
    return number


def check_factor(name: str, value: object) -> float:
    """The argument called `name` as a float above 1. It may be infinite, for a threshold that is never reached."""
    factor = math.inf if value == math.inf else check_number(name, value)
    if factor <= 1:
        raise ValueError(f"{name} is {value!r}; expected a factor above 1, or math.inf for none")
    return factor
