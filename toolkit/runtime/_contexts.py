"""Stacked contexts, and where tensors are made."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator
from types import TracebackType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


class ContextManagers:
    """Enter a list of context managers as one, and give the list of their values.

    >>> from contextlib import nullcontext, suppress
    >>> with ContextManagers([nullcontext("first"), suppress(KeyError)]) as values:
    ...     {}["absent"]
    >>> values
    ['first', None]

    Args:
        context_managers: They exit in reverse order, and may suppress an exception of the block. If one fails to
            enter, those before it exit, and its error is raised whatever they answer: the block must not run then.
    """

    def __init__(self, context_managers: Iterable[contextlib.AbstractContextManager[Any]]) -> None:
        self.context_managers = list(context_managers)
        self._entered: list[contextlib.ExitStack] = []

    def __enter__(self) -> list[Any]:
        stack = contextlib.ExitStack()
        try:
            values = [stack.enter_context(manager) for manager in self.context_managers]
        except BaseException:
            stack.__exit__(*sys.exc_info())
            raise
        self._entered.append(stack)
        return values

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        return bool(self._entered.pop().__exit__(kind, error, traceback))


@contextlib.contextmanager
def device_guard(device: str | torch.device = "cpu", dev_id: int = 0) -> Iterator[None]:
    """Make `device` the default for new tensors in this thread, until the block ends.

    >>> import torch
    >>> with device_guard("meta"):
    ...     torch.ones(2).device.type
    'meta'

    Args:
        device: `"cpu"`, `"meta"`, an accelerator's name, or `"gpu"` for whichever accelerator is present.
        dev_id: Picks among several accelerators, as the number in `"cuda:1"` does.

    Returns:
        A context manager.

    Raises:
        ValueError: The device is unknown or absent.
    """
    with _find_device(str(device), dev_id):
        yield


def _find_device(name: str, dev_id: int) -> torch.device:
    import torch

    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    count = torch.accelerator.device_count() if accelerator else 0
    kind, colon, number = name.lower().partition(":")
    if colon and not (number.isdecimal() and dev_id in (0, int(number))):
        raise ValueError(f"device {name!r} with dev_id={dev_id} does not name one device; expected the like of 'gpu:1'")
    index = int(number) if colon else dev_id
    if kind in ("cpu", "meta"):
        return torch.device(kind)
    if accelerator and kind in ("gpu", accelerator.type) and 0 <= index < count:
        return torch.device(accelerator.type, index)
    others = f"and {count} of {accelerator.type!r} (or 'gpu')" if accelerator else "but no accelerator"
    raise ValueError(f"there is no device {kind!r} with index {index}; this machine has 'cpu' and 'meta', {others}")


def lazy_init() -> contextlib.AbstractContextManager[None]:
    """Build modules without allocating or initialising their weights.

    >>> import torch
    >>> with lazy_init():
    ...     layer = torch.nn.Linear(1_000_000, 1_000_000)
    >>> layer.weight.shape, layer.weight.is_meta
    (torch.Size([1000000, 1000000]), True)

    Returns:
        A context manager in which parameters and buffers are made on the meta device. Give them values with
        `load_state_dict(state, assign=True)`. A buffer that is not in the state dict, such as a rotary embedding's
        frequencies, has to be computed again.
    """
    return device_guard("meta")
