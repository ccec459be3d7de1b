"""Starting rows at the mean of other rows, on plain and sharded tables."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from toolkit._backends import deepspeed
from toolkit._backends.torch import fsdp
from toolkit._base.imports import is_dtensor, is_instance
from toolkit.tokenizer._tables import TokenTables, is_bias, is_per_layer

if TYPE_CHECKING:
    from torch import Tensor

_BLOCK = 1 << 20  # elements widened to float32 at a time


def write_means(
    tables: TokenTables,
    lengths_before: Mapping[str, int],
    new: Collection[int],
    old: list[int],
    sources: Mapping[int, list[int]],
    undo: contextlib.ExitStack,
) -> None:
    """Set the rows of the `new` ids, and those that a table has gained, to the mean of their `sources` or of `old`.

    `undo` restores the rows of plain tables. Those of sharded ones stay, since only all ranks together could restore
    them; no token has their ids yet.
    """
    for module in tables.outermost.modules():
        # After a forward pass, FSDP2 may still show a gathered copy, and what is written to that is lost.
        if is_instance(module, "torch.distributed.fsdp", "FSDPModule"):
            module.reshard()  # type: ignore[operator]
    names_by_tensor = tables.names_by_tensor()
    with fsdp.summoned(tables.outermost, [entry.shard for entry in names_by_tensor]):
        for entry, (*_, name) in names_by_tensor.items():
            length = lengths_before[name]
            old_rows = old[: bisect.bisect_left(old, length)]
            for tensor in _unsharded_copies(tables.tensor(name)):
                table = tensor.view(-1, 1) if is_bias(name) else tensor
                # Rows of padding get the mean too: their logit is then the average, which never beats the best token's.
                rows = sorted({*new, *range(length, len(table))})
                if entry.shard is None:
                    undo.callback(table.__setitem__, rows, table[rows])
                table[rows] = _mean(table, old_rows)
                if is_per_layer(name):  # old tokens past its end have been reading row 0, and must not change
                    table[old[len(old_rows) :]] = table[0].clone()
                for row, own_sources in sources.items():
                    table[row] = _mean(table, own_sources)


def _mean(table: Tensor, rows: list[int]) -> Tensor:
    import torch

    width = table.shape[1]
    dtype = torch.promote_types(table.dtype, torch.float32)
    total = torch.zeros(width, dtype=dtype, device=table.device)
    for block in torch.tensor(rows, device=table.device).split(max(1, _BLOCK // width)):
        total += table.index_select(0, block).sum(0, dtype=dtype)
    return (total / len(rows)).to(table.dtype)


def _unsharded_copies(parameter: Any) -> Iterator[Tensor]:
    """Each unsharded copy of a parameter in turn. What the caller writes to one is stored when it asks for the next."""
    if is_dtensor(parameter):
        from torch.distributed.tensor import distribute_tensor

        full = parameter.detach().full_tensor()
        yield full
        parameter.detach().copy_(distribute_tensor(full, parameter.device_mesh, parameter.placements))
        return
    with deepspeed.gathered([parameter]):
        yield parameter.data
    if deepspeed.has_master_copy(parameter):
        from deepspeed.utils import safe_get_full_fp32_param, safe_set_full_fp32_param

        master = safe_get_full_fp32_param(parameter)
        yield master
        safe_set_full_fp32_param(parameter, master)
