"""One walk over a model that describes every parameter, however it is wrapped, sharded or packed.

The walk reads metadata only, so it is safe on one rank alone. Each kind of sharding is a `Shard` class in `_backends`.
Each quantised format is a row or a function in `_packing`, and `_unexplained` flags the formats that are not there.
"""

from toolkit._inventory._declared import declared_shape
from toolkit._inventory._entry import Entry, Inventory, entry_for
from toolkit._inventory._experts import experts_in
from toolkit._inventory._packing import may_be_packed
from toolkit._inventory._storage import discount_overlaps, view_key
from toolkit._inventory._walk import inventory

__all__ = [
    "Entry",
    "Inventory",
    "declared_shape",
    "discount_overlaps",
    "entry_for",
    "experts_in",
    "inventory",
    "may_be_packed",
    "view_key",
]
