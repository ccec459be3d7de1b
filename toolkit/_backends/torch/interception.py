"""Intercept a few aten operators, on the threads that ask for it. This file imports torch.

A dispatch mode would send every operator through Python, and stop `torch.compile`. Instead, a kernel is registered for
just the operators of interest, under a dispatch key that is off unless a thread turns it on. Autograd copies the keys
of the thread that calls `backward` to its own threads, and compiled code calls the same operators.

Two things would break this. Removing a kernel frees it while another thread may be inside, so the kernels are
registered once and stay. And the key must be no back end's: each key below `BackendSelect`, `CustomRNGKeyId` included,
inherits the generic kernel of every operator, which would then run in place of the device's own. `GenericMode` is
reserved for a thread-local mode, and no library uses it. It comes first, before autocast, autograd and subclasses.

Run on torch 2.6 and 2.14.
"""

import functools
import threading
from collections.abc import Callable, Iterable

import torch

from toolkit._backends.torch.compiler import never_compile
from toolkit._backends.torch.dispatch import (
    Args,
    DispatchMode,
    Function,
    Kwargs,
    Operator,
    is_wrapper_subclass,
    schema_of,
    tensors_in,
)

Listener = Callable[[str, Args, object], None]
"""Is given an operator's name, such as "aten.mm", its arguments and its result. It must not raise."""

_KEY_NAME = "TESTING_ONLY_GenericMode"
_KEY = torch._C._dispatch_key_parse(_KEY_NAME)
_KEY_SET = torch._C.DispatchKeySet(_KEY)
_BELOW = torch._C._dispatch_keyset_full_after(_KEY)


def _bits(*names: str) -> int:
    return sum(torch._C.DispatchKeySet(torch._C._dispatch_key_parse(name)).raw_repr() for name in names)


# With one of these, the call's own arguments do not tell what runs.
_INDIRECT = _bits("Python")  # a tensor subclass or a mode
_TRANSFORMED = _bits("FuncTorchDynamicLayerBackMode")  # `vmap`, `grad` and their kin


class _ThreadListeners(threading.local):
    listeners: tuple[Listener, ...] | None = None  # None on autograd's threads, which never subscribe


class Interception:
    """Calls listeners after each of the named operators. There is one in a process."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = frozenset(names)
        self._open: tuple[Listener, ...] = ()
        self._thread = _ThreadListeners()
        self._lock = threading.RLock()  # garbage collection may close a listener in a thread that holds it
        self._libraries: list[torch.library.Library] = []

    def open(self, listener: Listener) -> None:
        with self._lock:
            self._open += (listener,)
            if not self._libraries:
                self._register()

    def close(self, listener: Listener) -> None:
        with self._lock:
            self._open = tuple(other for other in self._open if other != listener)
        self.subscribe(listener, False)

    def subscribe(self, listener: Listener, wanted: bool) -> None:
        """Start or stop telling an open listener of this thread's operators."""
        others = tuple(other for other in self._thread.listeners or () if other != listener and other in self._open)
        self._thread.listeners = (*others, listener) if wanted else others
        torch._C._dispatch_tls_set_dispatch_key_included(_KEY, bool(self._thread.listeners))

    def report(self, name: str, args: Args, result: object) -> None:
        if name in self._names:
            own = self._thread.listeners
            for listener in self._open if own is None else own:
                listener(name, args, result)

    def _register(self) -> None:
        others, library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
        self._libraries = [others, library]
        others.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
        # Higher-order operators, such as `torch.cond`, are dispatched in Python, where that fallback is unknown.
        torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_KEY)
        for higher_order in list(torch._ops._higher_order_ops.values()):
            higher_order.fallthrough(_KEY)
        for name in self._names:
            packet = getattr(torch.ops.aten, name.removeprefix("aten."), None)
            for overload in packet.overloads() if packet else ():
                operator = getattr(packet, overload)
                if torch._C._dispatch_has_kernel(operator.name()):  # some overloads exist only in TorchScript
                    library.impl(operator, self._kernel(name, operator), _KEY_NAME, with_keyset=True)

    def _kernel(self, name: str, operator: Operator) -> Function:
        run = operator._handle.redispatch_boxed
        # An operator that is made of others, such as a convolution, is reported once.
        key_off = functools.partial(torch._C._ExcludeDispatchKeyGuard, _KEY_SET)

        def kernel(keys: torch._C.DispatchKeySet, *args: object, **kwargs: object) -> object:
            if keys.raw_repr() & _TRANSFORMED:  # the call comes here again, with the shapes that really run
                return run(keys & _BELOW, *args, **kwargs)
            with key_off():
                if not keys.raw_repr() & _INDIRECT:
                    result = run(keys & _BELOW, *args, **kwargs)
                    self.report(name, args, result)
                    return result
                if _is_only_inferring_shapes():
                    return run(keys & _BELOW, *args, **kwargs)
                with _PlainOperators(self).innermost():
                    return run(keys & _BELOW, *args, **kwargs)

        never_compile(kernel)  # the eager parts of a compiled model run with the compiler watching
        return kernel


class _PlainOperators(DispatchMode):
    """Reports what a call comes down to, such as the matmul of a DTensor's local shard."""

    def __init__(self, interception: Interception) -> None:
        self._interception = interception

    def dispatch(self, operator: Operator, args: Args, kwargs: Kwargs) -> object:
        if _is_only_inferring_shapes():
            return operator(*args, **kwargs)
        if any(map(is_wrapper_subclass, tensors_in((*args, *kwargs.values())))):
            return NotImplemented  # the subclass goes first
        result = operator(*args, **kwargs)
        self._interception.report(schema_of(operator).name, args, result)
        return result


def _is_only_inferring_shapes() -> bool:
    """The compiler and DTensor run operators on torch's fake tensors before they run them for real."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
