"""The sliding windows of a model's attention layers."""

from collections import Counter

from torch.nn import Module

from toolkit._architecture.families import read_layers
from toolkit._architecture.layers import attention_by_window
from toolkit._base.imports import transformers_in

Windows = dict[int | None, float]
"""The share of attention's cost that is in layers with each window. None is no window."""


def windows_of(model: Module) -> Windows:
    inner = next(transformers_in(model), None)
    values = {} if inner is None else inner.config.get_text_config().to_dict()
    try:
        costs = attention_by_window(read_layers(values | {"architectures": None}))
    except (KeyError, ValueError):  # a family without a formula: its layers are taken to be alike but for the window
        window = values.get("sliding_window") if values.get("use_sliding_window", True) else None
        kinds = [kind for kind in values.get("layer_types") or ["sliding"] if "sliding" in kind or "full" in kind]
        costs = Counter(window if "sliding" in kind and isinstance(window, int) else None for kind in kinds)
    return {window: cost / costs.total() for window, cost in costs.items()} or {None: 1.0}
