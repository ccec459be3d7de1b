"""The values of meta tensors, worked out only if the model asks for them.

Models branch on their masks, positions and routing: `if mask.all()`, `tokens[expert == 3]`. Those values follow from
the inputs and from constants, not from the weights, so they can be had without the weights' memory. Computing them as
the step runs would cost gigabytes at a large batch, and most are never read. So an operator whose arguments are all
known only leaves a `_Recipe` on the storage of its result, and a write replaces that recipe with one that builds on
the old. Views need no record, since they share the storage. A recipe holds no meta tensor: keeping one alive would
change the estimate of memory. A value that is the same along a dimension is kept with a stride of 0, so that a mask of
ones takes no memory at any size.

Two things are assumed of unknown floats. They are finite. And a choice among them, such as a router's, is random, as
in a new model: which experts a token visits does not change what it costs. Outside the model, a training step also
reads values in order to log them, as in `loss.item()`. There, see `may_guess`, any number will do.
"""

from __future__ import annotations

import contextvars
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from toolkit._backends.torch.dispatch import (
    TO_COPY,
    Args,
    Kwargs,
    Operator,
    map_tensors,
    schema_of,
    tensors_in,
    tree_leaves,
    tree_map_only,
)
from toolkit._tracing.isolation.randomness import PrivateRandomness

aten = torch.ops.aten

_MOST_BYTES = 2**28  # of one value; enough for a batch of tiled images
_CONTENTS = "toolkit_contents"  # the attribute of a meta storage
_CHOICES = {aten.topk, aten.argmax, aten.max, aten.sort, aten.argsort}
_UNINITIALISED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_WHOLE_REDUCTIONS = {aten.all.default, aten.any.default, aten.max.default, aten.min.default}
# The operators that fill a tensor with one number, each with that number or the position of its argument.
_FILLS: dict[object, Callable[[Args], object]] = {
    **dict.fromkeys([aten.ones, aten.ones_like, aten.new_ones], lambda args: 1),
    **dict.fromkeys([aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero_], lambda args: 0),
    **dict.fromkeys([aten.full, aten.full_like, aten.new_full, aten.fill_], lambda args: args[-1]),
}


may_guess: contextvars.ContextVar[Callable[[Tensor], bool]] = contextvars.ContextVar("may_guess")
"""Is asked before an unknown value is read. If it agrees, a number is 1, a lone flag False and a mask all True."""


class UnknownValueError(RuntimeError):
    """The value depends on the weights, or is too large to work out."""


class _Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> _Layout:
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    def check_size(self) -> None:
        if self.shape.numel() * self.dtype.itemsize > _MOST_BYTES:
            raise UnknownValueError(f"the model reads a tensor of shape {tuple(self.shape)}, too large to work out")


class _Recipe:
    """A computation on the CPU, which runs at most once. `is_constant` says that no input or assumption went in."""

    __slots__ = ("compute", "inputs", "is_constant", "outputs")

    def __init__(self, compute: Callable[[], object], inputs: Sequence[_Value] = (), *, is_constant: bool) -> None:
        self.compute: Callable[[], object] | None = compute
        self.inputs = [value.contents.recipe for value in inputs]
        self.outputs: list[Tensor] = []
        self.is_constant: bool = is_constant and all(recipe.is_constant for recipe in self.inputs)

    def results(self) -> list[Tensor]:
        waiting = [self]  # no recursion: a loop in the model can make a long chain
        while waiting:
            recipe = waiting[-1]
            unfinished = [earlier for earlier in recipe.inputs if earlier.compute is not None]
            if unfinished:
                waiting += unfinished
            elif waiting.pop().compute is not None:
                recipe.outputs = tree_leaves(recipe.compute())  # type: ignore[misc]
                recipe.compute, recipe.inputs = None, []
        return self.outputs


class _Contents(NamedTuple):
    """What a storage holds: one of a recipe's results, laid out as the tensor that the storage was made for."""

    recipe: _Recipe
    position: int
    layout: _Layout


class _Value:
    """A tensor's value at one moment."""

    __slots__ = ("contents", "layout")

    def __init__(self, contents: _Contents, layout: _Layout) -> None:
        self.contents = contents
        self.layout = layout

    def compact(self) -> Tensor:
        """The value, with any strides. It must not be written to."""
        whole = self.contents.recipe.results()[self.contents.position]
        if self.layout == self.contents.layout:
            return whole
        single = _collapsed(whole)
        if single.numel() == 1:
            return single.reshape(()).expand(self.layout.shape)
        return self.view_of(whole if _Layout.of(whole) == self.contents.layout else self.storage())

    def storage(self) -> Tensor:
        """A fresh copy of the whole storage."""
        layout = self.contents.layout
        layout.check_size()
        whole = self.contents.recipe.results()[self.contents.position]
        return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device="cpu").copy_(whole)

    def view_of(self, storage: Tensor) -> Tensor:
        return storage.as_strided(self.layout.shape, self.layout.strides, self.layout.offset)


