"""The largest batch that a trainer's data can give.

Shuffling can put any rows together, so the batch that has to fit is made of the longest. Rows are measured by the sizes
of their values, the longest are kept, and the trainer's own collator makes the batch. Two batches are tried. One has
only the longest rows, which is the worst if rows are joined. The other also has the shortest, which is the worst if
they are padded: it is as large, and needs an attention mask.
"""

from __future__ import annotations

import copy
import heapq
import itertools
import random
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset

from toolkit._base.imports import is_instance
from toolkit._tracing.isolation.sandbox import Sandbox
from toolkit._tracing.trainers.steps import alone
from toolkit.errors import UnsupportedModelError

if TYPE_CHECKING:
    from transformers import Trainer

MOST_ROWS = 20_000  # that are read one by one
MOST_ARROW_ROWS = 5_000_000  # whose lengths are read from a table, without their values
MOST_SECONDS = 5
_KEPT = 256  # the longest rows; a larger batch repeats them


class _Row(NamedTuple):
    sizes: Counter[object]  # by column
    value: object


class Data:
    """A trainer's training data, or with `eval_dataset` that. It is read once, with random numbers of its own."""

    def __init__(self, trainer: Trainer, eval_dataset: Dataset[Any] | None = None) -> None:
        self.count = 0  # of the rows that were read
        self.total: int | None = None  # None for a stream that goes on
        self._batches: list[object] = []  # of a loader that chooses the size of each by itself
        self._rows: list[_Row] = []
        Sandbox(lone_draw=None).run(lambda: self._read(loader_of(trainer, eval_dataset)))

    def largest_batch(self, scale: float = 1) -> object:
        """`scale` multiplies the number of rows, as another `per_device_train_batch_size` would."""
        if self._batches:
            if scale != 1:
                raise ValueError("the trainer's loader chooses its own batches; leave batch_size out, or pass inputs=")
            return self._batches[0]
        return Sandbox(lone_draw=None).run(lambda: self._collate_largest(scale))

    def described(self) -> str:
        whole = "a stream" if self.total is None else f"{self.total:,}"
        if self.count == self.total:
            return f"all {whole} rows"
        return f"{self.count:,} rows of {whole}, and the rest may hold a longer one"

    def _read(self, loader: DataLoader[Any]) -> None:
        dataset: Any = loader.dataset
        self._collate = loader.collate_fn
        is_stream = isinstance(dataset, IterableDataset)
        self.total = len(dataset) if isinstance(dataset, Sized) else None
        self.rows_in_batch = loader.batch_size or 1
        if loader.batch_size is None or type(loader.batch_sampler) is not BatchSampler:
            samples = dataset if is_stream else ([dataset[i] for i in batch] for batch in loader.batch_sampler or ())
            batches = (
                loader.collate_fn(copy.deepcopy(sample))
                for sample in self._bounded(samples, counts_items=not is_stream)
            )
            self._batches = heapq.nlargest(1, batches, key=size_of)
        elif is_stream:
            self._rows = _extremes(self._bounded(dataset))
        else:
            self.rows_in_batch = min(loader.batch_size, len(loader.sampler))  # type: ignore[arg-type]
            self._rows = _extremes(self._rows_of(dataset, len(dataset)))
        if not (self.rows_in_batch and (self._rows or self._batches)):
            raise ValueError("the trainer's dataset is too small for one batch; pass a batch as inputs=")

    def _rows_of(self, dataset: Any, count: int) -> Iterable[object]:
        lengths = _arrow_lengths(dataset)
        if lengths is None:  # in random order, since a dataset may be sorted by length
            return self._bounded(
                map(dataset.__getitem__, random.Random(0).sample(range(count), min(count, MOST_ROWS + 1)))
            )
        self.count = len(lengths)
        by_total = np.argsort(-lengths.sum(axis=1), kind="stable")
        return [dataset[int(index)] for index in {*by_total[:_KEPT], by_total[-1], *lengths.argmax(axis=0)}]

    def _bounded(self, samples: Iterable[Any], *, counts_items: bool = False) -> Iterator[Any]:
        deadline = time.monotonic() + MOST_SECONDS
        for sample in samples:
            self.count += len(sample) if counts_items else 1
            yield sample
            if self.count >= MOST_ROWS or time.monotonic() > deadline:
                return
        self.total = self.count

    def _collate_largest(self, scale: float) -> object:
        count = max(1, round(self.rows_in_batch * scale))
        columns = {column for row in self._rows for column in row.sizes}
        widest = [max(self._rows, key=lambda row: row.sizes[column]) for column in sorted(columns, key=str)]
        in_order = list({id(row): row for row in (self._rows[0], *widest, *self._rows)}.values())
        longest = list(itertools.islice(itertools.cycle(in_order), count))
        candidates = [[*longest[:-1], self._rows[-1]], longest] if count > 1 else [[row] for row in widest or longest]
        return max((self._collate([copy.deepcopy(row.value) for row in rows]) for rows in candidates), key=size_of)


