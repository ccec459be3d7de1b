"""Finding the tensors of a model that have a row for each token: its token tables.

transformers names a model's input embedding and its head. The tables are their weights, whatever is tied to those,
further token embeddings, and biases on the logits.

Mostly they have one length. But Mllama's head is shorter than its embedding, and so is Gemma 3n's per-layer embedding.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from toolkit._backends.quantisers import is_bitsandbytes
from toolkit._backends.wrappers import modules_by_prefix, unwrapped
from toolkit._base.imports import is_module, transformers_in
from toolkit._inventory import Entry, entry_for, inventory
from toolkit.errors import UnsupportedModelError

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module
    from transformers import PreTrainedModel

# These text models make their embedding a fixed number of rows longer than `vocab_size` and the head, for tokens that
# are read but never predicted. They look those up by id like any other, so the rows keep their meaning as both grow.
_WITH_INPUT_ONLY_ROWS = ("mllama_text_model", "molmo2_text")


class TokenTables:
    """The tables of the transformers model at or inside `outermost`. Names are relative to that model."""

    def __init__(self, outermost: Module) -> None:
        self.outermost = outermost
        model = next(transformers_in(outermost), None) if is_module(outermost) else None
        if model is None:
            raise TypeError(f"expected a transformers model, or a wrapper around one, got {type(outermost).__name__}")
        self.model: PreTrainedModel = model
        self._prefix = next(prefix for prefix, module in modules_by_prefix(outermost) if module is self.model)
        embedding, head = _find_layers(self.model)
        self.embedding = self._name_of(embedding)
        self.head = self._name_of(head)
        parameters = self._parameters()
        self.rows = self._embedding_rows(parameters)
        self.input_only_rows = self._input_only_rows()
        self.names = self._table_names(parameters)
        # Idefics keeps the rows of the ids after `rows` in a second table, inside its embedding.
        self.rows_elsewhere: int = getattr(embedding, "num_additional_embeddings", 0)

    @property
    def embedding_and_head(self) -> list[str]:
        return [name for name in (self.embedding, self.head) if name is not None]

    def modules(self) -> dict[str, Module]:
        return {prefix.removesuffix("."): module for prefix, module in modules_by_prefix(self.model)}

    def owner(self, name: str) -> Module:
        """The module that holds a table."""
        return self.modules()[_parent(name)]

    def tensor(self, name: str) -> Tensor:
        tensor: Tensor = getattr(self.owner(name), _last_part(name))
        return tensor

    def entries(self) -> dict[str, Entry]:
        """Each table as it is now, buffers included."""
        parameters = self._parameters()
        return {name: parameters.get(name) or entry_for(name, self.tensor(name)) for name in self.names}

    def lengths(self) -> dict[str, int]:
        """How many rows each table has now. A lazy one has no shape yet, and is left out."""
        return {name: entry.shape[-1 if is_bias(name) else 0] for name, entry in self.entries().items() if entry.shape}

    def lengths_for(self, rows: int) -> dict[str, int]:
        """How many rows each table needs beside an embedding of `rows`."""
        return {name: rows - self.input_only_rows if _parent(name) == self.head else rows for name in self.names}

    def names_by_tensor(self) -> dict[Entry, list[str]]:
        """Each distinct table once, with all the names that are tied to it."""
        names: dict[Entry, list[str]] = {}
        for name, entry in self.entries().items():
            names.setdefault(entry.original, []).append(name)
        return names

    def all_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of every parameter and buffer, table or not."""
        buffers = {name: tuple(buffer.shape) for name, buffer in self.model.named_buffers()}
        return buffers | {name: tuple(entry.shape) for name, entry in self._parameters().items()}

    def check_writable(self) -> None:
        modules = self.modules()
        parameters = self._parameters()
        for name in self.embedding_and_head:
            self._check_layer(name, modules[name], parameters.get(f"{name}.weight"))
        for name, entry in self.entries().items():
            if entry.tensor.is_meta:
                raise refusal(
                    f"{name} is on the meta device, or offloaded, and has no values",
                    "load the weights into memory first, then add the tokens",
                )

    def _check_layer(self, name: str, module: Module, weight: Entry | None) -> None:
        import torch

        if type(module).__module__.startswith("peft."):
            raise refusal(f"PEFT has wrapped {name}", "add the tokens first, then call get_peft_model")
        if weight is None or weight.packed or is_bitsandbytes(weight.tensor):
            raise refusal(
                f"{name} is quantised, or has no plain weight of its own",
                "add the tokens to the unquantised model, or leave this module out when quantising "
                "(llm_int8_skip_modules); under FSDP, pass the outermost wrapper",
            )
        if weight.unknown:
            raise refusal(f"{name} is lazy or a slice of an FSDP parameter", "pass the outermost wrapper")
        rows = self.rows - self.input_only_rows if name == self.head else self.rows
        if not isinstance(module, torch.nn.Embedding | torch.nn.Linear) or weight.shape[0] != rows:
            raise refusal(
                f"{name} is a {type(module).__name__} of shape {list(weight.shape)}",
                f"expected an Embedding or a Linear with one row for each of the {rows:,} ids",
            )

    def _parameters(self) -> dict[str, Entry]:
        # The walk starts at the outermost module, since FSDP1 keeps the whole shapes on its wrappers.
        return {entry.name.removeprefix(self._prefix): entry for entry in inventory(self.outermost).entries}

    def _name_of(self, layer: object) -> str | None:
        if not is_module(layer):
            return None
        bare = unwrapped(layer)
        return next((name for name, module in self.modules().items() if module is bare), None)

    def _embedding_rows(self, parameters: dict[str, Entry]) -> int:
        if self.embedding is not None:
            weight = parameters.get(f"{self.embedding}.weight")
            if weight and len(weight.shape) == 2:
                return weight.shape[0]
            for module in self.modules()[self.embedding].modules():  # peft keeps the real embedding inside its own
                if hasattr(module, "num_embeddings"):
                    return cast("int", module.num_embeddings)
        raise refusal(f"{type(self.model).__name__} has no token embedding", "pass its language model")

    def _input_only_rows(self) -> int:
        config = self.model.config.get_text_config()
        if config.model_type not in _WITH_INPUT_ONLY_ROWS:
            return 0
        return max(self.rows - int(config.vocab_size), 0)

    def _table_names(self, parameters: dict[str, Entry]) -> list[str]:
        weights = [f"{name}.weight" for name in self.embedding_and_head]
        originals = {parameters[name].original for name in weights if name in parameters}
        # A bias on the logits sits on the head, beside it as in BERT, or on the model itself as BART's buffer does.
        bias_owners = set() if self.head is None else {self.head, _parent(self.head), ""}
        buffers = {name: entry_for(name, buffer) for name, buffer in self.model.named_buffers(recurse=False)}

        def is_table(name: str, entry: Entry) -> bool:
            owner = _parent(name)
            if is_bias(name):
                return owner in bias_owners and tuple(entry.shape) in ((self.rows,), (1, self.rows))
            embeds_tokens = _last_part(owner).startswith("embed_tokens") and entry.shape[:1] == (self.rows,)
            return embeds_tokens or is_per_layer(name) or entry.original in originals

        return [name for name, entry in (parameters | buffers).items() if is_table(name, entry)]


def is_bias(name: str) -> bool:
    """Whether this table has its tokens along its last dimension, and not its first."""
    return name.endswith("bias")


def is_per_layer(name: str) -> bool:
    """Whether this is Gemma's embedding for each layer. If it is short, the ids past its end share its row 0."""
    return name.endswith("embed_tokens_per_layer.weight")


def refusal(state: str, way_out: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"cannot add tokens: {state}; {way_out}")


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _last_part(name: str) -> str:
    return name.rpartition(".")[-1]


def _find_layers(model: PreTrainedModel) -> tuple[object, object]:
    """The embedding and the head. A composite model may leave it to its language model to name the head."""
    embedding, head = _declared_layers(model)
    if embedding is not None and head is None:
        for inner in transformers_in(model):
            inner_embedding, inner_head = _declared_layers(inner)
            if inner_embedding is embedding and inner_head is not None:
                return embedding, inner_head
    return embedding, head


def _declared_layers(model: PreTrainedModel) -> tuple[object, object]:
    try:
        return model.get_input_embeddings(), model.get_output_embeddings()
    except (AttributeError, NotImplementedError):  # how models without tokens answer; the caller then refuses them
        return None, None
