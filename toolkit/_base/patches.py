"""Wrapping a method of one object for a while, where its library offers no hook."""

import contextlib
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def patched(instance: object, name: str, function: Callable[..., object]) -> Iterator[None]:
    """A block in which `function` takes the place of this method. The class is left alone."""
    attributes = vars(instance)
    own = attributes.get(name)
    attributes[name] = function
    try:
        yield
    finally:
        if own is None:
            attributes.pop(name, None)
        else:
            attributes[name] = own
