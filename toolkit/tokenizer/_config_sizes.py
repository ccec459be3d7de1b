"""What the config says of the vocabulary's size: a grown model must be the one that its config builds."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from toolkit._base.imports import is_config, transformers_class
from toolkit.tokenizer._tables import TokenTables, refusal

if TYPE_CHECKING:
    from transformers import PretrainedConfig


def size_changes(before: Mapping[str, int], after: Mapping[str, int], input_only_rows: int) -> dict[int, int]:
    """The new value for each old one that a record of a table's length, or of the vocabulary's size, may hold."""
    changes = {before[name]: after[name] for name in before}
    changes[max(before.values()) - input_only_rows] = max(after.values()) - input_only_rows
    return changes


def resize_configs(configs: Iterable[PretrainedConfig], changes: Mapping[int, int]) -> None:
    """Composite models keep the size in several nested configs, and transformers updates one."""
    parts = {id(part): part for config in configs for part in nested_configs(config)}
    for part in parts.values():  # once each, since one table's new length may be another's old one
        for key, value in list(vars(part).items()):
            if "vocab_size" in key and isinstance(value, int) and value in changes:
                setattr(part, key, changes[value])


def check_against_config(tables: TokenTables, rows: int) -> None:
    """Refuse unless the tensors that are sized by the vocabulary are exactly the tables."""
    before, after = tables.lengths(), tables.lengths_for(rows)
    planned = planned_shapes(tables, size_changes(before, after, tables.input_only_rows))
    gains = {name: after[name] - before[name] for name in before if after[name] != before[name]}
    settings = [item for config in nested_configs(tables.model.config) for item in vars(config).items()]
    is_a_common_size = any(type(value) is int and value == tables.rows for key, value in settings if "vocab" not in key)
    model_name = type(tables.model).__name__
    for name, shape in tables.all_shapes().items():
        if name in planned:
            grows = any(new - old in gains.values() for old, new in zip(shape, planned[name], strict=False))
            if grows != (name in gains):
                state = "depends on the vocabulary, but is no embedding or head" if grows else "has a size of its own"
                raise refusal(f"in {model_name}, {name} {state}", "use spare rows or existing tokens")
        elif name not in before and tables.rows in shape and not is_a_common_size:  # it comes from the user's code
            raise refusal(
                f"in {model_name}, {name} has the vocabulary's size, but is no embedding or head",
                f"call its own resize_token_embeddings({rows}) first if that grows it, and the new rows will be used",
            )


def planned_shapes(tables: TokenTables, changes: Mapping[int, int]) -> dict[str, tuple[int, ...]]:
    """The shapes of the same model with other sizes, built on the meta device; none if that cannot be done."""
    from toolkit._tracing.models.from_config import build_without_memory

    # Build transformers' class and not a user's subclass, whose constructor may do anything, such as load weights.
    model_class = transformers_class(tables.model)
    if model_class is None:
        return {}
    try:
        config = copy.deepcopy(tables.model.config)
        resize_configs([config], changes)
        planned = build_without_memory(model_class, config)
        return {name: tuple(tensor.shape) for name, tensor in (*planned.named_buffers(), *planned.state_dict().items())}
    except Exception:  # a constructor may need more than a config, or real values; that is no fault of the model
        return {}


def nested_configs(config: PretrainedConfig) -> Iterator[PretrainedConfig]:
    yield config
    for value in list(vars(config).values()):
        if is_config(value):
            yield from nested_configs(value)
