"""The weight shapes that layers declare in attributes such as `in_features`, whatever they store."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

from toolkit._base.arguments import as_integer

if TYPE_CHECKING:
    from torch.nn import Module

Shape: TypeAlias = tuple[int, ...]

# The attributes that hold the rows and the columns of a layer's one matrix.
_MATRIX_KEYS = (
    ("out_features", "in_features"),
    ("outfeatures", "infeatures"),  # AutoGPTQ
    ("num_embeddings", "embedding_dim"),
    ("nx", "nf"),  # GPT-2's Conv1D
)
DECLARING_KEYS = frozenset(rows for rows, _ in _MATRIX_KEYS)


def declared_shape(module: Module) -> Shape | None:
    """The shape of the weight of a linear layer, an embedding or a convolution; None for any other module."""
    for rows_key, columns_key in _MATRIX_KEYS:
        rows = _size(module, rows_key)
        columns = rows and _size(module, columns_key)
        if columns:
            return rows, columns
    kernel = getattr(module, "kernel_size", None)
    # Blocks that only contain a convolution have the other attributes too, but not `transposed`.
    if not (isinstance(kernel, tuple) and hasattr(module, "transposed")):
        return None
    outputs, inputs, groups = (_size(module, key) for key in ("out_channels", "in_channels", "groups"))
    return (outputs, inputs // groups, *kernel) if outputs and inputs and groups else None


def declared_expert_shapes(module: Module) -> dict[str, Shape]:
    """The same by attribute, for a module of transformers' that stacks the matrices of all its experts."""
    experts = _size(module, "num_experts")
    if not experts:
        return {}
    hidden = _size(module, "hidden_size") or _size(module, "hidden_dim")
    inner = _size(module, "intermediate_size") or _size(module, "intermediate_dim")
    if not (hidden and inner):
        return {}
    return {
        "gate_up_proj": (experts, 2 * inner, hidden),
        "up_proj": (experts, inner, hidden),
        "down_proj": (experts, hidden, inner),
    }


def _size(module: Module, key: str) -> int:
    """The attribute if it is a size, and else 0, which is also what a lazy layer says before its first call."""
    value = getattr(module, key, None)
    return 0 if value is None else max(0, as_integer(value) or 0)
