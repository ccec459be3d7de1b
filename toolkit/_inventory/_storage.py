"""Counting once the bytes that several tensors view."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

from toolkit._backends.torch.nn import components, storage_id
from toolkit._inventory._entry import Entry, stored_bytes

if TYPE_CHECKING:
    from torch import Tensor


def view_key(tensor: Tensor) -> tuple[object, ...]:
    """Equal for tensors that are the same view of the same memory, on the meta device too."""
    parts = components(tensor)
    return tuple((storage_id(part), part.storage_offset(), part.shape, part.stride(), part.dtype) for part in parts)


def discount_overlaps(entries: list[Entry]) -> None:
    """Where entries view one storage, count each byte for only one of them."""
    storages = [entry.storage for entry in entries if entry.storage is not None]
    if len(set(storages)) == len(storages):
        return
    views_by_storage = defaultdict(list)
    for entry in entries:
        if entry.storage is not None and entry.bytes:
            views_by_storage[entry.storage].append(entry)
    for views in views_by_storage.values():
        if len(views) > 1:
            _count_once(views)


def _count_once(views: list[Entry]) -> None:
    """Sweep a storage from its start, and count for each view what it adds to the union of those before it.

    Two sums bound that union: the sizes of the distinct views, which is too high where they overlap, and the bytes
    that they span, which is too high where their strides leave gaps. The smaller is taken.
    """
    distinct = set()
    summed_sizes = spanned = swept_to = union = 0
    for entry in sorted(views, key=lambda view: (_start(view.tensor), -_end(view.tensor))):
        size = stored_bytes(entry.tensor)
        key = view_key(entry.tensor)
        if key not in distinct:
            distinct.add(key)
            summed_sizes += size
        end = max(swept_to, _end(entry.tensor))
        spanned += end - max(swept_to, _start(entry.tensor))
        swept_to = end

        added = min(summed_sizes, spanned) - union
        union += added
        entry.bytes -= size - added
        entry.local_bytes -= size - added


def _start(tensor: Tensor) -> int:
    """The offset in its storage of a tensor's first byte."""
    return int(tensor.storage_offset()) * tensor.element_size()


def _end(tensor: Tensor) -> int:
    """The offset just past its last byte."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return _start(tensor) + (last + 1) * tensor.element_size()
