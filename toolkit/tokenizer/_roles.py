"""Keeping the pad, bos and eos ids of a model's configs in step with its tokenizer."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from toolkit.errors import UnsupportedModelError

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


@dataclass(frozen=True)
class RoleUpdate:
    """An id to write into a config, or into a module that keeps a copy of it."""

    config: object
    key: str  # such as "pad_token_id"
    token_id: int

    def check(self, model: PreTrainedModel) -> None:
        """Refuse to move the pad id of a model like RoBERTa, whose position embedding starts just after it."""
        old = getattr(self.config, self.key, None)
        if self.key != "pad_token_id" or old in (None, self.token_id):
            return
        for name, module in model.named_modules():
            own_name = name.rpartition(".")[-1]
            if "position" in own_name and getattr(module, "padding_idx", None) == old:
                raise UnsupportedModelError(
                    f"{name} counts positions from the pad id {old}, so with pad id {self.token_id} the model would "
                    "change when it is loaded again; keep its own pad token"
                )

    def apply(self) -> None:
        old = getattr(self.config, self.key, None)
        if not isinstance(old, list | tuple):
            setattr(self.config, self.key, self.token_id)
        elif self.token_id not in old:  # a model with several end tokens keeps them all
            setattr(self.config, self.key, [*old, self.token_id])


def role_updates(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, named: Collection[str], new_ids: Collection[int]
) -> list[RoleUpdate]:
    """The ids to write: of roles that the caller named, that a new token has, or that a config lacks.

    Any other difference between a config and its tokenizer is the checkpoint's own, and stays.
    """
    configs = [model.config, model.config.get_text_config(), getattr(model, "generation_config", None)]
    updates = []
    for role in ("pad_token", "bos_token", "eos_token"):
        key = f"{role}_id"
        token_id = getattr(tokenizer, key)
        if token_id is None:
            continue
        is_asked_for = role in named or token_id in new_ids
        for config in configs:
            if config is not None and (is_asked_for or getattr(config, key, None) is None):
                updates.append(RoleUpdate(config, key, token_id))
    return updates
