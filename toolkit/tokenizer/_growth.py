"""Growing the token tables. transformers does it; this keeps what it would otherwise lose.

Its resize may untie or tie tables, unfreeze them, and miss those that it does not know. So the ties and flags are
noted first, and afterwards each table is padded if it is still short, and put back under all its names.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from toolkit._backends import deepspeed
from toolkit._base.imports import is_instance, transformers_in
from toolkit._inventory import Entry
from toolkit.tokenizer._blueprint import check_blueprint, resize_configs, size_changes
from toolkit.tokenizer._tables import TokenTables, is_bias, refusal

if TYPE_CHECKING:
    from torch import Tensor
    from torch.overrides import TorchFunctionMode


class _NotedTable(NamedTuple):
    """Names and flags, not tensors: a reference to an old matrix would keep it in memory during the resize."""

    names: list[str]
    trainable: bool
    partition: Callable[[list[Tensor]], None] | None  # spreads a tensor over the ranks again, under ZeRO-3


def check_growable(tables: TokenTables, rows: int) -> None:
    has_engine = any(map(_has_fixed_shapes, tables.outermost.modules()))
    for name, entry in tables.entries().items():
        # `zero.Init` alone only partitions the values, which can be undone and done again.
        only_partitioned = deepspeed.is_partitioned(entry.tensor) and not deepspeed.has_master_copy(entry.tensor)
        if has_engine or (entry.shard and not only_partitioned):
            raise refusal(
                f"{name} needs more rows, but is already set up for distributed training",
                "add the tokens first, then apply FSDP, tensor parallelism, DDP or deepspeed.initialize",
            )
    check_blueprint(tables, rows)


def grow(tables: TokenTables, rows: int) -> None:
    """Give the embedding `rows` rows, and every other table as many as go with that. The new ones are zero."""
    before, after = tables.lengths(), tables.lengths_for(rows)
    # transformers' resize gives all tables one length, and writes that into the config.
    is_even = len(set(before.values())) == 1 and not tables.input_only_rows
    noted = [_note_and_gather(tables, entry, names) for entry, names in tables.names_by_tensor().items()]
    ends = {f"{tables.embedding}.weight", f"{tables.head}.weight"}
    ends_are_tied = any(ends.issubset(table.names) for table in noted)
    tying = contextlib.nullcontext() if ends_are_tied else _no_tying(tables.model)
    try:
        if is_even and _has_working_resize(tables.model):
            with _zeros_for_random(), tying:
                tables.model.resize_token_embeddings(rows, mean_resizing=False)
    except NotImplementedError:
        pass  # models made of two others, such as EncoderDecoderModel, decline so; `_settle` grows their tables
    except Exception:
        # The resize grows the embedding in place before all else, so a failure would leave the model half grown.
        _settle(tables, noted, stale=after, lengths=before)
        raise
    _settle(tables, noted, stale=before, lengths=after)
    tables.rows = rows


def _has_fixed_shapes(module: object) -> bool:
    """Whether this wrapper has laid out gradient buckets or optimizer state for the present shapes."""
    return deepspeed.is_engine(module) or is_instance(module, "torch.nn.parallel", "DistributedDataParallel")


def _has_working_resize(model: Any) -> bool:
    """False for the models whose own resize is known to crash. `_settle` grows their tables without it."""
    from transformers import PreTrainedModel

    # This one initialises the new embedding through an attribute that only its backbone has.
    if is_instance(model, "transformers.models.xlstm.modeling_xlstm", "xLSTMForCausalLM"):
        return False
    # The inherited setter can only replace `lm_head`, and a model from outside transformers may use another name.
    inherits_setter = type(model).set_output_embeddings is PreTrainedModel.set_output_embeddings
    if inherits_setter and model.get_output_embeddings() is not None and not hasattr(model, "lm_head"):
        return False
    # Some override the resize with an older signature, as AltCLIPTextModel does in transformers 4.
    arguments = inspect.signature(model.resize_token_embeddings).parameters.values()
    return any(argument.name == "mean_resizing" or argument.kind is argument.VAR_KEYWORD for argument in arguments)


def _note_and_gather(tables: TokenTables, entry: Entry, names: list[str]) -> _NotedTable:
    """Note what to restore of a table. If ZeRO-3 has partitioned it, put a whole copy in its place."""
    import torch

    if not deepspeed.is_partitioned(entry.tensor):
        return _NotedTable(names, entry.trainable, partition=None)
    with deepspeed.gathered([entry.tensor]):
        tables.assign(names, torch.nn.Parameter(entry.tensor.data.clone()))
    return _NotedTable(names, entry.trainable, partition=entry.tensor.convert_to_zero_parameters)


def _settle(tables: TokenTables, noted: list[_NotedTable], stale: dict[str, int], lengths: dict[str, int]) -> None:
    """Whatever the resize has done, leave every table as it was noted, with its number of rows in `lengths`."""
    import torch

    for table in noted:
        # The resize may have replaced the tensor under only some of its names, so the largest is the one to keep.
        tensor = max(map(tables.tensor, table.names), key=torch.numel)
        bias = is_bias(table.names[0])
        missing = lengths[table.names[0]] - tensor.shape[-1 if bias else 0]
        if missing:  # negative padding cuts rows off
            padding = (0, missing) if bias else (0, 0, 0, missing)
            tensor.data = torch.nn.functional.pad(tensor.data, padding)
        tensor.grad = None
        _forget_old_shape(tensor)
        tensor.requires_grad_(table.trainable)
        tables.assign(table.names, tensor)
        if table.partition:
            table.partition([tensor])
    _update_sizes(tables, size_changes(stale, lengths, tables.input_only_rows))


def _forget_old_shape(tensor: Tensor) -> None:
    """While a user holds an earlier loss, autograd goes on expecting gradients of the shape that the tensor had then.

    It drops that record when a tensor's dtype changes, so the tensor is given another for a moment.
    """
    import torch

    values = tensor.data
    tensor.data = values.new_empty(0, dtype=torch.float16 if values.dtype is torch.float32 else torch.float32)
    tensor.data = values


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
        update(module, "vocab_size")  # some models reshape the logits by their own copy of it
    resize_configs([model.config for model in transformers_in(tables.model)], changes)
    if tables.head is not None:
        tables.modules()[tables.head].train(tables.model.training)  # a new module starts in training mode


@contextlib.contextmanager
def _no_tying(model: Any) -> Iterator[None]:
    """Resizing ties whatever the config says is tied, which destroys the separate head of a model like Flan-T5."""
    vars(model)["tie_weights"] = lambda *args, **kwargs: None
    try:
        yield
    finally:
        del vars(model)["tie_weights"]


def _zeros_for_random() -> TorchFunctionMode:
    """Drawing a matrix that is about to be overwritten takes most of the time, and moves the user's random state."""
    import torch

    class ZerosForRandom(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if getattr(func, "__name__", "") in ("normal_", "uniform_", "kaiming_uniform_"):
                tensor = args[0] if args else kwargs["tensor"]
                return tensor.detach().zero_()
            return func(*args, **(kwargs or {}))

    return ZerosForRandom()
