"""Letting models that branch on their masks, positions and routing run on the meta device."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from toolkit._backends.torch.dispatch import TorchDispatchMode, tree_leaves, tree_map_only, writes_in_place
from toolkit._backends.torch.nn import storage_id

_MOST_ELEMENTS = 2**24  # larger tensors stay unknown, or a mask over a long sequence would cost real memory
_MOST_DEFERRED_ELEMENTS = 2**26  # enough for a batch of tiled images
_MOST_COPIED_ELEMENTS = 2**23  # for a deferred value; T5 would keep several tables of all pairs of positions
_MOST_EXPERTS = 1024
_MOST_ELEMENTS_OF_OTHER_CHOICES = 2**21
_CHOICES = {"topk", "argmax", "max", "sort", "argsort"}
_FILLED_LIKE = {"ones_like", "zeros_like", "full_like", "new_ones", "new_zeros", "new_full"}
_SHAPE_ONLY = {"index", "masked_select", *_FILLED_LIKE}
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


@dataclass(frozen=True)
class _Deferred:
    """How to work out the value of a meta tensor, should the model ask for it."""

    results: Callable[[], list[Any]]  # of the operator that made it
    position: int  # among those
    storage: int

    def value(self) -> Any:
        return self.results()[self.position]


class KnownValues(TorchDispatchMode):
    """Works out on the CPU the values of those meta tensors that follow from the inputs, and not from the weights.

    Integers and booleans are worked out at once, so that writes to their views can be followed. Floats, and what is
    made of them, are seldom asked for, and so are deferred until they are: DETR resizes its mask as floats, and SmolVLM
    looks for blank images.

    Two things are assumed of unknown floats. They are finite. And a choice among them, such as a router's, is made at
    random, as in a new model: which experts a token visits does not change what it costs.
    """

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        self._values = WeakIdKeyDictionary()
        self._deferred = WeakIdKeyDictionary()
        self._generator = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket is torch.ops.aten.masked_fill and args[0].is_meta and isinstance(args[2], Tensor):
            args = (*args[:2], args[2].to("meta"))  # unlike real devices, meta refuses a fill value on the CPU
        try:
            result = func(*args, **kwargs)
        except RuntimeError:  # the operator needs values: to return one, or to know its result's shape
            real = self._on_cpu(func, args, kwargs)
            if real is None:
                raise
            is_copy_off_meta = torch.device(kwargs.get("device") or "meta").type != "meta"
            result = real if is_copy_off_meta else tree_map_only(Tensor, lambda value: value.to("meta"), real)
            self._remember(result, real)
            return result
        self._follow(func, args, kwargs, result)
        return result

    def _follow(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Note what an operator that ran on the meta device does to the known values."""
        outputs = [result] if isinstance(result, Tensor) else tree_leaves(result)
        overwritten = _tensors_in([*args[:1], *outputs]) if writes_in_place(func) else []
        if any(map(_is_tracked, outputs)) and not any(tensor in self._deferred for tensor in _tensors_in(args)):
            self._remember(result, self._on_cpu(func, args, kwargs))
            self._forget_deferred(overwritten)
            return
        results = self._deferred_results(func, args, kwargs)
        self._forget_deferred(overwritten)
        for tensor in overwritten:
            self._forget(tensor)
        if results is not None:
            for position, output in enumerate(outputs):
                if _may_be_deferred(output):
                    self._deferred[output] = _Deferred(results, position, storage_id(output))

    def _deferred_results(self, func: Any, args: Any, kwargs: Any) -> Callable[[], list[Any]] | None:
        """A function that gives the operator's real results, or None if they depend on something unknown."""
        name = func.overloadpacket.__name__
        if name in _FILLED_LIKE and args[0].is_meta:
            args = (_zeros_shaped_as(args[0]), *args[1:])
        for tensor in _tensors_in([*args, *kwargs.values()]):
            can_be_copied = tensor in self._values and tensor.numel() <= _MOST_COPIED_ELEMENTS
            if tensor.is_meta and not can_be_copied and tensor not in self._deferred:
                return None
        if name in _UNINITIALISED or torch.Tag.nondeterministic_seeded in func.tags or "out" in kwargs:
            return None

        # The function must hold no meta tensor: keeping one alive would change an estimate of memory.
        def stand_in(tensor: Tensor) -> Any:
            if tensor in self._values:
                return self._values[tensor].clone()  # the model may write to it later
            return self._deferred.get(tensor, tensor)

        held_args, held_kwargs = tree_map_only(Tensor, stand_in, (args, kwargs))

        @functools.cache
        def results() -> list[Any]:
            real_args, real_kwargs = tree_map_only(_Deferred, _Deferred.value, (held_args, held_kwargs))
            if writes_in_place(func):  # other deferred values may be made of what was there before
                real_args = (tree_map_only(Tensor, Tensor.clone, real_args[0]), *real_args[1:])
            return tree_leaves(_run_on_cpu(func, real_args, real_kwargs))

        return results

    def _forget_deferred(self, overwritten: list[Tensor]) -> None:
        """Forget these tensors and all their views."""
        if not overwritten:
            return
        storages = {storage_id(tensor) for tensor in overwritten if tensor.layout is torch.strided}
        for tensor, deferred in list(self._deferred.items()):
            if deferred.storage in storages:
                del self._deferred[tensor]

    def _on_cpu(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The operator's real result, or None if that depends on something unknown."""
        name = func.overloadpacket.__name__

        def value_of(tensor: Tensor) -> Any:
            if not tensor.is_meta:
                return tensor
            if tensor.is_floating_point() and name in _SHAPE_ONLY:
                return _zeros_shaped_as(tensor)
            if tensor.is_floating_point() and name in _CHOICES and len(args) > 1 and _is_quick_choice(tensor):
                return torch.rand(tensor.shape, generator=self._generator).to(tensor.dtype)
            if tensor in self._deferred:
                return self._deferred[tensor].value()
            if tensor.is_floating_point() and _checks_for_overflow(name, args):
                return _zeros_shaped_as(tensor)
            return self._values[tensor]

        try:
            real_args, real_kwargs = tree_map_only(Tensor, value_of, (args, kwargs))
        except KeyError:  # an argument's value is unknown
            if writes_in_place(func) and isinstance(args[0], Tensor):
                self._forget(args[0])
            return None
        return None if name in _UNINITIALISED else _run_on_cpu(func, real_args, real_kwargs)

    def _remember(self, result: Any, real: Any) -> None:
        if real is not None:
            for tensor, value in zip(tree_leaves(result), tree_leaves(real), strict=True):
                if _is_tracked(tensor):
                    self._values[tensor] = value

    def _forget(self, overwritten: Tensor) -> None:
        """Forget a tensor that unknown values were written into, and all its views."""
        value = self._values.get(overwritten)
        if value is not None:
            memory = value.untyped_storage().data_ptr()
            for tensor, other in list(self._values.items()):
                if other.untyped_storage().data_ptr() == memory:
                    del self._values[tensor]


def _run_on_cpu(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return func(*args, **(kwargs | {"device": "cpu"} if "device" in kwargs else kwargs))


def _zeros_shaped_as(tensor: Tensor) -> Tensor:
    return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)


def _tensors_in(arguments: Any) -> list[Tensor]:
    """Quicker than `tree_leaves`, since an operator's arguments are nested one deep at most."""
    tensors = []
    for argument in arguments:
        for value in argument if isinstance(argument, list | tuple) else (argument,):
            if isinstance(value, Tensor):
                tensors.append(value)
    return tensors


def _checks_for_overflow(name: str, args: Any) -> bool:
    """torch runs `isfinite(x)` as `x == x` and `abs(x) != inf`."""
    if name == "eq":
        return args[0] is args[1]
    if name == "ne":
        return isinstance(args[1], float) and args[1] == math.inf
    return name in ("isnan", "isinf")


def _is_quick_choice(scores: Tensor) -> bool:
    """Sparse attention chooses among all the keys for each query, which takes seconds, and is never branched on."""
    may_be_routing = scores.shape[-1:].numel() <= _MOST_EXPERTS
    return scores.numel() <= (_MOST_ELEMENTS if may_be_routing else _MOST_ELEMENTS_OF_OTHER_CHOICES)


def _may_be_deferred(value: object) -> bool:
    if not isinstance(value, Tensor) or not value.is_meta:
        return False
    return value.layout is torch.strided and value.numel() <= _MOST_DEFERRED_ELEMENTS


def _is_tracked(value: object) -> bool:
    if not isinstance(value, Tensor) or not value.is_meta:
        return False
    return not (value.is_floating_point() or value.is_complex()) and value.numel() <= _MOST_ELEMENTS
