"""Comparing two sets of parameters.

Both sides are read a piece at a time, so memory does not follow the size of a checkpoint, or even of one tensor.
Pieces whose bytes are equal cost no arithmetic, which is the usual case for frozen layers.
"""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from toolkit._backends import deepspeed
from toolkit._backends.torch import ao
from toolkit._base.chunks import flat_pieces
from toolkit._base.dotted_names import with_unique_names
from toolkit._base.dtype_names import dtype_name
from toolkit._base.imports import is_dtensor, is_instance, is_module, is_tensor
from toolkit._base.text import abridge
from toolkit._inventory import view_key
from toolkit._names.patterns import is_index
from toolkit._names.renames import Rename, renamed
from toolkit.distributed import get_rank
from toolkit.params._diff.alignment import find_entries, find_prefixes, ignored_parts
from toolkit.params._diff.bare_names import bare_names
from toolkit.params._diff.distance import Difference, are_identical, measure, paired
from toolkit.params._diff.result import DiffRow, ParameterDiff, Status
from toolkit.params._structure.nodes import MAX_NAME_PARTS, child_name

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

_PIECE_ELEMENTS = 2**18  # two pieces and their difference fit in a core's cache
_SMALL_ELEMENTS = 2**14
_COMMON_DTYPES = frozenset({"float32", "bfloat16", "float16", "float64", "int64"})


def compare_parameters(
    before: Module | Mapping[str, object],
    after: Module | Mapping[str, object],
    *,
    rename: Rename | None = None,
    tolerance: float = 0.0,
    key: str | None = None,
) -> ParameterDiff:
    """Which tensors changed, and by how much; and which were added, removed or reshaped.

    >>> import copy, torch
    >>> model = torch.nn.Linear(4, 4)
    >>> start = copy.deepcopy(model.state_dict())
    >>> model.bias.data += 1
    >>> diff = compare_parameters(start, model)
    >>> diff.changed, diff.unchanged
    (('bias',), ('weight',))

    The model is found inside a training checkpoint. The prefixes of DDP, `torch.compile` and peft are mentioned, but
    are no difference, nor is a tied head that one side leaves out. NaN equals NaN. With a sharded model on either side
    this is a collective: every rank has to call it.

    Args:
        before: A module, or tensors or arrays by name, which may be nested. `hub.open_checkpoint` gives a mapping
            that is read without loading it.
        after: The same.
        rename: Parts of the names in `before` and their replacements, such as `{"backbone": "encoder"}`. Or a function
            that gives each new name, or None to leave a tensor out.
        tolerance: A tensor is unchanged if no element moved by more than this.
        key: The dotted name of the entry that holds the weights, on each side that has it.

    Returns:
        A row for each tensor, saved buffers included, under its name in the bare model.

    Raises:
        TypeError: A side is neither a module nor a mapping that holds values.
        ValueError: A tensor is on the meta device, and so has no values; neither side has a tensor, or the entry
            `key`; or several entries of a checkpoint fit the other side.
    """
    from tqdm.auto import tqdm

    if not tolerance >= 0:
        raise ValueError(f"tolerance is {tolerance}; expected 0 or more")
    old = _Side(before, "before", rename)
    new = _Side(after, "after", None)
    if not (old.tensors or new.tensors):
        raise ValueError("neither side has a tensor or an array to compare")
    entries = find_entries(old.shapes(), new.shapes(), key) if key else ("", "")
    notes = [*old.enter(entries[0], is_chosen=True), *new.enter(entries[1], is_chosen=True)]
    prefixes = find_prefixes(old.shapes(), new.shapes())
    notes += [*old.enter(prefixes[0], is_chosen=False), *new.enter(prefixes[1], is_chosen=False)]
    common = [name for name in old.tensors if name in new.tensors]
    respelled = [name for name in common if old.tensors[name].written != new.tensors[name].written]
    notes = [*old.note_prefixes(respelled), *new.note_prefixes(respelled), *notes]
    if is_module(before) != is_module(after) and common and all(old.shares_memory(new, name) for name in common):
        warnings.warn(
            "the state dict shares its memory with the model, so it follows every update and cannot differ. "
            "To compare with an earlier state, take copy.deepcopy(model.state_dict())",
            stacklevel=2,
        )
    rows = []
    elements = sum(old.tensors[name].size for name in common)
    hidden = None if get_rank() == 0 else True  # None: wherever stderr is not a terminal
    with tqdm(desc="Comparing", total=elements, unit="", unit_scale=True, delay=1, leave=False, disable=hidden) as bar:
        for name in common:
            rows.append(_compare(name, old, new, tolerance))
            bar.update(old.tensors[name].size)
    for name in old.without_tied([name for name in old.tensors if name not in new.tensors], common):
        rows.append(DiffRow(name, "removed", old.tensors[name].shape, None, old.tensors[name].dtype, None))
    for name in new.without_tied([name for name in new.tensors if name not in old.tensors], common):
        rows.append(DiffRow(name, "added", None, new.tensors[name].shape, None, new.tensors[name].dtype))
    return ParameterDiff(tuple(rows), tuple(notes))


