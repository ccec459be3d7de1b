"""Dispatch modes, operator schemas, pytrees and the names of private operators. This file imports torch.

Run on torch 2.6 and 2.14.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self, TypeAlias

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten

Operator: TypeAlias = torch._ops.OpOverload
Function: TypeAlias = Callable[..., Any]
Args: TypeAlias = tuple[Any, ...]
Kwargs: TypeAlias = dict[str, Any]

FUSED_ATTENTION = (
    "aten._scaled_dot_product_flash_attention",
    "aten._scaled_dot_product_flash_attention_for_cpu",
    "aten._scaled_dot_product_efficient_attention",
    "aten._scaled_dot_product_cudnn_attention",
    "aten._scaled_dot_product_fused_attention_overrideable",
)
MPS_ATTENTION = "aten._scaled_dot_product_attention_math_for_mps"  # only for passes without gradients
GROUPED_MATMULS = ("aten._grouped_mm", "aten._scaled_grouped_mm")
RECURRENT_LAYERS = ("aten._cudnn_rnn", "aten.miopen_rnn", "aten.mkldnn_rnn_layer")
INT8_MATMUL = "aten._int_mm"
FLOAT8_MATMUL = "aten._scaled_mm"
TO_COPY = "aten._to_copy"  # what `to()` runs
EQUAL = torch.ops.aten.equal.default
READ_SCALAR = torch.ops.aten._local_scalar_dense.default  # what `item()` runs
LOG_SOFTMAX = torch.ops.aten._log_softmax.default  # what `log_softmax` and `cross_entropy` come down to
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
# Where a schema misleads. The first brings in a new tensor that was made from Python's numbers.
_IS_VIEW = {"aten.lift_fresh": False, "aten._unsafe_view": True, "aten.unsafe_split": True}


class Schema(NamedTuple):
    """What an operator does with its arguments."""

    name: str  # without the overload, such as "aten.mm"
    arguments: tuple[str, ...]
    written: tuple[int, ...]  # the positions of the arguments whose values it may change
    is_view: bool
    reshapes_in_place: bool  # such as `unsqueeze_`
    returns_nothing: bool
    takes_device: bool
    is_random: bool
    is_pointwise: bool

    def written_tensors(self, args: Args, kwargs: Kwargs) -> list[Tensor]:
        return tensors_in(args[i] if i < len(args) else kwargs.get(self.arguments[i]) for i in self.written)


@functools.cache
def schema_of(operator: Operator) -> Schema:
    schema, name = operator._schema, str(operator.overloadpacket)
    names = tuple(argument.name for argument in schema.arguments)
    reshapes = torch.Tag.inplace_view in operator.tags
    # Batch norm's running statistics and the output of a collective are written to, though no schema says so.
    declared = torch._C._SchemaInfo(schema)
    written = [i for i, key in enumerate(names) if declared.is_mutable(key) or (operator.namespace, i) == ("c10d", 0)]
    return Schema(
        name=name,
        arguments=names,
        written=() if reshapes else tuple(written),
        is_view=_IS_VIEW.get(name, operator.is_view),
        reshapes_in_place=reshapes,
        returns_nothing=not schema.returns,
        takes_device=any(argument.name == "device" and argument.kwarg_only for argument in schema.arguments),
        is_random=torch.Tag.nondeterministic_seeded in operator.tags,
        is_pointwise=torch.Tag.pointwise in operator.tags,
    )


def tensors_in(arguments: Iterable[object]) -> list[Tensor]:
    """Quicker than `tree_leaves`, since an operator's arguments are nested one deep at most."""
    tensors = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            tensors.append(argument)
        elif isinstance(argument, list | tuple):
            tensors += [value for value in argument if isinstance(value, Tensor)]
    return tensors


