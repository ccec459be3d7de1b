"""All that a step runs, as one module: the model, the user's step or trainer, and the other models that those use.

Copying that one module keeps them consistent, so the copy of a trainer holds the copy of the model. And a reference
model or a teacher is counted without anybody naming it: it is any other module that the step can reach.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from torch.nn import Module, ModuleDict, SyncBatchNorm

from toolkit._backends.wrappers import TRAINED
from toolkit._tracing.isolation.copies import Copier

if TYPE_CHECKING:
    from transformers import Trainer

Step: TypeAlias = Callable[[Any, Any], object]


class Workload(Module):
    def __init__(self, model: Module, step: Step | None = None, trainer: Trainer | None = None) -> None:
        super().__init__()
        self.replace_model(model)
        vars(self).update(step=step, trainer=trainer)  # a step that is a module is no child by that
        self.step: Step | None
        self.trainer: Trainer | None
        for number, other in enumerate(_other_models(model, step or trainer)):
            self.add_module(f"other_model_{number}", other)

    @property
    def model(self) -> Module:
        return self.get_submodule(TRAINED)

    def replace_model(self, model: Module) -> None:
        self.add_module(TRAINED, model)

    def others(self) -> list[Module]:
        return list(self.children())[1:]

    def set_training(self, training: bool) -> None:
        """As `model.train()`, but a model that is only consulted, such as a frozen teacher, keeps its mode."""
        parts = self.model.children() if isinstance(self.model, ModuleDict) else [self.model]
        for part in parts:
            if part is self.model or not training or any(weight.requires_grad for weight in part.parameters()):
                for module in part.modules():
                    module.training = training
        for module in self.modules():
            if isinstance(module, SyncBatchNorm):  # in training mode it would wait for the other ranks
                module.training = False


def _other_models(model: Module, user: object) -> list[Module]:
    """The outermost modules with weights of their own that `user`, a step or a trainer, can reach."""
    if user is None:
        return []
    copier = Copier(lambda tensor: tensor)
    copier(model)
    own = len(copier.modules)
    copier(user)
    known, others = set(model.parameters()), []
    for module in copier.modules[own:]:
        if not known.issuperset(module.parameters()) and model not in module.modules():
            known.update(module.parameters())
            others.append(module)
    return others
