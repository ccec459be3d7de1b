"""Naming a sequence that is longer than the model can read.

The model's own error is a mismatch of shapes deep inside it. Without real memory there may be no error at all, since
looking up a row that a table lacks goes unnoticed.
"""

import contextlib
from collections.abc import Iterator

from torch.nn import Module

from toolkit._architecture.positions import beyond_positions
from toolkit._base.imports import transformers_in
from toolkit.errors import UnsupportedModelError


@contextlib.contextmanager
def naming_excess_length(model: Module, length: int) -> Iterator[str | None]:
    """A block that runs `model` on `length` tokens. Its value is what to tell the user if that goes through."""
    inner = next(transformers_in(model), None)
    if inner is None:
        yield None
        return
    config = inner.config.get_text_config()
    too_long = beyond_positions(config.to_dict(), length)
    try:
        yield too_long and f"{too_long}. The result is that of a model with enough positions"
    except UnsupportedModelError as error:
        if too_long:
            raise UnsupportedModelError(too_long) from error
        # For a type that is not on record, this may be the size of a table, or only the length that it was trained on.
        positions = getattr(config, "max_position_embeddings", None)
        if isinstance(positions, int) and 0 < positions < length:
            suspicion = f"seq_len is {length:,}, beyond the {positions:,} positions in the config: try a shorter one"
            raise UnsupportedModelError(f"{error}. Also, {suspicion}") from error
        raise
