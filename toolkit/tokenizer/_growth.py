"""Growing the token tables, in a way that can be undone.

transformers' `resize_token_embeddings` is not used. It makes a new head, which an existing optimizer does not hold. It
ties whatever the config calls tied, and in an untied BART it replaces the encoder's and the decoder's embeddings.
Here each table is padded inside its own `Parameter`, so ties, hooks, flags and optimizers stay as they are.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from typing import TYPE_CHECKING

from toolkit._backends import ddp, deepspeed
from toolkit._backends.optimizer_state import states_holding
from toolkit._backends.zero_resize import repartition
from toolkit._base.imports import is_tensor, transformers_in
from toolkit.tokenizer._config_sizes import check_against_config, resize_configs, size_changes
from toolkit.tokenizer._tables import TokenTables, is_bias, refusal

if TYPE_CHECKING:
    from torch import Tensor


def check_growable(tables: TokenTables, rows: int) -> None:
    entries = tables.entries()
    has_engine = any(map(deepspeed.is_engine, tables.outermost.modules()))
    is_wrapped = has_engine or ddp.wrappers_of(entry.tensor for entry in entries.values())
    for name, entry in entries.items():
        # `zero.Init` alone only partitions the values, which can be done again.
        only_partitioned = deepspeed.is_partitioned(entry.tensor) and not deepspeed.has_master_copy(entry.tensor)
        if is_wrapped or (entry.shard and not only_partitioned):
            raise refusal(
                f"{name} needs more rows, but is already set up for distributed training",
                "add the tokens first, then apply FSDP, tensor parallelism, DDP or deepspeed.initialize",
            )
    check_against_config(tables, rows)


def grow(tables: TokenTables, rows: int, undo: contextlib.ExitStack) -> None:
    """Give the embedding `rows` rows, and every other table as many as go with that. The new ones are zero."""
    before, after = tables.lengths(), tables.lengths_for(rows)
    tensors = {name: tables.tensor(name) for name, *_ in tables.names_by_tensor().values()}
    states = states_holding(tensors.values())
    for name, tensor in tensors.items():
        dim = -1 if is_bias(name) else 0
        if deepspeed.is_partitioned(tensor):
            with deepspeed.gathered([tensor]):
                values = _padded(tensor.data, dim, after[name])
            restore_on_failure(tensor, undo)
            repartition(tensor, values)
            continue
        for part in [tensor, *_training_state(name, tensor, states)]:
            undo.callback(_shrink, part, dim, before[name])
            _set_data(part, _padded(part.data, dim, after[name]))
    _update_sizes(tables, size_changes(before, after, tables.input_only_rows))
    tables.rows = rows


def restore_on_failure(holder: object, undo: contextlib.ExitStack) -> None:
    """Have `undo` put the attributes of `holder` back as they are now."""
    saved = dict(vars(holder))

    def restore() -> None:
        vars(holder).update(saved)
        for key in vars(holder).keys() - saved.keys():
            del vars(holder)[key]

    undo.callback(restore)


def _training_state(name: str, table: Tensor, optimizer_states: list[defaultdict[object, object]]) -> list[Tensor]:
    """The table's gradient and moments. Zeros are right for their new rows, which have had no gradient so far."""
    found = [] if table.grad is None else [table.grad]
    for state in (states.get(table) for states in optimizer_states):
        if isinstance(state, dict):
            found += [value for value in state.values() if is_tensor(value) and value.numel() > 1]
    if any(part.shape != table.shape or part.is_sparse or not part.is_floating_point() for part in found):
        raise refusal(
            f"{name} has a sparse gradient, or factored or quantised optimizer state, which cannot grow with it",
            "add the tokens before the first training step",
        )
    return found


def _padded(values: Tensor, dim: int, length: int) -> Tensor:
    import torch

    shape = list(values.shape)
    shape[dim] = length - shape[dim]
    return torch.cat([values, values.new_zeros(shape)], dim)


def _shrink(tensor: Tensor, dim: int, length: int) -> None:
    """Undo the padding. Keeping the old matrices for this instead would double the memory that growing takes."""
    if tensor.shape[dim] != length:
        _set_data(tensor, tensor.data.narrow(dim, 0, length))
        with contextlib.suppress(MemoryError, RuntimeError):  # out of memory, the view will do
            tensor.data = tensor.data.clone()


def _set_data(tensor: Tensor, values: Tensor) -> None:
    """While a user holds an earlier loss, autograd goes on expecting gradients of the shape that the tensor had then.

    It drops that record when a tensor's dtype changes, so the tensor is given another for a moment.
    """
    import torch

    try:
        tensor.data = values.new_empty(0, dtype=torch.float16 if values.dtype is torch.float32 else torch.float32)
        tensor.data = values
    except BaseException:
        tensor.data = values
        raise


def _update_sizes(tables: TokenTables, changes: dict[int, int]) -> None:
    """Bring every record of the number of rows up to date."""

    def update(holder: object, *keys: str) -> None:
        for key in keys:
            value = vars(holder).get(key)
            if isinstance(value, int) and value in changes:
                setattr(holder, key, changes[value])

    for name in tables.names:
        if name.endswith("weight"):
            update(tables.owner(name), "num_embeddings", "out_features")
    for module in tables.model.modules():
        update(module, "vocab_size", "n_words")  # some models reshape the logits by their own copy of it
    resize_configs([model.config for model in transformers_in(tables.model)], changes)
