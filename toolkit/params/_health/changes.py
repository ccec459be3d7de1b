"""Detecting that a model's modules or parameters have changed, much faster than by walking it."""

from collections.abc import Iterable, Mapping, Sequence

from torch.nn import Module
from torch.optim import Optimizer

from toolkit._backends.torch.nn import own_children, own_parameters


class ModuleSnapshot:
    """The children and parameters of some modules, and the optimizers' sizes. A new head or adapter changes them."""

    def __init__(self, modules: Iterable[Module], optimizers: Sequence[Optimizer]) -> None:
        self._registries: list[Mapping[str, object]] = []
        for module in modules:
            self._registries += filter(len, [own_children(module), own_parameters(module)])
        self._optimizers = optimizers
        self._ids, self._sizes = self._ids_now(), self._sizes_now()

    def has_changed(self) -> bool:
        return self.optimizers_have_changed() or self._ids_now() != self._ids

    def optimizers_have_changed(self) -> bool:
        return self._sizes_now() != self._sizes

    def _ids_now(self) -> list[int]:
        return [id(part) for registry in self._registries for part in registry.values()]

    def _sizes_now(self) -> list[int]:
        return [len(group["params"]) for optimizer in self._optimizers for group in optimizer.param_groups]
