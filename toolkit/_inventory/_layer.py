"""One module's own tensors, while its quantised weights are being separated from their scales."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from toolkit._base.imports import is_tensor
from toolkit._inventory._declared import Shape, declared_shape
from toolkit._inventory._entry import Entry, empty_entry, entry_for

if TYPE_CHECKING:
    from torch.nn import Module

# A weight's companions are the tensors that dequantise it, such as scales, zero points and codebooks.
_COMPANION = re.compile(r"scale|zero|codebook|hadamard|^tables|^weight_(sf|shape)|g_idx$|^qbiases$|permutation$")


@dataclass
class Layer:
    """A module, and by attribute name the entries of its own tensors. What ends up in `parameters` is counted."""

    module: Module
    prefix: str
    parameters: dict[str, Entry] = field(default_factory=dict)
    buffers: dict[str, Entry] = field(default_factory=dict)
    covers_children: bool = False  # they only hold weights that are listed here

    @cached_property
    def shape(self) -> Shape | None:
        """The shape that the module declares for its weight."""
        return declared_shape(self.module)

    @property
    def tensors(self) -> dict[str, Entry]:
        return self.parameters | self.buffers

    def has(self, key: str) -> bool:
        """Whether the module has a tensor or a plain attribute of this name."""
        return key in self.parameters or key in self.buffers or key in vars(self.module)

    def as_parameter(self, key: str) -> Entry | None:
        """The tensor of this name, which from now on counts even if it is kept as a buffer or a plain attribute."""
        attribute = vars(self.module).get(key)
        if key in self.buffers:
            self.parameters[key] = self.buffers.pop(key)
        elif key not in self.parameters and is_tensor(attribute):
            self.parameters[key] = entry_for(self.prefix + key, attribute)
        return self.parameters.get(key)

    def add_hidden(self, key: str, dtype: str, size: int = 0) -> Entry:
        """Add a weight of `size` bytes that is kept in no tensor of the module's. The caller gives it a shape."""
        entry = empty_entry(self.prefix + key, self.module, dtype)
        entry.packed = True
        entry.add_bytes(size)
        self.parameters[key] = entry
        return entry

    def companions(self, start: str = "") -> list[str]:
        """The keys of the scales, zero points and the like, among those that begin with `start`."""
        return [key for key in self.tensors if key.startswith(start) and _COMPANION.search(key)]

    def absorb(self, weight: Entry, keys: list[str]) -> None:
        """Remove the tensors in `keys`, add their bytes to `weight`, and mark it as packed if there were any."""
        for key, companion in self.tensors.items():
            if key in keys and companion is not weight:
                del (self.parameters if key in self.parameters else self.buffers)[key]
                weight.packed = True
                weight.bytes += companion.bytes
                weight.local_bytes += companion.local_bytes
