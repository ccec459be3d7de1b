"""One side of a comparison: a module, a nested mapping or a lazy checkpoint, as tensors by bare name."""

from __future__ import annotations

import functools
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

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
from toolkit.params._diff.alignment import ignored_parts
from toolkit.params._diff.bare_names import bare_names
from toolkit.params._diff.distance import are_identical, paired
from toolkit.params._structure.nodes import MAX_NAME_PARTS, child_name

if TYPE_CHECKING:
    from torch import Tensor

_PIECE_ELEMENTS = 2**18  # two pieces and their difference fit in a core's cache


class Side:
    """One argument: its tensors by bare name, and their values on request."""

    def __init__(self, source: Any, argument: str, rename: Rename | None, other: Side | None = None) -> None:
        self._argument = argument
        self._ordinal = "the first" if argument == "before" else "the second"
        # A lazy checkpoint describes its tensors without reading them, and can read one in pieces.
        self.is_lazy = hasattr(source, "headers") and hasattr(source, "pieces")
        if self.is_lazy:
            self._values = source
        elif is_module(source) or isinstance(source, Mapping):
            tree = source if isinstance(source, Mapping) else source.state_dict(keep_vars=True)
            self._values = self._by_dotted_name(tree)
        else:
            raise TypeError(
                f"{argument} is a {type(source).__name__}; expected a module or a mapping of tensors. "
                "For a path or a repo, pass toolkit.hub.open_checkpoint(...)"
            )
        self._described = source.headers if self.is_lazy else self._values
        self._renamed_from = {new: old for old, new in renamed(self._described, rename).items()} if rename else {}
        self.written = list(self._renamed_from if rename else self._described)  # with wrappers, and after `rename`
        # Each of those by its bare name. Most often the two sides have the same names.
        self.names: dict[str, str] = (
            other.names if other and other.written == self.written else bare_names(self.written)
        )

    def shape(self, name: str) -> tuple[int, ...]:
        value = self._described[self._saved_name(name)]
        return tuple(getattr(value, "ds_shape", value.shape))  # ZeRO-3 leaves a parameter itself empty

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: self.shape(name) for name in self.names}

    def dtype(self, name: str) -> str:
        dtype = self._described[self._saved_name(name)].dtype
        return str(dtype) if self.is_lazy else dtype_name(dtype)

    def described(self, names: list[str]) -> list[Any]:
        """The values, or the headers of a lazy checkpoint."""
        saved_names = map(self._saved_name if self._renamed_from else self.names.__getitem__, names)
        return list(map(self._described.__getitem__, saved_names))

    def _saved_name(self, name: str) -> str:
        return self._renamed_from.get(self.names[name], self.names[name])

    def enter(self, prefix: str, *, is_chosen: bool) -> list[str]:
        """Keep the model that is under `prefix`, and say what is left out.

        Weights beside it, such as a head, are a difference and stay, unless the user has chosen the entry.
        """
        if not prefix:
            return []
        outside = {name: full for name, full in self.names.items() if not name.startswith(prefix)}
        self.names = {name[len(prefix) :]: full for name, full in self.names.items() if name not in outside}
        for name in list(outside):
            if name.endswith(("weight", "bias")) and not is_chosen and name not in self.names:
                self.names[name] = outside.pop(name)
        entries = list(dict.fromkeys(name.partition(".")[0] for name in outside))
        return [f"not compared: {abridge(entries)}, which {self._ordinal} has beside the model"] if entries else []

    def note_prefixes(self, names: list[str]) -> list[str]:
        parts = ignored_parts({name: self.names[name] for name in names})
        message = f"ignored {abridge(parts, 3)} in the names of {self._ordinal}; load_state_dict would not"
        return [message] if parts else []

    def pieces(self, name: str) -> Iterator[Tensor]:
        saved_name = self._saved_name(name)
        if self.is_lazy:
            return self._values.pieces(saved_name, _PIECE_ELEMENTS)  # type: ignore[no-any-return]
        return flat_pieces(self._full_tensor(saved_name), _PIECE_ELEMENTS)

    def beyond(self, common: list[str]) -> list[str]:
        """The other names, but for those that are merely tied to a common one, as a head may be to an embedding.

        Safetensors cannot say that two tensors are one, but equal values show it. That is trusted only for matrices
        outside the numbered layers, since biases start out equal, and an added layer may well be a copy of another.
        """
        if len(common) == len(self.names):
            return []
        names = list(itertools.filterfalse(set(common).__contains__, self.names))
        shared = {self.memory_key(name) for name in common}
        tables = [name for name in common if self._may_be_an_embedding(name)]

        def is_a_copy(name: str) -> bool:
            alike = [table for table in tables if self.shape(table) == self.shape(name)]
            return any(are_identical(paired(self.pieces(name), self.pieces(table))) for table in alike)

        untied = [name for name in names if self.memory_key(name) not in shared]
        return [name for name in untied if not (self._may_be_an_embedding(name) and is_a_copy(name))]

    def _may_be_an_embedding(self, name: str) -> bool:
        is_in_a_layer = any(map(is_index, name.split(".")[1:]))  # a leading number is only a place in a Sequential
        return len(self.shape(name)) == 2 and not is_in_a_layer

    def shares_memory(self, other: Side, name: str) -> bool:
        return not (self.is_lazy or other.is_lazy) and self.memory_key(name) == other.memory_key(name)

    def memory_key(self, name: str) -> object:
        """Equal for two names of the same memory."""
        saved_name = self._saved_name(name)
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

    def _by_dotted_name(self, tree: Mapping[str, object]) -> Mapping[str, object]:
        import torch

        if isinstance(tree, dict) and type(tree) in (dict, OrderedDict):
            keys, values = dict.keys(tree), dict.values(tree)  # an OrderedDict's own are several times slower
            if set(map(type, keys)) == {str} and set(map(type, values)) <= {torch.Tensor, torch.nn.Parameter}:
                return tree
        return with_unique_names(functools.partial(self._flattened, ao.with_plain_names(tree)))

    def _flattened(self, tree: Mapping[str, object], spell: Callable[[object], str]) -> Iterator[tuple[str, object]]:
        """The tensors and arrays under their dotted names. Step counts, arguments and the like are skipped."""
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
