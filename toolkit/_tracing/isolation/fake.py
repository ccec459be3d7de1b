"""Fake tensors, which pass for a CPU's and take no memory, and the sandboxes that make them.

The meta device alone is not enough to run a step: autocast ignores it, and attention on it falls back to the kernel
that keeps the whole score matrix. torch's own fake tensors would do, but transformers recognises them, and then builds
masks that a real run does without. Our `FakeTensor` says that it is on the CPU, and computes on a meta tensor inside.

Code may keep a tensor for longer than the step, in a `functools.cache` or on a class, and hand it to a real model
later. So when a sandbox ends, each tensor that is still alive becomes the real one if constants alone made it. Any
other raises at its first use.
"""

import contextlib
import gc
import weakref
from collections.abc import Hashable
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from toolkit._backends.torch.dispatch import (
    Args,
    Function,
    Kwargs,
    Operator,
    WrapperTensor,
    become,
    map_tensors,
    modes_suspended,
    schema_of,
    tensors_in,
)
from toolkit._backends.transformers import single_process_replacements
from toolkit._backends.triton import launch_replacements
from toolkit._tracing.isolation import values
from toolkit._tracing.isolation.meta_kernels import META_KERNELS
from toolkit._tracing.isolation.randomness import HIGHEST_DRAW
from toolkit._tracing.isolation.sandbox import Sandbox
from toolkit._tracing.isolation.switches import Replacement
from toolkit.errors import ToolkitError

aten = torch.ops.aten

_META = torch.device("meta")
_WORTH_COLLECTING = 2**24  # bytes. Beyond this, garbage collection is quicker than making real what is only garbage.


class FakeTensorError(ToolkitError, RuntimeError):
    """A fake tensor was used after its trace."""