class _Tensor(NamedTuple):
    saved_name: str
    written: str  # the same, after `rename`
    shape: tuple[int, ...]
    dtype: str
    size: int


class _Side:
    """One argument: its tensors by bare name, and their values on request."""

    def __init__(self, source: Any, argument: str, rename: Rename | None) -> None:
        self._argument = argument
        self._ordinal = "the first" if argument == "before" else "the second"
        # A lazy checkpoint describes its tensors without reading them, and can read one in pieces.
        self.is_lazy = hasattr(source, "headers") and hasattr(source, "pieces")
        if self.is_lazy:
            self._values = source
        elif is_module(source) or isinstance(source, Mapping):
            tree = source if isinstance(source, Mapping) else source.state_dict(keep_vars=True)
            self._values = with_unique_names(functools.partial(self._flattened, tree))
        else:
            raise TypeError(
                f"{argument} is a {type(source).__name__}; expected a module or a mapping of tensors. "
                "For a path or a repo, pass toolkit.hub.open_checkpoint(...)"
            )
        described = source.headers if self.is_lazy else self._values
        saved_names = {new: old for old, new in renamed(described, rename).items()} if rename else None
        name_of_dtype = str if self.is_lazy else functools.cache(dtype_name)
        self.tensors = {}
        for name, written in bare_names(described if saved_names is None else saved_names).items():
            saved_name = saved_names[written] if saved_names else written
            value = described[saved_name]
            shape = tuple(getattr(value, "ds_shape", value.shape))  # ZeRO-3 leaves a parameter itself empty
            self.tensors[name] = _Tensor(saved_name, written, shape, name_of_dtype(value.dtype), math.prod(shape))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self.tensors.items()}

    def enter(self, prefix: str, *, is_chosen: bool) -> list[str]:
        """Keep the model that is under `prefix`, and say what is left out.

        Weights beside it, such as a head, are a difference and stay, unless the user has chosen the entry.
        """
        if not prefix:
            return []
        outside = {name: tensor for name, tensor in self.tensors.items() if not name.startswith(prefix)}
        self.tensors = {name[len(prefix) :]: tensor for name, tensor in self.tensors.items() if name not in outside}
        for name in list(outside):
            if name.endswith(("weight", "bias")) and not is_chosen and name not in self.tensors:
                self.tensors[name] = outside.pop(name)
        entries = list(dict.fromkeys(name.partition(".")[0] for name in outside))
        return [f"not compared: {abridge(entries)}, which {self._ordinal} has beside the model"] if entries else []

    def note_prefixes(self, names: list[str]) -> list[str]:
        parts = ignored_parts({name: self.tensors[name].written for name in names})
        message = f"ignored {abridge(parts, 3)} in the names of {self._ordinal}; load_state_dict would not"
        return [message] if parts else []

    def whole_if_small(self, name: str) -> Tensor | None:
        """A plain tensor that is in memory, and is no more than one piece."""
        import torch

        tensor = self.tensors[name]
        value: Any = None if self.is_lazy or tensor.size > _SMALL_ELEMENTS else self._values[tensor.saved_name]
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            return None
        is_plain = value.is_cpu and value.layout is torch.strided and value.numel() == tensor.size
        return value if is_plain and tensor.dtype in _COMMON_DTYPES else None

    def pieces(self, name: str) -> Iterator[Tensor]:
        saved_name = self.tensors[name].saved_name
        if self.is_lazy:
            return self._values.pieces(saved_name, _PIECE_ELEMENTS)  # type: ignore[no-any-return]
        return flat_pieces(self._full_tensor(saved_name), _PIECE_ELEMENTS)

    def without_tied(self, names: list[str], common: list[str]) -> list[str]:
        """Those of `names` that are not merely tied to a common one, as a head may be to an embedding.

        Safetensors cannot say that two tensors are one, but equal values show it. That is trusted only for matrices
        outside the numbered layers, since biases start out equal, and an added layer may well be a copy of another.
        """
        if not names:
            return []
        shared = {self.memory_key(name) for name in common}
        tables = [name for name in common if self._may_be_an_embedding(name)]

        def is_a_copy(name: str) -> bool:
            alike = [table for table in tables if self.tensors[table].shape == self.tensors[name].shape]
            return any(are_identical(paired(self.pieces(name), self.pieces(table))) for table in alike)

        untied = [name for name in names if self.memory_key(name) not in shared]
        return [name for name in untied if not (self._may_be_an_embedding(name) and is_a_copy(name))]

    def _may_be_an_embedding(self, name: str) -> bool:
        is_in_a_layer = any(map(is_index, name.split(".")[1:]))  # a leading number is only a place in a Sequential
        return len(self.tensors[name].shape) == 2 and not is_in_a_layer

    def shares_memory(self, other: _Side, name: str) -> bool:
        return not (self.is_lazy or other.is_lazy) and self.memory_key(name) == other.memory_key(name)

    def memory_key(self, name: str) -> object:
        """Equal for two names of the same memory."""
        saved_name = self.tensors[name].saved_name
        if self.is_lazy:
            return self._values.headers[saved_name].tied_to or saved_name
        value = self._values[saved_name]
        has_plain_memory = is_tensor(value) and value.numel() and not is_dtensor(value)
        return view_key(value) if has_plain_memory else id(value)

    def _full_tensor(self, saved_name: str) -> Tensor:
        import torch

        value = self._values[saved_name]
        if not is_tensor(value):
            return torch.tensor(value.copy())
        if value.is_meta:
            raise ValueError(f"in {self._argument}, {saved_name} is on the meta device, and has no values to compare")
        if deepspeed.is_partitioned(value):
            with deepspeed.gathered([value]):
                return value.detach().clone()
        return value.full_tensor() if is_dtensor(value) else value  # type: ignore[attr-defined]

    def _flattened(self, tree: Mapping[str, object], spell: Callable[[object], str]) -> Iterator[tuple[str, object]]:
        """The tensors and arrays under their dotted names. Step counts, arguments and the like are skipped."""
        import torch

        tree = ao.with_plain_names(tree)
        if spell is str and all(isinstance(value, torch.Tensor) for value in tree.values()):  # a plain state dict
            yield from zip(map(str, tree), tree.values(), strict=True)
            return
        stack: list[tuple[str | None, object, int]] = [(None, tree, 0)]
        while stack:
            name, value, depth = stack.pop()
            if is_module(value):
                value = value.state_dict(keep_vars=True)
            if is_tensor(value):
                yield str(name), value
            elif isinstance(value, Mapping | list | tuple):
                if depth == MAX_NAME_PARTS:
                    raise ValueError(f"{self._argument} contains itself, or is nested more than {depth:,} deep")
                items = value.items() if isinstance(value, Mapping) else enumerate(value)
                stack += reversed([(child_name(name, spell(key)), item, depth + 1) for key, item in items])
            elif hasattr(value, "shape") and hasattr(value, "file"):
                raise TypeError(f"{self._argument} holds headers, and no values; pass toolkit.hub.open_checkpoint(...)")
            elif hasattr(value, "shape") and hasattr(value, "dtype"):
                kind = getattr(value.dtype, "kind", "V")  # "V" is also that of the dtypes which other packages add
                if is_instance(value, "numpy", "ndarray") and kind in "biufc":
                    yield str(name), value
                elif kind == "V" or not type(value).__module__.startswith("numpy"):
                    raise TypeError(
                        f"in {self._argument}, {name} is a {type(value).__name__} of {value.dtype}; "
                        "expected a torch tensor, or a numpy array of one of numpy's own number types"
                    )


def _compare(name: str, old: _Side, new: _Side, tolerance: float) -> DiffRow:
    before = old.tensors[name]
    after = new.tensors[name]
    description = (before.shape, after.shape, before.dtype, after.dtype)
    if before.dtype == after.dtype and (small := old.whole_if_small(name)) is not None:
        other = new.whole_if_small(name)
        if other is not None and small.equal(other):
            return DiffRow(name, "unchanged", *description, 0.0, 0.0)
    has_same_rows = len(before.shape) == len(after.shape) and before.shape[1:] == after.shape[1:]
    if not has_same_rows or (before.shape != after.shape and 0 in (before.size, after.size)):
        return DiffRow(name, "reshaped", *description)

    # The rows that both have come first in both, so the comparison just ends with the shorter side.
    if are_identical(paired(old.pieces(name), new.pieces(name))):
        difference = Difference(largest=0.0, relative=0.0, is_changed=False)
    else:
        difference = measure(paired(old.pieces(name), new.pieces(name)))
    status: Status = "changed" if difference.is_changed and not difference.largest <= tolerance else "unchanged"
    if before.shape != after.shape:
        status = "reshaped"
    return DiffRow(name, status, *description, difference.largest, difference.relative)
