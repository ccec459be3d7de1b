"""Random numbers that come from generators of our own, so that the process's are neither used up nor rewound.

Saving the global state and restoring it afterwards would make another thread draw the same numbers twice. So torch's
random operators are given a generator as they are dispatched, and the functions of `random` and `numpy.random` are
replaced for this thread, also where the user's files have imported them by name. So are the functions that read and set
torch's state, with which checkpointing repeats a layer's dropout.
"""

import functools
import math
import random
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from toolkit._backends.torch.dispatch import Args, Function, Kwargs, Operator, schema_of, tensors_in
from toolkit._tracing.isolation.switches import Replacement, original_of

aten = torch.ops.aten

HIGHEST_DRAW = math.nextafter(1, 0)
_MOST_FIXED_DRAWS = 10_000  # so that a loop which draws until it gets a small number comes to an end
# Before torch 2.9 these take no generator. Each is the same as filling an empty tensor.
_FILLS = {aten.rand_like: aten.uniform_, aten.randn_like: aten.normal_, aten.randint_like: aten.random_}


class PrivateRandomness:
    """With `lone_draw`, a lone uniform number always has that value.

    Models branch on such numbers, as LayerDrop does in `if torch.rand([]) < rate: continue`. The step that has to be
    counted, and has to fit, is the dearest one, which is found at one end of the range.
    """

    def __init__(self, lone_draw: float | None = None) -> None:
        self.lone_draw = lone_draw
        self.fixed_draws = 0
        self.has_chosen = False  # whether Python's or numpy's other functions were called, such as `random.choice`
        self._generators: dict[torch.device, torch.Generator] = {}

    def replacements(self, files: Iterable[ModuleType]) -> Iterator[Replacement]:
        """What to replace for the thread that runs code from these files."""
        python, numpy = (original_of(file, "shuffle").__self__ for file in (random, np.random))  # type: ignore[attr-defined]
        twins = {id(python): random.Random(0), id(numpy): np.random.RandomState(0)}
        for file in {random, np.random, *files}:
            for name, value in list(vars(file).items()):
                if type(value) in _METHOD_TYPES and id(value.__self__) in twins:
                    yield file, name, self._fixed_if_lone(getattr(twins[id(value.__self__)], value.__name__))
        yield np.random, "seed", twins[id(numpy)].seed  # type: ignore[attr-defined]
        if (distributions := getattr(sys.modules.get("scipy.stats"), "rv_continuous", None)) is not None:
            # scipy holds numpy's global generator itself.
            base, generator = distributions.__mro__[1], np.random.RandomState(0)
            draw = original_of(base, "rvs")
            yield base, "rvs", lambda *args, **kwargs: draw(*args, **kwargs | {"random_state": generator})
        for owner in (torch, torch.random):
            yield owner, "manual_seed", self._seed
            yield owner, "get_rng_state", functools.partial(self._get_state, "cpu")
            yield owner, "set_rng_state", functools.partial(self._set_state, "cpu")
        for kind in ("cuda", "xpu", "mps"):
            yield getattr(torch, kind), "get_rng_state", functools.partial(self._get_state, kind)
            yield getattr(torch, kind), "set_rng_state", functools.partial(self._set_state, kind)

    def restart(self, seed: int) -> None:
        """Seed torch's numbers on every device that has drawn any."""
        for generator in self._generators.values():
            generator.manual_seed(seed)

    def is_fixed(self, operator: Operator, args: Args) -> bool:
        """Whether this call draws a lone number, which is to be `lone_draw`."""
        return operator is aten.rand.default and math.prod(args[0]) == 1 and self._may_fix()

    def run(self, operator: Operator, args: Args, kwargs: Kwargs) -> object:
        """Run a random operator on real tensors."""
        device = torch.device(kwargs.get("device") or next((tensor.device for tensor in tensors_in(args)), "cpu"))
        if device.type == "meta":
            return operator(*args, **kwargs)
        generator = self._generator(device)
        overload = _with_generator(operator)
        if overload is not None:
            return overload(
                *args[: schema_of(overload).arguments.index("generator")], **kwargs | {"generator": generator}
            )
        if operator.overloadpacket in _FILLS:
            return _FILLS[operator.overloadpacket](torch.empty_like(args[0], **kwargs), *args[1:], generator=generator)
        if device.type == "cpu":
            return _dropout(generator, *args) if operator is aten.native_dropout.default else operator(*args, **kwargs)
        return self._run_with_lent_state(operator, args, kwargs, device)

    def _run_with_lent_state(self, operator: Operator, args: Args, kwargs: Kwargs, device: torch.device) -> object:
        """A GPU's fused dropout and attention take no generator, so the device's own has our state for one launch."""
        backend = torch.get_device_module(device)
        get_state, set_state = original_of(backend, "get_rng_state"), original_of(backend, "set_rng_state")
        generator, users_state = self._generator(device), get_state(device)
        set_state(generator.get_state(), device)
        try:
            return operator(*args, **kwargs)
        finally:
            generator.set_state(get_state(device))
            set_state(users_state, device)

    def _generator(self, device: torch.device) -> torch.Generator:
        if device.type in ("cuda", "xpu") and device.index is None:
            device = torch.device(device.type, torch.get_device_module(device).current_device())
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(0)
        return self._generators[device]

    def _get_state(self, kind: str, device: int | str | torch.device | None = None) -> Tensor:
        return self._generator(_device(kind, device)).get_state()

    def _set_state(self, kind: str, new_state: Tensor, device: int | str | torch.device | None = None) -> None:
        self._generator(_device(kind, device)).set_state(new_state)

    def _seed(self, seed: int) -> torch.Generator:
        return self._generator(torch.device("cpu")).manual_seed(int(seed))

    def _may_fix(self) -> bool:
        self.fixed_draws += self.lone_draw is not None
        return 0 < self.fixed_draws < _MOST_FIXED_DRAWS

    def _fixed_if_lone(self, draw: Function) -> Function:
        def fixed(*args: object, **kwargs: object) -> object:
            is_uniform = draw.__name__ in ("random", "rand", "random_sample", "uniform")
            is_lone = is_uniform and not kwargs and args in ((), (0, 1) if draw.__name__ == "uniform" else ())
            self.has_chosen |= draw.__name__ in ("choice", "choices", "randint", "randrange", "sample")
            return self.lone_draw if is_lone and self._may_fix() else draw(*args, **kwargs)

        return fixed


_METHOD_TYPES = frozenset(map(type, (random.random, random.seed, np.random.rand)))


def _device(kind: str, device: int | str | torch.device | None) -> torch.device:
    return torch.device(kind, device) if isinstance(device, int) else torch.device(device or kind)


@functools.cache
def _with_generator(operator: Operator) -> Operator | None:
    """The overload that takes the same arguments and a generator, which may be `operator` itself."""
    packet, wanted = operator.overloadpacket, {*schema_of(operator).arguments, "generator"}
    overloads = (operator, *(getattr(packet, name) for name in packet.overloads()))
    return next((overload for overload in overloads if set(schema_of(overload).arguments) == wanted), None)


def _dropout(generator: torch.Generator, input: Tensor, rate: float, training: bool | None) -> tuple[Tensor, Tensor]:
    kept = 1.0 if training is False else 1 - rate
    mask = torch.empty_like(input, dtype=torch.bool).bernoulli_(kept, generator=generator)
    return input * mask * (1 / kept if kept else 0), mask
