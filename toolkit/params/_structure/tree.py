"""Parameters as a tree of their dotted names."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from toolkit._base.imports import is_module
from toolkit._base.results import TabularResult
from toolkit._base.text import Table, abridge
from toolkit._inventory import Entry
from toolkit.params._plots import plot_tree
from toolkit.params._sources import UNQUANTISED_NOTICE, ModelLike, built_if_config, inventory_of
from toolkit.params._structure.nodes import Leaf, Subtree, build_tree, child_name, leaves
from toolkit.params._structure.outline import outline_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class LayerNode(TabularResult):
    """A module or a tensor in the tree that `display_parameters` returns. Iterating gives its children."""

    name: str
    parent: LayerNode | None
    leaf: Leaf | None
    """The tensor of this name; `None` for a module. In a checkpoint a tensor may have children too."""
    _subtree: Subtree
    before_quantisation: bool = False
    """As in `ParameterCount`."""

    @cached_property
    def children(self) -> dict[str, LayerNode]:
        subtrees = self._subtree.children.items()
        return {name: LayerNode(name, self, child.leaf, child, self.before_quantisation) for name, child in subtrees}

    @property
    def fullname(self) -> str:
        """The dotted name from the root, whose own is empty."""
        return ".".join(reversed([node.name for node in self._path_to_root()[:-1]]))

    @property
    def parameters(self) -> int:
        return self._subtree.parameters

    @property
    def trainable(self) -> int:
        """How many of `parameters` are trainable. In a state dict or a checkpoint none is."""
        return self._subtree.trainable

    @property
    def bytes(self) -> int:
        return self._subtree.bytes

    @property
    def value(self) -> list[float]:
        """`[parameters, MiB]`."""
        return [self.parameters, self.bytes / 2**20]

    def __getitem__(self, name: str | int) -> LayerNode:
        """A child, or by a dotted name a descendant."""
        node = self
        for part in str(name).split("."):
            if part not in node.children:
                where = repr(node.fullname) if node.parent else "the root"
                raise KeyError(f"{where} has no child {part!r}; it has {abridge(list(node.children)) or 'none'}")
            node = node.children[part]
        return node

    def __contains__(self, name: str | int) -> bool:
        try:
            self[name]
        except KeyError:
            return False
        return True

    def __iter__(self) -> Iterator[LayerNode]:
        return iter(self.children.values())

    def __repr__(self) -> str:
        return f"LayerNode({self.fullname!r}, parameters={self.parameters}, bytes={self.bytes})"

    def __reduce__(self) -> tuple[object, ...]:
        # A flat list, since pickle and deepcopy would recurse through every level of the tree.
        if self.parent is None:
            return _root_of, (list(leaves(self._subtree)), self.before_quantisation)
        return operator.getitem, (self._path_to_root()[-1], self.fullname)

    def format(self, max_level: int | None = None) -> str:
        """The table of this node, down to `max_level` parts of a name below it."""
        return self._table(max_level).text()

    def plot(self) -> Figure:
        """A bar chart of where the parameters are, with repeated blocks summed."""
        return plot_tree(self._subtree, self._name_or_none)

    def to_dict(self) -> dict[str, Any]:
        """This node and all below it, unfolded, as JSON data."""
        top = _node_dict(self.name, self.fullname, self._subtree)
        stack = [(self._name_or_none, self._subtree, top)]
        while stack:
            fullname, subtree, data = stack.pop()
            for name, child in subtree.children.items():
                data["children"].append(_node_dict(name, child_name(fullname, name), child))
                stack.append((child_name(fullname, name), child, data["children"][-1]))
        return top | {"before_quantisation": True} if self.before_quantisation else top

    def _table(self, max_level: int | None = None) -> Table:
        table = outline_table(self._subtree, self._name_or_none, max_level)
        return replace(table, below=[*table.below, UNQUANTISED_NOTICE]) if self.before_quantisation else table

    @property
    def _name_or_none(self) -> str | None:
        """`fullname`, but None for the root: a checkpoint may give a tensor the empty name."""
        return None if self.parent is None else self.fullname

    def _path_to_root(self) -> list[LayerNode]:
        """This node and those above it, up to the root."""
        nodes = [self]
        while nodes[-1].parent is not None:
            nodes.append(nodes[-1].parent)
        return nodes


def _root_of(tensors: Iterable[tuple[str, Leaf]], before_quantisation: bool) -> LayerNode:
    return LayerNode("", None, None, build_tree(tensors), before_quantisation)


def _node_dict(name: str, fullname: str, subtree: Subtree) -> dict[str, Any]:
    data: dict[str, Any] = {"name": name, "fullname": fullname, "parameters": subtree.parameters}
    data |= {"bytes": subtree.bytes, "trainable": subtree.trainable}
    leaf = subtree.leaf
    if leaf:
        data |= {"shape": list(leaf.shape), "dtype": leaf.dtype, "tied_to": leaf.tied_to, "unknown": leaf.unknown}
    return data | {"children": []}


def display_parameters(model: ModelLike, max_level: int | None = None) -> tuple[str, LayerNode]:
    """A table of where the parameters are, and the root of its tree. It prints nothing, and is safe on one rank.

    >>> import torch
    >>> table, root = display_parameters(torch.nn.Sequential(*[torch.nn.Linear(512, 512) for _ in range(4)]))
    >>> print(table)
    name         shape      parameters   share   memory
    [0-3] ×4                 1,050,624  100.0%  4.0 MiB
    ├ weight     512 × 512   1,048,576   99.8%  4.0 MiB
    └ bias       512             2,048    0.2%  8.0 KiB
    total                    1,050,624  100.0%  4.0 MiB
    >>> root["2.weight"].value
    [262144, 1.0]

    Args:
        model: Anything that `count_parameters` takes: a module, a state dict, a checkpoint's headers or a config.
        max_level: How many parts of a dotted name the table shows. The tree always has them all.

    Returns:
        The table as text, and the root.

    Raises:
        TypeError: `model` is none of those.
        ValueError: `max_level` is not a whole number from 0, or a name has more than 1,000 parts.
        UnsupportedModelError: transformers cannot build the model of a config.
    """
    model, before_quantisation = built_if_config(model)
    found = inventory_of(model)
    leaf_of_kind = {kind: _leaf(kind, is_module(model)) for kind in set(found.kinds)}
    root = _root_of(zip(found.names, map(leaf_of_kind.__getitem__, found.kinds), strict=True), before_quantisation)
    return root.format(max_level), root


def _leaf(entry: Entry, is_live: bool) -> Leaf:
    shape = tuple(entry.shape)
    trainable = entry.trainable if is_live else None
    if entry.tied_to is not None:
        return Leaf(
            shape, entry.dtype, numel=0, bytes=0, tied_to=entry.tied_to.name, unknown=False, trainable=trainable
        )
    return Leaf(shape, entry.dtype, entry.numel, entry.bytes, tied_to=None, unknown=entry.unknown, trainable=trainable)
