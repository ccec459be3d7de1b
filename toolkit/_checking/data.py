"""Reading the batches as the model gets them, without moving the user's loader. Call it in a sandbox.

Of most batches only the integers are kept. A few are kept whole, to run the step on: the first ones, some spread over
the rest, and those with an extreme, such as the largest id. If any batch holds an id out of range, one of those does.
"""

import hashlib
import itertools
import math
import pickle
import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset
from tqdm.auto import tqdm

from toolkit._backends.torch.dispatch import modes_suspended
from toolkit._base.imports import is_instance
from toolkit._tracing.isolation.copies import Copier
from toolkit._tracing.trainers.data import size_of
from toolkit.distributed import get_rank

Array: TypeAlias = NDArray[Any]
Fields: TypeAlias = dict[str, Array]
"""A batch's integer vectors and matrices, by name. A vector becomes a column."""

MOST_ROWS = 50_000
MOST_INTEGERS = 50_000_000
MOST_SECONDS = 60
_FIRST_BATCHES = 4
_FIRST_SAMPLES = 64


class Data:
    """With `max_rows`, that is the only bound. `fingerprints` are taken only on request, since they take time."""

    def __init__(self, batches: Iterable[object], max_rows: int | None, *, fingerprint: bool = False) -> None:
        self.rows = 0
        self.is_complete = False
        self.fields: list[Fields] = []
        self.batches: list[object] = []
        self.extremes: dict[tuple[str, str], tuple[float, object]] = {}
        self.samples: list[object] = []  # the first rows, before the collator
        self.fingerprints: list[bytes] = []
        self.batch_size = batches.batch_size if isinstance(batches, DataLoader) else None
        self._fingerprint = fingerprint
        self._latest_size = 0  # the rows that went into the latest batch, if that is known
        self._read(self._own_loader(batches) if _is_plain_loader(batches) else _copied(batches), max_rows)

    def collate(self, samples: object) -> object:
        return self._collate(_copied(samples))  # a collator may change the rows that it is given

    def described(self, purpose: str) -> str:
        if self.is_complete:
            return f"Read all {self.rows:,} {purpose} rows."
        return f"Read {self.rows:,} {purpose} rows and not the rest; max_rows= reads more."

    def _own_loader(self, loader: Any) -> Iterable[object]:
        """One without workers, on copies of the parts that may count or draw."""
        dataset, sampler, batch_sampler, self._collate = _copied(
            (loader.dataset, loader.sampler, loader.batch_sampler, loader.collate_fn)
        )
        if isinstance(dataset, IterableDataset):
            return DataLoader(dataset, loader.batch_size, collate_fn=self._note_samples, drop_last=loader.drop_last)
        if batch_sampler is None:
            return DataLoader(dataset, None, sampler=sampler, collate_fn=self.collate)
        return DataLoader(dataset, batch_sampler=batch_sampler, collate_fn=self._note_samples)

    def _note_samples(self, samples: Any) -> object:
        if isinstance(samples, list):
            self._latest_size = len(samples)
            self.samples += samples[: _FIRST_SAMPLES - len(self.samples)]
            if self._fingerprint:
                self.fingerprints += itertools.chain.from_iterable(map(_fingerprints, samples))
        return self.collate(samples)

    def _read(self, batches: Iterable[object], max_rows: int | None) -> None:
        deadline, integers = time.monotonic() + MOST_SECONDS, 0
        with tqdm(batches, "Reading the data", unit="batch", delay=2, leave=False, disable=get_rank() != 0) as bar:
            for number, batch in enumerate(bar):
                is_enough = self.rows >= MOST_ROWS or integers >= MOST_INTEGERS or time.monotonic() > deadline
                if number and (is_enough if max_rows is None else self.rows >= max_rows):
                    return
                if number < _FIRST_BATCHES or number.bit_count() == 1:
                    self.batches.append(batch)
                self.fields.append(fields_of(batch))
                self._note_extremes(batch)
                self.rows += self._latest_size or _count_rows(batch)
                integers += size_of(self.fields[-1])
        self.is_complete = True

    def _note_extremes(self, batch: object) -> None:
        for key, value in extremes_of(batch).items():
            if key not in self.extremes or value > self.extremes[key][0]:
                self.extremes[key] = value, batch


