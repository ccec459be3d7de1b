"""Detecting that a model's modules or parameters have changed, much faster than by walking it."""

from collections.abc import Iterable, Mapping

from torch.nn import Module

from toolkit._backends.torch.nn import own_children, own_parameters


class ModuleSnapshot:
    """The children and parameters that some modules hold. A new head or an adapter changes them."""

    def __init__(self, modules: Iterable[Module]) -> None:
        self._registries: list[Mapping[str, object]] = []
        for module in modules:
            self._registries += filter(len, [own_children(module), own_parameters(module)])
        self._ids = self._ids_now()

    def has_changed(self) -> bool:
        return self._ids_now() != self._ids

    def _ids_now(self) -> list[int]:
        return [id(part) for registry in self._registries for part in registry.values()]
