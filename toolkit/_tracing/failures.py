"""Errors from code that is not ours."""

import contextlib
from collections.abc import Iterator

import torch

from toolkit._base.text import printable
from toolkit.errors import ToolkitError, UnsupportedModelError


@contextlib.contextmanager
def explained(attempt: str, advice: str) -> Iterator[None]:
    """Turn whatever another library raises in the block into an `UnsupportedModelError`."""
    try:
        yield
    except (ToolkitError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a model's own code can raise anything
        cause = printable(" ".join(str(error).split()))[:300]
        raise UnsupportedModelError(f"could not {attempt} ({type(error).__name__}: {cause}). {advice}") from error
