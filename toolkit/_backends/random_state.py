"""The state of Python's, numpy's and torch's random generators, as values that `torch.load` accepts by default.

Run on Python 3.11, numpy 1.26 and 2, and torch 2.6 and 2.14.
"""

import random
import sys
from collections.abc import Iterable, Mapping
from typing import Any, Self

from toolkit._base.imports import is_instance


class RandomState:
    """Some generators by name. One may be a module that has a global generator, such as `random`."""

    def __init__(self, generators: Mapping[str, Any]) -> None:
        self.generators = generators

    @classmethod
    def of_the_host(cls, others: Mapping[str, Any]) -> Self:
        """The global generators of the libraries that have been imported, and `others`."""
        generators: dict[str, Any] = {"python": random}
        if "numpy" in sys.modules:
            generators["numpy"] = sys.modules["numpy"].random
        if "torch" in sys.modules:
            generators["torch"] = sys.modules["torch"].default_generator
        return cls({**generators, **others})

    @classmethod
    def of_the_process(cls) -> Self:
        """Those of the host, and that of the current accelerator if it is in use."""
        import torch

        accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        module = torch.get_device_module(accelerator) if accelerator else None
        is_in_use = accelerator and getattr(module, "is_initialized", lambda: True)()
        return cls.of_the_host({accelerator.type: module} if accelerator and is_in_use else {})

    def state_dict(self) -> dict[str, Any]:
        return {name: _get(generator) for name, generator in self.generators.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in self.generators.keys() & state.keys():
            _set(self.generators[name], state[name])


def generators_in(holders: Iterable[object]) -> dict[str, Any]:
    """The generators that these objects have as attributes, such as a sampler's."""
    return {
        f"{index}.{name}": value
        for index, holder in enumerate(holders)
        for name, value in getattr(holder, "__dict__", {}).items()
        if type(value) is random.Random
        or is_instance(value, "torch", "Generator")
        or any(is_instance(value, "numpy.random", kind) for kind in ("Generator", "RandomState"))
    }


def _get(generator: Any) -> object:
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if hasattr(generator, "get_rng_state"):
        return generator.get_rng_state()
    if is_instance(generator, "torch", "Generator"):
        return generator.get_state()
    is_modern = is_instance(generator, "numpy.random", "Generator")
    return _without_arrays(generator.bit_generator.state if is_modern else generator.get_state(legacy=False))


def _set(generator: Any, state: Any) -> None:
    if hasattr(generator, "setstate"):
        generator.setstate(state)
    elif hasattr(generator, "set_rng_state"):
        generator.set_rng_state(state.cpu())
    elif is_instance(generator, "torch", "Generator"):
        generator.set_state(state.cpu())
    elif is_instance(generator, "numpy.random", "Generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _without_arrays(value: Any) -> object:
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value