class FakeTensor(WrapperTensor):
    meta: Tensor

    def __new__(cls, meta: Tensor) -> Self:
        fake = cls.without_data(like=meta)
        fake.meta = meta
        return fake

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> NoReturn:
        fake = next(tensor for tensor in tensors_in((*args, *(kwargs or {}).values())) if isinstance(tensor, cls))
        raise FakeTensorError(
            f"{func} was given {fake!r}, which has no values. toolkit made it while it traced a model without memory, "
            "for estimate_memory or trace_flops, and the model's code or a hook kept it, perhaps in a cache. "
            "Clear that cache"
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FakeTensor({tuple(self.shape)}, {self.dtype})"

    def tolist(self) -> Any:
        return self._real().tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray[Any, Any]:
        return self._real().numpy()

    def data_ptr(self) -> NoReturn:
        # The address would be null, and the kernel would be launched on it.
        raise RuntimeError("the model hands its tensors to a kernel from outside torch")

    def _real(self) -> Tensor:
        with modes_suspended():
            return values.real_value(self.meta)


class _WithoutMemory(Sandbox):
    """Runs operators on meta tensors, and follows the values that are known."""

    def __init__(self, *, lone_draw: float | None = HIGHEST_DRAW) -> None:
        super().__init__(lone_draw=lone_draw)
        self._made: list[weakref.ref[Tensor]] = []
        self._layouts: dict[Hashable, object] = {}

    def _run_on_meta(self, operator: Operator, args: Args, kwargs: Kwargs) -> object:
        schema = schema_of(operator)
        if schema.is_view or schema.reshapes_in_place:
            return operator(*args, **kwargs)
        try:
            result = None if schema.returns_nothing else self._infer_shapes(operator, args, kwargs)
        except RuntimeError:
            if not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}:
                raise
            return values.run_with_values(operator, args, kwargs)
        values.record(operator, args, kwargs, result)
        return result

    def _infer_shapes(self, operator: Operator, args: Args, kwargs: Kwargs) -> object:
        """torch infers most shapes in Python, and every layer asks the same questions, so the answers are kept."""
        schema = schema_of(operator)
        key = (operator, _signature(args), *kwargs, _signature(tuple(kwargs.values())))
        layouts: Any = self._layouts.get(key)
        if layouts is not None:
            if schema.written:
                return args[0]
            tensors = [torch.empty_strided(*layout, dtype=dtype, device=_META) for *layout, dtype in layouts]
            return tensors[0] if len(tensors) == 1 else tuple(tensors)
        result = META_KERNELS.get(schema.name, operator)(*args, **kwargs)
        outputs = result if isinstance(result, tuple) else (result,)
        inputs = {id(tensor.untyped_storage()) for tensor in tensors_in(args)}
        is_new = all(isinstance(output, Tensor) and id(output.untyped_storage()) not in inputs for output in outputs)
        if result is args[0] if schema.written else is_new:
            self._layouts[key] = [(output.shape, output.stride(), output.dtype) for output in outputs]
        return result

    def _inherited_settings(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def _finish(self) -> None:
        def constants() -> list[Tensor]:
            alive = [tensor for reference in self._made if (tensor := reference()) is not None]
            return [tensor for tensor in alive if not tensor.requires_grad and values.is_constant(_meta_of(tensor))]

        if sum(tensor.nbytes for tensor in constants()) > _WORTH_COLLECTING:
            gc.collect()
        for tensor in constants():
            with contextlib.suppress(RuntimeError):  # it is too large, and stays as it is
                become(tensor, values.real_value(_meta_of(tensor)))
        self._made.clear()


class FakeSandbox(_WithoutMemory):
    """Every tensor is fake but a lone number, such as an optimizer's count of steps."""

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        with modes_suspended():
            return self._wrap(torch.empty(shape, dtype=dtype, device=_META))

    def _wrap(self, meta: Tensor) -> Tensor:
        fake = FakeTensor(meta)
        self._made.append(weakref.ref(fake))
        return fake

    def _stand_in(self, tensor: Tensor) -> Tensor:
        fake = self._wrap(values.meta_like(_meta_of(tensor)))
        if isinstance(tensor, Parameter):
            with self:
                return Parameter(fake, tensor.requires_grad)
        return fake.requires_grad_(tensor.requires_grad)

    def _is_foreign(self, tensor: Tensor) -> bool:
        return type(tensor) is not FakeTensor and super()._is_foreign(tensor)

    def _call(self, function: Function, args: Args, kwargs: Kwargs) -> object:
        if function == _SET_DATA and isinstance(args[0], FakeTensor) and isinstance(args[1], FakeTensor):
            args[0].meta = args[1].meta
        if function is Tensor.cuda or function is Tensor.pin_memory:
            return args[0]
        if function is Tensor.to or "device" in kwargs:  # torch would start the GPU, or fail for want of one
            args, kwargs = tuple(map(_on_cpu, args)), {name: _on_cpu(value) for name, value in kwargs.items()}
        if function is torch.nn.functional.ctc_loss:  # C++ would write a list of lengths into a fake tensor
            args = (*args[:2], *(torch.as_tensor(lengths) for lengths in args[2:4]), *args[4:])
        result = super()._call(function, args, kwargs)
        if type(result) is FakeTensor and function in _MATMULS and torch.is_autocast_enabled("cpu"):
            values.mark_assumed(result.meta)  # its precision is that of the plan, which the real run may not have
        return result

    def _replacements(self) -> list[Replacement]:
        return super()._replacements() + launch_replacements()

    def _dispatch(self, operator: Operator, args: Args, kwargs: Kwargs) -> object:
        if operator is aten.detach.default and type(args[0]) is FakeTensor:  # a short cut for the commonest operator
            return self._wrap(args[0].meta.detach())
        schema = schema_of(operator)
        originals: dict[int, Tensor] = {}

        def unwrap(tensor: Tensor) -> Tensor:
            meta = tensor.meta if isinstance(tensor, FakeTensor) else self._constant(tensor)
            originals[id(meta)] = tensor
            return meta

        def wrap(meta: Tensor) -> Tensor:
            original = originals.get(id(meta))
            if original is None or operator is aten.lift_fresh.default:
                return self._wrap(meta)
            if isinstance(original, FakeTensor) and schema.reshapes_in_place:
                original.adopt_layout(meta)
            return original

        inputs = tensors_in((*args, *kwargs.values()))
        has_only_numbers = all(type(tensor) is Tensor and not tensor.ndim and not tensor.is_meta for tensor in inputs)
        if has_only_numbers and not schema.takes_device:
            return super()._dispatch(operator, args, kwargs)
        meta_args, meta_kwargs = map_tensors(unwrap, args, kwargs)
        if schema.takes_device:
            meta_kwargs["device"] = _META
        result = self._run_on_meta(operator, meta_args, meta_kwargs)
        if has_only_numbers and isinstance(result, Tensor) and not result.ndim:
            return super()._dispatch(operator, args, kwargs | {"device": torch.device("cpu")})
        if isinstance(result, Tensor):
            return wrap(result)
        if isinstance(result, list | tuple):
            return type(result)(wrap(item) if isinstance(item, Tensor) else item for item in result)
        return result

    def _constant(self, tensor: Tensor) -> Tensor:
        """A real tensor that the code made from Python's numbers or numpy's, or found outside the model."""
        return tensor if tensor.is_meta else values.meta_like(self._redirected(tensor), is_constant=True)


class MetaSandbox(_WithoutMemory):
    """For building a model on the meta device. It leaves out the initialisation, which takes much of the time."""

    def __init__(self) -> None:
        super().__init__()
        self.default_dtype = torch.float32

    def _replacements(self) -> list[Replacement]:
        # transformers builds in another dtype by setting torch's default, which all threads share.
        default_dtype: list[Replacement] = [
            (torch, "get_default_dtype", lambda: self.default_dtype),
            (torch, "set_default_dtype", lambda dtype: setattr(self, "default_dtype", dtype)),
        ]
        return super()._replacements() + single_process_replacements() + default_dtype

    def _inherited_settings(self) -> contextlib.AbstractContextManager[object]:
        return _META

    def _is_foreign(self, tensor: Tensor) -> bool:
        return False

    def _call(self, function: Function, args: Args, kwargs: Kwargs) -> object:
        if getattr(function, "__module__", None) == "torch.nn.init" and kwargs["tensor"].is_meta:
            return kwargs["tensor"]
        if function is torch.tensor and "device" not in kwargs and not tensors_in(args):  # meta would drop the values
            real = function(*args, **kwargs, device="cpu")
            is_default = real.dtype is torch.float32 and "dtype" not in kwargs and not isinstance(args[0], np.ndarray)
            return (
                real.detach().to(_META, self.default_dtype if is_default else None).requires_grad_(real.requires_grad)
            )
        return function(*args, **kwargs)

    def _dispatch(self, operator: Operator, args: Args, kwargs: Kwargs) -> object:
        inputs = tensors_in(args)
        if kwargs.get("device") != _META and not any(tensor.is_meta for tensor in inputs):
            return super()._dispatch(operator, args, kwargs)
        if kwargs.get("device", _META) != _META and schema_of(operator).name == "aten._to_copy":
            return operator(values.real_value(args[0]), **kwargs)
        if not all(tensor.is_meta for tensor in inputs) and not schema_of(operator).written:
            args, kwargs = map_tensors(
                lambda real: real if real.is_meta else values.meta_like(real, is_constant=True), args, kwargs
            )
        result = self._run_on_meta(operator, args, kwargs)
        has_default_dtype = not inputs and kwargs.get("dtype") is None and isinstance(result, Tensor)
        if has_default_dtype and result.is_floating_point() and result.dtype is not self.default_dtype:  # type: ignore[attr-defined]
            result = self._run_on_meta(operator, args, kwargs | {"dtype": self.default_dtype})
        self._made += map(weakref.ref, tensors_in([result]))
        return result


_MATMULS = {
    getattr(owner, name)
    for owner in (torch, Tensor, torch.nn.functional)
    for name in ("matmul", "__matmul__", "mm", "bmm", "einsum", "linear", "conv1d", "conv2d")
    if hasattr(owner, name)
}
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


def _on_cpu(argument: object) -> object:
    return "cpu" if isinstance(argument, str | torch.device) and str(argument).startswith("cuda") else argument


def _meta_of(tensor: Tensor) -> Tensor:
    return tensor.meta if isinstance(tensor, FakeTensor) else tensor


def _signature(value: object) -> Hashable:
    """All that an argument can tell an operator about the shape of its result."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple([_signature(item) for item in value])
    return type(value), value
