"""The inventory of a module, a state dict, a checkpoint's headers or a config."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from toolkit._architecture.config import load_config
from toolkit._backends.torch import ao
from toolkit._backends.torch.nn import EXTRA_STATE_SUFFIX
from toolkit._base.dtype_names import dtype_name
from toolkit._base.imports import is_config, is_module, is_tensor
from toolkit._base.text import abridge
from toolkit._inventory import Entry, Inventory, discount_overlaps, entry_for, inventory, may_be_packed, view_key
from toolkit.dtypes import dtype_byte_size

if TYPE_CHECKING:
    from torch.nn import Module
    from transformers import PretrainedConfig

ModelLike: TypeAlias = "Module | Mapping[str, object] | PretrainedConfig | str | os.PathLike[str]"
UNQUANTISED_NOTICE = (
    "The bytes and dtypes are those before quantisation: the config's quantization_config is not applied."
)


def built_if_config(model: ModelLike) -> tuple[Module | Mapping[str, object], bool]:
    """A module or tensors as given, or a config's model on the meta device; and whether it lacks its quantisation."""
    if is_module(model):
        return model, False
    if isinstance(model, Mapping) and not isinstance(described(model).get("model_type"), str):
        return model, False
    is_path = isinstance(model, os.PathLike) or (isinstance(model, str) and Path(model).expanduser().exists())
    if not (is_path or is_config(model) or isinstance(model, Mapping)):
        hint = " that is no path; for a Hub repo, pass toolkit.hub.read_headers(repo)" if isinstance(model, str) else ""
        raise TypeError(
            "expected a torch.nn.Module, a state dict, checkpoint headers or a config, "
            f"got {type(model).__name__}{hint}"
        )
    values = load_config(model)
    from toolkit._tracing.models.from_config import model_from_config

    parts = [values, *(value for value in values.values() if isinstance(value, Mapping))]
    return model_from_config(values), any(part.get("quantization_config") for part in parts)


def inventory_of(model: Module | Mapping[str, object]) -> Inventory:
    if not isinstance(model, Mapping) or is_module(model):
        return inventory(model)
    tensors = ao.with_plain_names(described(model))
    entries = []
    originals: dict[object, Entry] = {}
    for name, value in tensors.items():
        if isinstance(name, str) and name.endswith(EXTRA_STATE_SUFFIX):
            continue
        if value is None and str(name).rpartition(".")[2] == "bias":  # as a quantised convolution saves its lack of one
            continue
        entry = _stored_entry(name, value)
        entry.unknown |= may_be_packed(entry) or _is_packed_int8(entry, tensors)
        # A state dict has a new tensor object for each name, so only their memory shows that two are tied.
        has_memory = is_tensor(value) and entry.local_bytes
        first_name = getattr(value, "tied_to", None) or name  # a header says what it is tied to
        identity = view_key(value) if has_memory else first_name
        original = originals.setdefault(identity, entry)
        if original is not entry:
            entry.tied_to = original
        entries.append(entry)
    discount_overlaps(list(originals.values()))
    return Inventory([entry.name for entry in entries], [entry.tensor for entry in entries], entries)


def described(tensors: Mapping[str, object]) -> Mapping[str, object]:
    """The headers of a lazy checkpoint, whose values would each have to be read; any other mapping as it is."""
    return getattr(tensors, "headers", tensors)


def unknown_notice(names: Sequence[str]) -> list[str]:
    """The line that every printout carries when its numbers may be too low."""
    if not names:
        return []
    listed = abridge(names, 4)
    return [f"The count may be too low: the true size of these lazy, packed or split tensors is unknown: {listed}"]


def _is_packed_int8(entry: Entry, tensors: Mapping[str, object]) -> bool:
    """int8 is one weight to a byte, but not beside AQLM's codebooks, or the power-of-two scales of 4-bit floats."""
    if entry.dtype != "int8":
        return False
    prefix = entry.name.removesuffix(entry.name.rpartition(".")[2])
    scales = [tensors[name] for name in (f"{prefix}scale", f"{entry.name}_scale_inv") if name in tensors]
    return f"{prefix}codebooks" in tensors or any("e8m0" in str(getattr(scale, "dtype", "")) for scale in scales)


def _stored_entry(name: object, value: Any) -> Entry:
    if isinstance(name, str) and ao.is_opaque(value):
        return Entry(name, value, (), 0, "packed", 0, 0, trainable=False, unknown=True)
    if isinstance(name, str) and is_tensor(value):
        return entry_for(name, value)
    if not (isinstance(name, str) and hasattr(value, "dtype") and hasattr(value, "shape")):
        hint = f"; if this is a training checkpoint, pass checkpoint[{name!r}]" if isinstance(value, Mapping) else ""
        raise TypeError(f"expected names mapped to tensors or headers, but {name!r} is a {type(value).__name__}{hint}")
    shape = tuple(value.shape)
    numel = math.prod(shape)
    size = value.nbytes if hasattr(value, "nbytes") else numel * dtype_byte_size(value.dtype)
    is_gguf_quantisation = re.fullmatch(r"[IT]?Q\d\w*|[MN][XV]FP4", str(value.dtype))  # such as Q4_K, best known so
    dtype = value.dtype if is_gguf_quantisation else dtype_name(value.dtype)
    return Entry(name, value, shape, numel, dtype, size, size, trainable=False)
