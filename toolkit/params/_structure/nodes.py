"""The contents of a parameter tree, on which `LayerNode` is a view.

A model repeats itself, so equal subtrees are one object: a thousand identical layers cost no more than one. The names
are first sorted into nested dicts, which are then interned from the leaves up. Nothing here recurses, since a name may
have more parts than Python's recursion limit.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from toolkit._base.text import printable

MAX_NAME_PARTS = 1000  # a tree holds the name of each level, so its size is quadratic in this
_OWN = None  # in a draft, the key of the tensor that has the draft's own name
# A subtree under construction. Its values are drafts at first, and subtrees in the end.
_Draft: TypeAlias = dict[Any, Any]


class Leaf(NamedTuple):
    """A tensor in the tree. A tied one has no elements or bytes of its own."""

    shape: tuple[int, ...]
    dtype: str
    numel: int
    bytes: int
    tied_to: str | None
    unknown: bool
    trainable: bool | None = None  # None for a stored tensor, which is neither trainable nor frozen


@dataclass(slots=True, eq=False, repr=False)
class Subtree:
    """What lies at and below a name, with its sums."""

    leaf: Leaf | None
    children: dict[str, Subtree]
    form: int  # equal for subtrees that differ at most in the order of children, and so print alike
    parameters: int = 0
    trainable: int = 0
    bytes: int = 0
    has_frozen: bool = False
    has_unknown: bool = False


def build_tree(tensors: Iterable[tuple[str, Leaf]]) -> Subtree:
    """The tree of these dotted names. They are filed in nested dicts, the drafts, which then become subtrees."""
    subtrees = _Subtrees()
    root: _Draft = {}
    # Where each draft is filed, parents before children. One list of pairs would cost an object for each draft.
    parents: list[_Draft] = []
    keys: list[str] = []

    def draft_at(path: str) -> _Draft:
        draft = root
        *parts, _ = path.split(".", MAX_NAME_PARTS)
        if len(parts) == MAX_NAME_PARTS:
            raise ValueError(f"the name {printable(path[:40])}... has more than {MAX_NAME_PARTS:,} parts, the limit")
        for part in parts:
            inner = draft.get(part)
            if not isinstance(inner, dict):
                inner = draft[part] = {} if inner is None else {_OWN: inner}
                parents.append(draft)
                keys.append(part)
            draft = inner
        return draft

    last_path = ""
    draft = root
    for name, leaf in tensors:
        path, dot, key = name.rpartition(".")
        if path + dot != last_path:  # the tensors of one module come together
            last_path = path + dot
            draft = draft_at(last_path)
        if key in draft:  # in a checkpoint a tensor may have children, and they came first
            draft[key][_OWN] = subtrees[leaf]
        else:
            draft[key] = subtrees[leaf]

    for parent, key in zip(reversed(parents), reversed(keys), strict=True):
        parent[key] = subtrees.from_draft(parent[key])
    return subtrees.from_draft(root)


class _Subtrees(dict[object, Subtree]):
    """The distinct subtrees so far. A single tensor is keyed by its leaf, and any other by its names and children."""

    def __init__(self) -> None:
        self._forms: dict[object, int] = {}

    def __missing__(self, leaf: Leaf) -> Subtree:
        self[leaf] = self._summed(leaf, {})
        return self[leaf]

    def from_draft(self, draft: _Draft) -> Subtree:
        contents = (*draft, *draft.values())
        if contents not in self:
            own = draft.pop(_OWN, None)
            self[contents] = self._summed(own and own.leaf, draft)
        return self[contents]

    def _summed(self, leaf: Leaf | None, children: dict[str, Subtree]) -> Subtree:
        signature = (leaf, frozenset((name, child.form) for name, child in children.items()))
        subtree = Subtree(leaf, children, self._forms.setdefault(signature, len(self._forms)))
        if leaf:
            subtree.parameters = leaf.numel
            subtree.trainable = leaf.numel if leaf.trainable else 0
            subtree.bytes = leaf.bytes
            subtree.has_frozen = leaf.trainable is False
            subtree.has_unknown = leaf.unknown
        for child in children.values():
            subtree.parameters += child.parameters
            subtree.trainable += child.trainable
            subtree.bytes += child.bytes
            subtree.has_frozen |= child.has_frozen
            subtree.has_unknown |= child.has_unknown
        return subtree


def leaves(root: Subtree, root_name: str | None = None) -> Iterator[tuple[str, Leaf]]:
    """The tensors at or below `root`, in order, each with its full name. Only the top of a tree has no name."""
    stack = [(root_name, root)]
    while stack:
        name, node = stack.pop()
        if node.leaf:
            yield name or "", node.leaf
        stack += reversed([(child_name(name, key), child) for key, child in node.children.items()])


def child_name(parent_name: str | None, key: str) -> str:
    return key if parent_name is None else f"{parent_name}.{key}"
