"""Module hooks that stay out of every copy of their model, and a stack of the modules being called.

torch keeps hooks in dicts on the module, so `torch.save(model)`, `copy.deepcopy` and `torch.jit.script` would take ours
along. Those three look up `__reduce_ex__` or `values` on the dict itself before its class, so each dict that holds a
hook of ours is given versions that leave it out. The dict stays the same object, and users' own handles go on working.
A module runs its hooks through `items`, which is untouched.

Run on torch 2.6 and 2.14.
"""

import contextlib
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch.nn import Module

from toolkit._backends.torch.dispatch import Args, Kwargs

Hooks = dict[int, Any]
_State = TypeVar("_State")

_HIDDEN = "hidden_ids"
_lock = threading.RLock()


def add_hooks(
    module: Module,
    undo: contextlib.ExitStack,
    *,
    before: Callable[[Module, Args, Kwargs], None] | None = None,
    after: Callable[[Module, Args, Kwargs, object], None] | None = None,
) -> None:
    """Call `before` ahead of each call of `module`, and `after` behind it even if it fails, until `undo` is closed."""
    # TorchScript's own methods refuse hooks. Those of `Module` do not, and the hooks run when Python calls the module.
    if before is not None:
        handle = undo.enter_context(Module.register_forward_pre_hook(module, before, with_kwargs=True))
        undo.enter_context(_hidden(handle.id, module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs))
    if after is not None:
        handle = undo.enter_context(Module.register_forward_hook(module, after, with_kwargs=True, always_call=True))
        flags = module._forward_hooks_with_kwargs, module._forward_hooks_always_called
        undo.enter_context(_hidden(handle.id, module._forward_hooks, *flags))


def users_hooks(hooks: Hooks) -> Hooks:
    """A copy of one of a module's dicts of hooks, without ours."""
    hidden = getattr(hooks, _HIDDEN, ())
    return OrderedDict((key, hook) for key, hook in hooks.items() if key not in hidden)


@contextlib.contextmanager
def _hidden(hook_id: int, *dicts: Hooks) -> Iterator[None]:
    with _lock:
        for hooks in dicts:
            vars(hooks).setdefault(_HIDDEN, set()).add(hook_id)
            vars(hooks)["__reduce_ex__"] = lambda protocol, hooks=hooks: users_hooks(hooks).__reduce_ex__(protocol)
            vars(hooks)["values"] = lambda hooks=hooks: users_hooks(hooks).values()
    try:
        yield
    finally:
        with _lock:
            for hooks in dicts:
                vars(hooks)[_HIDDEN].discard(hook_id)
                if not vars(hooks)[_HIDDEN]:
                    vars(hooks).clear()


class CallStack(threading.local, Generic[_State]):
    """The calls of watched modules that are in progress, outermost first. Each thread has its own.

    `enter(module, args, kwargs)` makes the state of a call, which `leave(state, args, kwargs, output)` is given while
    it is still on the stack. After an exception, the output is None. Neither is called in compiled code.
    """

    def __init__(
        self, enter: Callable[[Module, Args, Kwargs], _State], leave: Callable[[_State, Args, Kwargs, object], None]
    ) -> None:
        self.calls: list[_State] = []
        self._modules: list[Module] = []
        self._enter = enter
        self._leave = leave

    def watch(self, module: Module, undo: contextlib.ExitStack) -> None:
        # The hooks are told the module, since DataParallel calls them on a replica of it.
        add_hooks(
            module, undo, before=functools.partial(_push, self, module), after=functools.partial(_pop, self, module)
        )

    def clear(self) -> None:
        """Forget calls that an interrupt has left open. torch runs no hook after one."""
        self.calls.clear()
        self._modules.clear()

    def push(self, module: Module, args: Args, kwargs: Kwargs) -> None:
        self.calls.append(self._enter(module, args, kwargs))
        self._modules.append(module)

    def pop(self, module: Module, args: Args, kwargs: Kwargs, output: object) -> None:
        if self._modules and self._modules[-1] is module:  # an earlier hook may have raised before the call was pushed
            try:
                self._leave(self.calls[-1], args, kwargs, output)
            finally:
                del self.calls[-1], self._modules[-1]


def _push(stack: CallStack[_State], module: Module, called: Module, args: Args, kwargs: Kwargs) -> None:
    if not torch.compiler.is_compiling():
        stack.push(module, args, kwargs)


def _pop(stack: CallStack[_State], module: Module, called: Module, args: Args, kwargs: Kwargs, output: object) -> None:
    if not torch.compiler.is_compiling():
        stack.pop(module, args, kwargs, output)
