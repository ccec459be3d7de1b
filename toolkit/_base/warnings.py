"""Warnings that point at the user's line, however deep in the package they arise."""

import re
import warnings

_LIBRARY_MODULE = re.compile(r"toolkit\.(?!_cli\b).*|contextlib|functools")  # the command calls us as a user does


def warn_at_caller(message: str) -> None:
    import inspect

    level = 1
    frame = inspect.currentframe()
    while frame is not None and _LIBRARY_MODULE.fullmatch(frame.f_globals.get("__name__", "")):
        level += 1
        frame = frame.f_back
    warnings.warn(message, stacklevel=level)