def loader_of(trainer: Trainer, eval_dataset: Dataset[Any] | None = None) -> DataLoader[Any]:
    """The loader that the trainer would make, before Accelerate divides it among the ranks. Call it in a sandbox."""
    with alone(trainer, torch.device("cpu")) as twin:
        vars(twin.accelerator).update(prepare=lambda loader: loader, prepare_data_loader=lambda loader, **_: loader)
        vars(twin.args).update(dataloader_persistent_workers=False, group_by_length=False)
        if getattr(twin.args, "train_sampling_strategy", None) == "group_by_length":  # that sampler reads every row
            twin.args.train_sampling_strategy = "random"
        loader: DataLoader[Any] = (
            twin.get_train_dataloader() if eval_dataset is None else twin.get_eval_dataloader(eval_dataset)
        )
    if not isinstance(loader, DataLoader):
        raise UnsupportedModelError(f"the trainer's loader is a {type(loader).__name__}; pass a batch as inputs=")
    holders = loader.dataset, *getattr(loader.dataset, "__dict__", {}).values()
    if any(isinstance(holder, Iterator) for holder in holders):
        raise UnsupportedModelError("the dataset is an iterator, and reading would use it up; pass a batch as inputs=")
    return loader


def size_of(value: object) -> int:
    """The number of elements, characters or pixels."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, torch.Tensor | np.ndarray):
        return int(np.prod(value.shape))
    if isinstance(value, Mapping):
        return sum(map(size_of, value.values()))
    if isinstance(value, list | tuple):
        return len(value) if value and isinstance(value[0], int | float) else sum(map(size_of, value))
    return int(value.width * value.height) if is_instance(value, "PIL.Image", "Image") else 1  # type: ignore[attr-defined]


def _extremes(values: Iterable[object]) -> list[_Row]:
    """The longest rows in order, the longest in each column, and last the shortest."""
    rows: list[_Row] = []
    for value in values:
        columns = value.items() if isinstance(value, Mapping) else [(None, value)]
        rows.append(_Row(Counter({column: size_of(item) for column, item in columns}), value))
        if len(rows) > 4 * _KEPT:
            rows = _pruned(rows)
    return _pruned(rows)


def _pruned(rows: list[_Row]) -> list[_Row]:
    rows = sorted(rows, key=lambda row: -row.sizes.total())
    columns = {column for row in rows for column in row.sizes}
    widest = {id(max(rows, key=lambda row: row.sizes[column])) for column in columns}
    return [row for rank, row in enumerate(rows, 1) if rank <= _KEPT or id(row) in widest or rank == len(rows)]


def _arrow_lengths(dataset: Any) -> np.ndarray[Any, Any] | None:
    """For a table of `datasets` that holds only numbers and lists of them, the length of each row in each column."""
    if not is_instance(dataset, "datasets", "Dataset") or dataset.format["type"] == "custom" or not len(dataset):
        return None
    import pyarrow.compute
    from pyarrow import types

    schema = dataset.data.schema
    lists = [field.name for field in schema if types.is_primitive(getattr(field.type, "value_type", pyarrow.string()))]
    if not lists or any(field.name not in lists and not types.is_primitive(field.type) for field in schema):
        return None
    deadline, parts = time.monotonic() + MOST_SECONDS, []
    for table in dataset.with_format("arrow").iter(10_000):
        parts.append(np.stack([pyarrow.compute.list_value_length(table[name]).fill_null(0) for name in lists], axis=1))
        if len(parts) * 10_000 >= MOST_ARROW_ROWS or time.monotonic() > deadline:
            break
    return np.concatenate(parts)
