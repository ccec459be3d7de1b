"""What the subcommands that build a model share."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from toolkit.errors import UnsupportedModelError
from toolkit.testing import CaptureStd

_ADVICE_FOR_PYTHON = re.compile("inputs=|live model|Build the model with")


@contextlib.contextmanager
def quietly(*, shows_stderr: bool = False) -> Iterator[None]:
    """Hide what transformers prints and warns of while it builds a model. Our own warnings show afterwards."""
    with warnings.catch_warnings(record=True) as caught, CaptureStd(err=not shows_stderr, replay=False):
        yield
    for warning in caught:
        is_ours = Path(warning.filename).parent == Path(__file__).parent  # they name the caller's line
        if is_ours:
            warnings.warn(warning.message, stacklevel=1)


@contextlib.contextmanager
def building_a_model(function: str, *, shows_stderr: bool = False) -> Iterator[None]:
    """`quietly`, where an error whose advice no flag can follow also names the Python `function` to call."""
    try:
        with quietly(shows_stderr=shows_stderr):
            yield
    except UnsupportedModelError as error:
        ends_in_code = "from toolkit" in str(error)  # lines to paste, which any further word would break
        if _ADVICE_FOR_PYTHON.search(str(error)) and not ends_in_code:
            raise UnsupportedModelError(f"{error} (in Python, to {function})") from None
        raise