def meta_like(tensor: Tensor, *, dtype: torch.dtype | None = None, is_constant: bool = False) -> Tensor:
    """A meta tensor with its own storage, whose value is known if that of `tensor` is."""
    is_plain = (
        type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and not tensor.is_quantized
    )
    if not is_plain:
        return torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="meta")
    meta = torch.empty_like(tensor, dtype=dtype, device="meta")
    value = None if isinstance(tensor, torch.nn.Parameter) else _value_of(tensor, is_constant)
    if value is not None:
        _store(
            meta,
            _Recipe(
                lambda: _collapsed(value.compact()).to(dtype).expand(value.layout.shape), [value], is_constant=True
            ),
        )
    return meta


def forget(meta: Tensor) -> None:
    vars(meta.untyped_storage()).pop(_CONTENTS, None)


def mark_assumed(meta: Tensor) -> None:
    if (value := _value_of(meta)) is not None:
        value.contents.recipe.is_constant = False


def is_constant(meta: Tensor) -> bool:
    value = _value_of(meta)
    return value is not None and value.contents.recipe.is_constant


def real_value(meta: Tensor) -> Tensor:
    """A new CPU tensor with the layout of `meta`, and the values that it would have."""
    value = _value_of(meta) or _guessed(meta)
    if value is None:
        raise UnknownValueError("the model reads the values of a tensor that depends on its weights")
    return value.view_of(value.storage()).detach()


def record(operator: Operator, args: Args, kwargs: Kwargs, result: object) -> None:
    """Note what an operator that has run on meta tensors does to the known values."""
    schema = schema_of(operator)
    written = schema.written_tensors(args, kwargs) if schema.written else []
    target = written[0] if len(written) == 1 and written[0] is args[0] else None
    outputs = [] if written else tensors_in([result])
    if (
        target is not None
        and _fills_storage(target)
        and operator.overloadpacket in (aten.fill_, aten.zero_, aten.copy_)
    ):
        outputs, target = [target], None  # what was there before does not matter
    recipe = _recipe(operator, args, kwargs, outputs, target) if outputs or target is not None else None
    for tensor in written:
        contents = vars(tensor.untyped_storage()).pop(_CONTENTS, None)
        if recipe is not None and tensor is target:
            vars(tensor.untyped_storage())[_CONTENTS] = _Contents(recipe, 0, contents.layout)
    if recipe is not None:
        is_assumed = not recipe.is_constant and operator.overloadpacket in _CHOICES and _value_of(args[0]) is None
        for position, output in enumerate(outputs):
            if not (is_assumed and output.is_floating_point()) and _fills_storage(output):
                _store(output, recipe, position)


def run_with_values(operator: Operator, args: Args, kwargs: Kwargs) -> object:
    """Run an operator that needs its arguments' values: to return one, or to know the shape of its result."""
    if operator is aten.index.Tensor:  # only its masks are needed, and the result may be large
        indices = [part for index in args[1] for part in _as_indices(index)]
        result = operator(args[0], indices)
        record(operator, args, kwargs, result)
        return result
    values = map_tensors(lambda tensor: _value_of(tensor) or _guessed(tensor) or _UNKNOWN, args, kwargs)
    needs_shape_only = operator is aten.masked_select.default and values[0][0] is _UNKNOWN
    if needs_shape_only:
        values = (_filled(args[0], 0), *values[0][1:]), values[1]
    if _UNKNOWN in tree_leaves(values):
        raise UnknownValueError(f"the model reads the values of a tensor that depends on its weights, in {operator}")
    result = _run(operator, *values, None)
    return tree_map_only(Tensor, lambda real: real.to("meta") if needs_shape_only else meta_like(real), result)


_UNKNOWN = object()


def _recipe(
    operator: Operator, args: Args, kwargs: Kwargs, outputs: list[Tensor], target: Tensor | None
) -> _Recipe | None:
    """How to compute `outputs`, or else the storage of `target` after the write. None if something is unknown."""
    packet = operator.overloadpacket
    if packet in _UNINITIALISED:
        return None
    if outputs and packet in _FILLS and not isinstance(args[-1] if packet is aten.fill_ else 0, Tensor):
        return _filled(outputs[0], _FILLS[packet](args), is_constant=True).contents.recipe
    inputs: list[_Value | None] = []
    layouts = [_Layout.of(output) for output in outputs]
    if outputs and packet is aten.copy_:
        args, kwargs, operator = (args[1].expand(layouts[0].shape),), {"dtype": layouts[0].dtype}, aten.to.dtype

    def value_of(tensor: Tensor) -> _Value | None:
        inputs.append(_value_of(tensor) or _assumed(operator, args, tensor))
        return inputs[-1]

    held_args, held_kwargs = map_tensors(value_of, args, kwargs)
    known = [value for value in inputs if value is not None]
    if len(known) < len(inputs):
        return None

    def compute() -> object:
        if layouts:
            return _run(operator, held_args, held_kwargs, layouts)
        storage = known[0].storage()
        _run(operator, (known[0].view_of(storage), *held_args[1:]), held_kwargs, None)
        return storage

    return _Recipe(compute, known, is_constant=not schema_of(operator).is_random)