def tensors_of(batch: object, name: str = "") -> dict[str, Tensor]:
    """The tensors in a batch of any form, by their dotted names."""
    if isinstance(batch, Tensor):
        return {name or "batch": batch}
    items: Iterable[tuple[object, object]]
    if isinstance(batch, Mapping):
        items = batch.items()
    elif isinstance(batch, list | tuple):
        items = enumerate(batch) if batch and not isinstance(batch[0], int | float) else ()
    else:
        items = [(key, value) for key, value in getattr(batch, "__dict__", {}).items() if isinstance(value, Tensor)]
    found: dict[str, Tensor] = {}
    for key, value in items:
        found |= tensors_of(value, f"{name}.{key}" if name else str(key))
    return found


def fields_of(batch: object) -> Fields:
    return {
        name: tensor.to("cpu", torch.int32, copy=True).numpy().reshape(len(tensor), -1)
        for name, tensor in tensors_of(batch).items()
        if tensor.ndim in (1, 2) and _is_dense(tensor) and not (tensor.is_floating_point() or tensor.is_complex())
    }


def extremes_of(batch: object) -> dict[tuple[str, str], float]:
    """Measures in which a larger value is more likely to break the step."""
    tensors = {name: tensor for name, tensor in tensors_of(batch).items() if _is_dense(tensor)}
    extremes = {("batch", "size"): float(size_of(tensors))}
    for name, tensor in tensors.items():
        if tensor.is_floating_point():
            extremes["batch", "nonfinite"] = extremes.get(("batch", "nonfinite"), 0) or not is_finite(tensor)
        elif tensor.dtype in (torch.int32, torch.int64):
            extremes |= {(name, "highest"): int(tensor.max()), (name, "lowest"): -min(0, int(tensor.min()))}
    return extremes


def is_finite(tensor: Tensor) -> bool:
    """Without a temporary of the tensor's size."""
    return all(math.isfinite(bound) for bound in tensor.detach().aminmax())


def is_one_shot(batches: object) -> bool:
    source = batches.dataset if isinstance(batches, DataLoader) else batches
    return any(isinstance(holder, Iterator) for holder in (source, *getattr(source, "__dict__", {}).values()))


def _count_rows(batch: object) -> int:
    first = next((tensor for tensor in tensors_of(batch).values() if tensor.ndim), batch)
    return max(1, len(first)) if isinstance(first, Sized) else 1


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and tensor.numel() > 0


def _is_plain_loader(batches: object) -> bool:
    """Accelerate's loaders only add sharding and moving, and would talk to the other ranks."""
    is_accelerates = is_instance(batches, "accelerate.data_loader", "DataLoaderAdapter")
    return is_accelerates or (isinstance(batches, DataLoader) and type(batches).__iter__ is DataLoader.__iter__)


def _copied(value: Any) -> Any:
    with modes_suspended():
        return Copier(lambda tensor: tensor)(value)


def _fingerprints(sample: object) -> list[bytes]:
    """A digest of a row's inputs, without its labels, masks and index. A row that trl packed gives one a document."""
    columns: dict[str, Any] = dict(sample) if isinstance(sample, Mapping) else {"": sample}
    if "seq_lengths" in columns and "input_ids" in columns:
        return [_digest([ids]) for ids in np.split(columns["input_ids"], np.cumsum(columns["seq_lengths"])[:-1])]
    inputs = [
        value
        for name, value in sorted(columns.items())
        if not (name in ("id", "idx") or "label" in name or "mask" in name or isinstance(value, int | float))
    ]
    return [_digest(inputs or list(columns.values()))]


def _digest(value: object) -> bytes:
    """The same for equal numbers, whether a list, an array or a tensor holds them."""
    if isinstance(value, Mapping):
        value = sorted(value.items())
    if isinstance(value, Tensor):
        content = value.detach().cpu().double().numpy().tobytes()
    elif isinstance(value, list | tuple) and not (value and isinstance(value[0], int | float)):
        content = b"".join(map(_digest, value))
    elif isinstance(value, list | np.ndarray) or is_instance(value, "PIL.Image", "Image"):
        content = np.asarray(value, float).tobytes()
    else:
        content = pickle.dumps(value)
    return hashlib.blake2b(content, digest_size=16).digest()
