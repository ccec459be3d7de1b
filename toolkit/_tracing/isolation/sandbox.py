"""Running a function on copies of its arguments, on a thread of its own.

Much of torch's state belongs to a thread: grad mode, autocast, the default device, dispatch and function modes, and
the meter's counting. A new thread starts with none of the user's and takes ours with it when it ends. It is also never
interrupted in the middle of cleaning up: Ctrl-C reaches the caller, who asks it to stop at its next operator.

The copies' tensors share memory with the originals, so a trace does not double the weights. The first operator that
would write to memory which the sandbox did not allocate makes a copy of it, and from then on every operator is
redirected to that copy. That also protects a tensor that the model reaches in some other way, such as a global. Only
a kernel that bypasses torch's dispatcher can get past it.
"""

import contextlib
import contextvars
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from types import ModuleType
from typing import TypeVar, TypeVarTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from toolkit._backends.torch.autograd import leaf_of, nodes_behind
from toolkit._backends.torch.compiler import load_compiler
from toolkit._backends.torch.dispatch import (
    EQUAL,
    READ_SCALAR,
    Args,
    DispatchMode,
    Function,
    FunctionMode,
    Kwargs,
    Operator,
    Schema,
    alias_of,
    is_wrapper_subclass,
    map_tensors,
    modes_suspended,
    schema_of,
    tensors_in,
)
from toolkit._backends.torch.nn import quick_storage_id
from toolkit._backends.torch.openmp import release_idle_workers
from toolkit._tracing.isolation.copies import CACHED_FUNCTION, Copier
from toolkit._tracing.isolation.randomness import HIGHEST_DRAW, PrivateRandomness
from toolkit._tracing.isolation.switches import Replacement, compiler_off, replaced, warnings_off
from toolkit.errors import UnsupportedModelError

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")

_LARGEST_CLONED = 2**20  # bytes. A small buffer is cloned at once, in case it is written to through numpy or Triton.
# One sandbox runs at a time. The GIL leaves little to gain, and libraries patch globals while they build a model.
_turns: dict[int, threading.Lock] = {}  # by process, since a fork copies a lock without the thread that holds it
_inside = threading.local()
_storage_id = quick_storage_id()