def _run(operator: Operator, args: Args, kwargs: Kwargs, layouts: list[_Layout] | None) -> object:
    schema = schema_of(operator)
    args, kwargs = tree_map_only(_Value, _Value.compact, (args, kwargs))
    if schema.takes_device:
        kwargs = kwargs | {"device": torch.device("cpu")}
    if layouts and not schema.is_random:
        is_elementwise = schema.is_pointwise or schema.name in (TO_COPY, "aten.to")
        if is_elementwise or operator in _WHOLE_REDUCTIONS or operator is aten.sum.default:
            small_args, small_kwargs = map_tensors(_collapsed, args, kwargs)
            shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors_in(small_args)))
            layouts[0]._replace(shape=shape).check_size()
            result = operator(*small_args, **small_kwargs)
            if operator is aten.sum.default:
                return result * (args[0].numel() // max(1, shape.numel()))
            return tree_map_only(Tensor, lambda tensor: tensor.expand(layouts[0].shape), result)
    for layout in [*(layouts or ()), *map(_Layout.of, tensors_in(args))]:
        layout.check_size()
    # Each draw starts from the same seed, so that checkpointing's second pass gets what the first did.
    return PrivateRandomness().run(operator, args, kwargs) if schema.is_random else operator(*args, **kwargs)


def _value_of(tensor: Tensor, is_constant: bool = False) -> _Value | None:
    if not tensor.is_meta:
        real = tensor.detach() if tensor.ndim else tensor.detach().clone()  # a lone number may be written to later
        layout = _Layout.of(real)
        return _Value(_Contents(_Recipe(real.cpu, is_constant=is_constant), 0, layout), layout)
    contents = vars(tensor.untyped_storage()).get(_CONTENTS)
    return _Value(contents, _Layout.of(tensor)) if contents and contents.layout.dtype == tensor.dtype else None


def _assumed(operator: Operator, args: Args, unknown: Tensor) -> _Value | None:
    if not unknown.is_floating_point():
        return None
    if operator.overloadpacket in _CHOICES and len(args) > 1 and unknown.nbytes <= _MOST_BYTES:
        layout = _Layout.of(unknown)

        def scores() -> Tensor:
            return torch.rand(layout.shape, device="cpu", generator=torch.Generator().manual_seed(0)).to(layout.dtype)

        return _Value(_Contents(_Recipe(scores, is_constant=False), 0, layout), layout)
    return _filled(unknown, 0) if _checks_for_overflow(operator, args) else None


def _guessed(unknown: Tensor) -> _Value | None:
    if not may_guess.get(lambda _: False)(unknown):
        return None
    # The values fill a storage of their own, of which `unknown` may be only a view.
    return _filled(torch.empty_like(unknown), unknown.dtype is not torch.bool or unknown.numel() > 1)


def _checks_for_overflow(operator: Operator, args: Args) -> bool:
    """torch runs `isfinite(x)` as `x == x` and `abs(x) != inf`."""
    if operator is aten.eq.Tensor:
        return args[0] is args[1]
    if operator is aten.ne.Scalar:
        return bool(args[1] == math.inf)
    return operator.overloadpacket in (aten.isnan, aten.isinf)


def _filled(like: Tensor, number: object, *, is_constant: bool = False) -> _Value:
    layout = _Layout.of(like)

    def compute() -> Tensor:
        return torch.full((), number, dtype=layout.dtype, device="cpu").expand(layout.shape)  # type: ignore[call-overload, no-any-return]

    return _Value(_Contents(_Recipe(compute, is_constant=is_constant), 0, layout), layout)


def _store(meta: Tensor, recipe: _Recipe, position: int = 0) -> None:
    vars(meta.untyped_storage())[_CONTENTS] = _Contents(recipe, position, _Layout.of(meta))


def _fills_storage(meta: Tensor) -> bool:
    return meta.nbytes == meta.untyped_storage().nbytes()


def _collapsed(tensor: Tensor) -> Tensor:
    """With each dimension that only repeats its first element cut to that element."""
    shape = [min(size, 1) if stride == 0 else size for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(shape, tensor.stride())


def _as_indices(index: Tensor | None) -> Sequence[Tensor | None]:
    """A boolean mask as the integer indices that it stands for."""
    if index is None or index.dtype is not torch.bool:
        return [index]
    value = _value_of(index) or _guessed(index)
    if value is None:
        raise UnknownValueError("the model indexes with a mask that depends on its weights")
    return [torch.empty(int(value.compact().count_nonzero()), dtype=torch.long, device="meta")] * index.ndim
