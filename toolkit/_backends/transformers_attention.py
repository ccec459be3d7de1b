"""The functions through which transformers' models reach attention kernels from other packages.

Run on transformers 4.57 and 5.27.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from toolkit._base.imports import is_config

if TYPE_CHECKING:
    from torch.nn import Module

AttentionFunction = Callable[..., Any]
"""Takes a module, then queries, keys and values of shape (batch, heads, length, size). Returns the output first."""


def foreign_attention(model: Module) -> set[str]:
    """The names of the attention implementations in `model` that are not torch's, such as "flash_attention_2"."""
    configs = [vars(module).get("config") for module in model.modules()]
    names = {getattr(config, "_attn_implementation", None) for config in configs if is_config(config)}
    return {name for name in names if name not in ("eager", "sdpa", None)}


def attention_function(name: str) -> AttentionFunction | None:
    function: AttentionFunction | None = _functions().get(name)
    return function


@contextlib.contextmanager
def attention_replaced(name: str, replacement: AttentionFunction) -> Iterator[None]:
    functions = _functions()
    original = functions[name]
    functions[name] = replacement
    try:
        yield
    finally:
        if functions.get(name) is replacement:
            del functions[name]  # this drops the override, and uncovers what was registered
            if functions.get(name) is not original:
                functions[name] = original


def _functions() -> Any:
    return getattr(sys.modules.get("transformers.modeling_utils"), "ALL_ATTENTION_FUNCTIONS", {})
