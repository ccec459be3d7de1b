"""Detecting that a model's modules or parameters have changed, much faster than by walking it."""

from collections.abc import Iterable, Mapping

from torch.nn import Module
from torch.optim import Optimizer

from toolkit._backends.torch.nn import own_children, own_parameters

_PERIOD = 32  # calls from one full comparison to the next, if nothing hints at a change


class ModuleSnapshot:
    """The children and parameters that some modules hold. A new head or an adapter changes them."""

    def __init__(self, modules: Iterable[Module], optimizer: Optimizer | None) -> None:
        self._registries: list[Mapping[str, object]] = []
        for module in modules:
            self._registries += filter(len, [own_children(module), own_parameters(module)])
        self._ids = self._ids_now()
        self._optimizer = optimizer
        self._group_sizes: list[int] = []
        self._calls = 0

    def has_changed(self, has_usual_gradients: bool) -> bool:
        """A parameter that is replaced stops getting gradients, and one that is added has to join the optimizer."""
        self._calls += 1
        if self._optimizer is not None:
            before = self._group_sizes
            self._group_sizes = [len(group["params"]) for group in self._optimizer.param_groups]
            if has_usual_gradients and before == self._group_sizes and self._calls % _PERIOD:
                return False
        return self._ids_now() != self._ids

    def _ids_now(self) -> list[int]:
        return [id(part) for registry in self._registries for part in registry.values()]