def map_tensors(function: Callable[[Tensor], object], args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """An operator's arguments, with `function` applied to each tensor."""
    mapped = functools.partial(_map_argument, function)
    return tuple(map(mapped, args)), {name: mapped(value) for name, value in kwargs.items()}


def _map_argument(function: Callable[[Tensor], object], argument: object) -> object:
    if isinstance(argument, list | tuple):
        return [function(value) if isinstance(value, Tensor) else value for value in argument]
    return function(argument) if isinstance(argument, Tensor) else argument


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """A dispatch mode that affects its own thread only.

    Entering one of torch's also sets flags for the whole process, which stop `torch.compile` in every thread. If two
    threads overlap, the flags stay set for good.
    """

    def __init__(self) -> None:
        pass

    def __enter__(self) -> Self:
        _python_dispatch._push_mode(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _python_dispatch._pop_mode()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch would wrap each call in `torch.compiler.disable`, which takes longer than most operators

    def __torch_dispatch__(
        self, func: Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return self.dispatch(func, args, kwargs or {})

    def dispatch(self, operator: Operator, args: Args, kwargs: Kwargs) -> object:
        raise NotImplementedError

    @contextlib.contextmanager
    def innermost(self) -> Iterator[None]:
        """Enter below the modes that are active, so as to see only the operators that they really run."""
        with _python_dispatch._disable_current_modes() as others, contextlib.ExitStack() as stack:
            for mode in (self, *reversed(others)):
                _python_dispatch._push_mode(mode)
                stack.callback(_python_dispatch._pop_mode, getattr(mode, "_mode_key", None))
            yield


class FunctionMode(TorchFunctionMode):
    """Has `call(function, args, kwargs)` make each call of torch's Python API."""

    def __init__(self, call: Callable[[Function, Args, Kwargs], object]) -> None:
        self._call = call

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return self._call(func, args, kwargs or {})


@contextlib.contextmanager
def modes_suspended() -> Iterator[None]:
    """torch's `_disable_current_modes` also serves `torch.export`, which makes it ten times as slow."""
    modes = [torch._C._pop_torch_dispatch_stack(None) for _ in range(torch._C._len_torch_dispatch_stack())]
    try:
        with torch._C.DisableTorchFunction():
            yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_dispatch_stack(mode)


def is_wrapper_subclass(tensor: Tensor) -> bool:
    """Whether the tensor runs its operators in Python, as a DTensor or one of torchao's does."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def alias_of(tensor: Tensor) -> Tensor:
    """A leaf of the same class on the same memory, with a version counter of its own and no hooks."""
    if is_wrapper_subclass(tensor):
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        data = tensor.detach()
        return torch.nn.Parameter(data, tensor.requires_grad) if is_parameter else data
    return Tensor._make_subclass(type(tensor), tensor.data, tensor.requires_grad)


def become(tensor: Tensor, other: Tensor) -> None:
    """Turn `tensor` into `other`, in place. `torch.utils.swap_tensors` refuses a tensor that has weak references."""
    torch._C._swap_tensor_impl(tensor, other)
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    tensor.__dict__, other.__dict__ = other.__dict__, tensor.__dict__


class WrapperTensor(Tensor):
    """The base of a tensor on the CPU that has no data."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def without_data(cls, like: Tensor) -> Self:
        layout: Kwargs = {"strides": like.stride(), "storage_offset": like.storage_offset()}
        return cls._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=torch.device("cpu"), **layout)

    def adopt_layout(self, like: Tensor) -> None:
        """Take another shape and strides in place. The meta kernel does that without looking for data."""
        with torch.utils._mode_utils.no_dispatch(), torch._C._PreserveDispatchKeyGuard():
            torch._C._set_meta_in_tls_dispatch_include(True)
            self.as_strided_(like.shape, like.stride(), like.storage_offset())


def torch_flop_formulas() -> Mapping[str, Callable[..., int]]:
    """The formulas of torch's own counter by operator name, with those that other libraries have registered."""
    from torch.utils.flop_counter import flop_registry

    return {str(operator): formula for operator, formula in flop_registry.items()}
