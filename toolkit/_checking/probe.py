"""Choosing the outputs whose inputs are traced. One backward pass then answers for all three kinds of leak.

They are in one row and one document, up to a trained position. Whatever else they depend on is a leak: later tokens,
another document, padding, or another row.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch

from toolkit._checking.data import Array
from toolkit._checking.influence import Influence, Source
from toolkit._checking.observation import UNTRAINED, watching
from toolkit._checking.report import NotCheckedError
from toolkit._checking.rows import documents_in
from toolkit._checking.runner import examples_apart
from toolkit._tracing.isolation.copies import Copier

if TYPE_CHECKING:
    from toolkit._checking.run import Run


class Probe:
    def __init__(self, run: Run) -> None:
        targets, ids, _, _, is_time_major = run.layout
        self._run = run
        chosen = targets != UNTRAINED
        self.documents = np.zeros(targets.shape, int) if ids is None else documents_in(run.fields, ids.shape)
        if ids is not None and not is_time_major and (is_real := chosen & ~run.padding_of(ids)).any():
            chosen = is_real
        if not chosen.any():
            raise NotCheckedError("the loss of the batches that were tried depends on no output")
        self.row = self._best_row(run, chosen)
        chosen = chosen & (np.arange(len(chosen)) == self.row).reshape(-1, *[1] * (chosen.ndim - 1))
        if ids is not None:
            self.document = self.documents[chosen].max()
            trained = np.flatnonzero(chosen[self.row] & (self.documents[self.row] == self.document))
            self.position = int(trained[(len(trained) - 1) // 2])
            # The document's first tokens too, where a recurrent state has not yet forgotten the one before.
            is_own = (self.documents[self.row] == self.document) & (np.arange(ids.shape[1]) <= self.position)
            if self.document or run.predicts_tokens:
                chosen[self.row] = is_own & (chosen[self.row] | ~run.padding_of(ids)[self.row])
        self.chosen = chosen
        influence = Influence(run.runner, run.observation, chosen.T if is_time_major else chosen)
        sources = influence.sources
        if is_time_major:
            sources = [Source(ids.T, shape, strength.T) for ids, shape, strength in sources if ids is not None]
        self.sources = [source for source in sources if len(source.strength) == len(chosen) and source.strength.any()]
        self.arguments = influence.arguments
        if not self.sources:
            raise NotCheckedError("no gradient leads from the outputs back to inputs with as many rows")
        # A kernel that subtracts running sums, or uses an FFT, leaves rounding where there is no dependence.
        self._noise = 1e-5 if influence.dtype in (torch.float32, torch.float64) else 1e-3

    def leak(self, source: Source, where: Array) -> float:
        """How much the outputs depend on the inputs under `where`, relative to their own; 0 if it is only rounding."""
        own = source.strength[~where & (source.strength > 0)]
        strongest = source.strength[where].max(initial=0)
        ratio = float(strongest / own.max()) if own.size else float(strongest > 0)
        return ratio if ratio > self._noise else 0.0

    def is_same_without(self, padding: Array) -> bool:
        """Whether the row's output stays when its trailing padding is cut off the batch.

        A sum over embeddings has a derivative at every token, and yet a pad token whose embedding is 0 adds nothing.
        """
        width, count = padding.shape[1], int(padding.sum())
        if self.chosen.shape[1:] != (1,) or not padding[self.row, -1]:
            return False
        batch = self._run.observation.batch
        cut = Copier(lambda tensor: tensor[:, : width - count] if tensor.shape[1:] == (width,) else tensor)(batch)
        try:
            unpadded = self._output_of(cut)
        except (RuntimeError, ValueError, IndexError):
            return True  # the model takes one length only, so its padding never varies
        return bool((self._output_of(batch) - unpadded).norm() <= 1e-6 * unpadded.norm())

    def in_row(self, columns: Array) -> Array:
        """A mask of the batch's tokens, with these of the chosen row."""
        return np.outer(np.arange(len(self.chosen)) == self.row, columns)

    def _output_of(self, batch: object) -> torch.Tensor:
        outputs: list[torch.Tensor] = []

        def keep(output: torch.Tensor) -> None:
            outputs[:] = [output.detach()]

        with examples_apart(), watching(self._run.runner, keep):
            self._run.runner.run(batch, lambda loss: None)
        return outputs[0][self.row].float()

    def _best_row(self, run: Run, is_trained: Array) -> int:
        """A trained one: with several documents if any has them, and then with the most padding."""
        rows = len(is_trained)
        padding = sum(
            (run.padding_of(tokens.ids).sum(1) for tokens in run.observation.tokens if len(tokens.ids) == rows),
            np.zeros(rows),
        )
        has_documents = (is_trained * self.documents).reshape(rows, -1).any(1)
        is_later = np.arange(rows) > 0  # a recurrent layer that runs along the batch leaves the first row alone
        return int(np.lexsort([padding, is_later, padding > 0, has_documents, is_trained.reshape(rows, -1).any(1)])[-1])