class Sandbox(DispatchMode):
    """Runs one function, with real values. By default, LayerDrop and the like skip nothing: see `PrivateRandomness`."""

    def __init__(self, *, lone_draw: float | None = HIGHEST_DRAW) -> None:
        self.copy = Copier(self._new_stand_in)
        self.randomness = PrivateRandomness(lone_draw)
        self._is_cancelled = False
        self._stand_ins: set[int] = set()
        self._allocated: set[int] = set()  # storages, by id
        self._written: dict[int, torch.UntypedStorage] = {}  # our copy of each foreign storage that was written to

    def run(self, work: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
        """`work`, called with copies of `arguments`. It must return no tensor of the sandbox."""
        outcome: Future[_Result] = Future()
        settings = self._inherited_settings()
        is_nested = getattr(_inside, "is_true", False)  # a hook may start a trace
        turn = contextlib.nullcontext() if is_nested else _turns.setdefault(os.getpid(), threading.Lock())

        def main() -> None:
            _inside.is_true = True
            try:
                with turn:
                    load_compiler()  # not under the meta device, since torch 2.6 reads values as it imports
                    with settings, self._cleaning_up():
                        result = self._run_here(work, arguments)
            except BaseException as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(result)

        thread = threading.Thread(target=contextvars.copy_context().run, args=[main], name="toolkit", daemon=True)
        release_idle_workers()
        try:
            thread.start()
            return outcome.result()
        finally:
            self._is_cancelled = True
            if thread.ident is not None:
                thread.join()

    def backward(self, roots: list[Tensor], *, retain_graph: bool | None = None) -> None:
        """Run the backward pass, unless a gradient would reach a tensor outside the sandbox."""
        with modes_suspended():
            leaves = [leaf for leaf in map(leaf_of, nodes_behind(roots)) if leaf is not None and self._is_foreign(leaf)]
            if leaves:
                raise UnsupportedModelError(
                    f"the step depends on a trainable tensor of shape {tuple(leaves[0].shape)} that the model does not "
                    "hold, and tracing it would change its gradient. Make it a parameter of the model, or detach it"
                )
        # Given tensors, `backward` would step out of the function modes, and recompute without them.
        edges = [get_gradient_edge(root) for root in roots]
        torch.autograd.backward(edges, [torch.ones_like(root) for root in roots], retain_graph)

    def dispatch(self, operator: Operator, args: Args, kwargs: Kwargs) -> object:
        if self._is_cancelled:
            raise KeyboardInterrupt
        if (operator is EQUAL or operator is READ_SCALAR) and len(tensors_in(args)) < len(args):
            # TorchScript compares and reads its constants. They reach a mode as plain numbers, which these refuse.
            return bool(args[0] == args[1]) if operator is EQUAL else args[0]
        if self.randomness.is_fixed(operator, args):
            operator = torch.ops.aten.ones.default if self.randomness.lone_draw else torch.ops.aten.zeros.default
        return self._dispatch(operator, args, kwargs)

    def _dispatch(self, operator: Operator, args: Args, kwargs: Kwargs) -> object:
        schema = schema_of(operator)
        inputs = tensors_in((*args, *kwargs.values()))
        if any(map(is_wrapper_subclass, inputs)):
            return NotImplemented  # the subclass goes first, and its own operators come here
        if schema.is_view or schema.reshapes_in_place:
            return operator(*args, **kwargs)
        for tensor in schema.written_tensors(args, kwargs) if schema.written else ():
            key = storage_of(tensor)
            if key and key not in self._allocated and key not in self._written:
                self._written[key] = tensor.untyped_storage().clone()
        if self._written:
            args, kwargs = map_tensors(self._redirected, args, kwargs)
        result = self._execute(operator, args, kwargs)
        read = list(map(storage_of, inputs))
        for tensor in tensors_in([result]):
            key = storage_of(tensor)
            if key not in read or schema.name == "aten.lift_fresh":
                self._allocated.add(key)
            self._on_result(schema, tensor, key, read)
        return result

    def _execute(self, operator: Operator, args: Args, kwargs: Kwargs) -> object:
        is_random = schema_of(operator).is_random
        return self.randomness.run(operator, args, kwargs) if is_random else operator(*args, **kwargs)

    def _on_result(self, schema: Schema, tensor: Tensor, storage: int, read: list[int]) -> None:
        """An operator has computed `tensor`, which lies in `storage`, from the storages that it `read`."""

    def _redirected(self, tensor: Tensor) -> Tensor:
        storage = self._written.get(storage_of(tensor))
        if storage is None:
            return tensor
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def _call(self, function: Function, args: Args, kwargs: Kwargs) -> object:
        """A trainable tensor that the code reaches without going through a copy is replaced as it is used."""
        for argument in args:
            if isinstance(argument, Tensor) and self._is_foreign(argument):
                args = tuple(
                    self.copy(value) if isinstance(value, Tensor) and self._is_foreign(value) else value
                    for value in args
                )
                break
        return function(*args, **kwargs)

    def _is_foreign(self, tensor: Tensor) -> bool:
        # The class comes first: `is_leaf` deadlocks on a view whose history autograd is rebuilding.
        if not isinstance(tensor, torch.nn.Parameter) or id(tensor) in self._stand_ins:
            return False
        return tensor.requires_grad and tensor.is_leaf and storage_of(tensor) not in self._allocated

    def _new_stand_in(self, tensor: Tensor) -> Tensor:
        with modes_suspended():
            stand_in = self._stand_in(tensor)
            self._stand_ins.add(id(stand_in))
            if stand_in.requires_grad:  # each gradient is dropped once complete, so that the pass never holds them all
                stand_in.register_post_accumulate_grad_hook(lambda leaf: setattr(leaf, "grad", None))
        return stand_in

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if type(tensor) is Tensor and storage_of(tensor) and tensor.nbytes <= _LARGEST_CLONED:
            cloned = tensor.detach().clone().requires_grad_(tensor.requires_grad)
            self._allocated.add(storage_of(cloned))
            return cloned
        alias = alias_of(tensor)
        if not is_wrapper_subclass(tensor):
            vars(alias).update(self.copy(dict(vars(tensor))))  # bitsandbytes keeps a weight's scales here
        return alias

    def _run_here(self, work: Callable[[*_Arguments], _Result], arguments: tuple[*_Arguments]) -> _Result:
        with warnings_off(), compiler_off():
            copies = [self.copy(argument) for argument in arguments]
            with replaced(self._replacements()), self, FunctionMode(self._call):
                return work(*copies)  # type: ignore[arg-type]

    def _replacements(self) -> list[Replacement]:
        own_files = _users_files()
        # The user's cached functions get caches that end with the sandbox.
        cached = [
            (file, name, self.copy(value))
            for file in own_files
            for name, value in list(vars(file).items())
            if type(value) is CACHED_FUNCTION and value.__wrapped__.__module__ in (file.__name__ for file in own_files)
        ]
        return [*self.randomness.replacements({*self.copy.files, *own_files}), *cached]

    @contextlib.contextmanager
    def _cleaning_up(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            cause: BaseException | None = error
            while cause is not None:  # the frames of a traceback would keep the whole pass in memory
                traceback.clear_frames(cause.__traceback__)
                cause = cause.__context__
            raise
        finally:
            del self.copy
            self._written.clear()
            self._finish()

    def _finish(self) -> None:
        """Called last, when only the user's own code can still hold a tensor of the sandbox."""

    def _inherited_settings(self) -> contextlib.AbstractContextManager[object]:
        """What a real pass needs of the caller's thread: its default device, its CUDA stream and its autocast."""
        device = torch.get_default_device()
        stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
        dtypes = {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}

        @contextlib.contextmanager
        def settings() -> Iterator[None]:
            if stream is not None:
                torch.cuda.set_stream(stream)  # which sets the current device too
            for kind, dtype in dtypes.items():
                torch.set_autocast_enabled(kind, True)
                torch.set_autocast_dtype(kind, dtype)
                torch.set_autocast_cache_enabled(False)
            with contextlib.nullcontext() if device.type == "cpu" else device:
                yield

        return settings()


def _users_files() -> list[ModuleType]:
    """The imported modules that are neither Python's, nor installed, nor ours: the user's script and its helpers."""
    return [module for name, module in sys.modules.copy().items() if _is_users_file(name)]


@functools.cache
def _is_users_file(name: str) -> bool:
    module = sys.modules.get(name)
    path = vars(module).get("__file__") if type(module) is ModuleType else None
    is_library = name.partition(".")[0] in {"toolkit", *sys.stdlib_module_names} or "-packages" in str(path)
    return name == "__main__" or (path is not None and not is_library)


def storage_of(tensor: Tensor) -> int:
    """0 for a tensor that has no plain storage, such as a sparse one."""
    is_plain = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return _storage_id(tensor) if is_plain else 0
