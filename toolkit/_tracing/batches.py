"""The batches of a job: made up from a length, given by the user, or read from a trainer's data."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from torch import Tensor
from torch.nn import Module

from toolkit._runs.spec import RunSpec
from toolkit._tracing.calls import Call, Evaluation, as_call, count_tokens
from toolkit._tracing.failures import explained
from toolkit._tracing.isolation.copies import Copier
from toolkit._tracing.models.samples import training_call
from toolkit._tracing.trainers.data import Data, size_of

if TYPE_CHECKING:
    from transformers import Trainer


class Batch(NamedTuple):
    call: Call  # for a step or a trainer, the batch is its only argument
    tokens: int
    described: Mapping[str, int]  # its sizes, where they are known
    made_up_length: int = 0


class Batches:
    """`is_own` says that a step of the user's takes the batch as it is."""

    def __init__(
        self,
        model: Module,
        run: RunSpec,
        trainer: Trainer | None,
        seq_len: int | None,
        inputs: object,
        batch_size: int,
        *,
        is_own: bool,
    ) -> None:
        self.notes: list[str] = []
        self._model = model
        self._run = run
        self._trainer = trainer
        self._seq_len = seq_len
        self._inputs = inputs
        self._batch_size = batch_size
        self._is_own = is_own or trainer is not None

    def training(self, batch_size: int | None) -> Batch:
        size = batch_size or self._batch_size
        if self._seq_len is not None:
            call = training_call(self._model, self._seq_len, size, is_padded=self._run.pads and size > 1)
            return Batch(call, size * self._seq_len, {"batch_size": size, "seq_len": self._seq_len}, self._seq_len)
        if self._inputs is None and self._trainer is not None:
            batch = self._largest(self._training_data, size / self._trainer.args.per_device_train_batch_size)
        elif callable(self._inputs):
            batch = self._inputs(size)
        else:
            batch = self._inputs if batch_size is None else _with_rows(self._inputs, size)
        described = {"batch_size": size} if batch_size or self._inputs is None else {}
        if isinstance(batch, Mapping) and getattr(batch.get("input_ids"), "ndim", 0) > 1:
            described["seq_len"] = batch["input_ids"].shape[-1]
        return Batch(Call((batch,), {}) if self._is_own else as_call(batch), count_tokens(as_call(batch)), described)

    @functools.cached_property
    def evaluation(self) -> Evaluation | None:
        size, trainer = self._run.eval_batch_size, self._trainer
        if size is None:
            return None
        if trainer is None:
            return Evaluation(self.training(size).call, 1)
        sets = trainer.eval_dataset.values() if isinstance(trainer.eval_dataset, dict) else [trainer.eval_dataset]
        evaluations = []
        for dataset in sets:
            data = self._read(trainer, dataset, "evaluation")
            # Each device gathers the predictions of all.
            batches = max(1, (data.total or data.count) / data.rows_in_batch)
            evaluations.append(Evaluation(Call((self._largest(data, 1),), {}), batches))
        return max(evaluations, key=lambda one: size_of(one.call.args) * one.batches)

    @functools.cached_property
    def _training_data(self) -> Data:
        return self._read(cast("Trainer", self._trainer), None, "training")

    def _read(self, trainer: Trainer, eval_dataset: Any, purpose: str) -> Data:
        with explained(f"read the {purpose} data", "Check the dataset, or pass a batch as inputs="):
            data = Data(trainer, eval_dataset)
        self.notes.append(f"The {purpose} batch is the largest that can be drawn from {data.described()}.")
        return data

    def _largest(self, data: Data, scale: float) -> object:
        with explained("collate a batch", "Check the collator, or pass a batch as inputs="):
            return data.largest_batch(scale)


def _with_rows(example: object, rows: int) -> object:
    """A batch like `example`, whose first row is repeated without taking memory."""
    tensors: list[Tensor] = []
    Copier(lambda tensor: tensors.append(tensor) or tensor)(example)  # type: ignore[func-returns-value]
    sizes = {len(tensor) for tensor in tensors if tensor.ndim}
    if len(sizes) != 1 or (isinstance(example, list) and len(tensors) == len(example) and tensors[0].ndim == 3):
        raise ValueError("cannot tell the rows of inputs apart; pass a function that makes a batch of a given size")
    return Copier(lambda tensor: tensor[:1].expand(rows, *tensor.shape[1:]) if tensor.ndim else tensor)(example)
