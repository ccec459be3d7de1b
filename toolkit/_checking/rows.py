"""Which tokens are trained, in all the rows that were read.

Running the model on every row would take an epoch. So the targets of one batch are observed, and a rule is sought that
gives them from that batch's own tensors: which one holds the labels, how far it is shifted, and what masks it. The rule
is then applied to all batches. No name or ignore index is assumed.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from toolkit._checking.data import Array, Fields
from toolkit._checking.observation import UNTRAINED
from toolkit._checking.vocabulary import Vocabulary


class Row(NamedTuple):
    """One example, or one document of a packed row."""

    ids: Array  # without padding; for an encoder-decoder, the decoder's side
    labels: Array  # one for each id, or UNTRAINED
    trained_padding: int

    @property
    def targets(self) -> Array:
        return self.labels[self.labels >= 0]


class Rule(NamedTuple):
    """Position `t` is trained on `fields[name][t + shift]`, unless that is negative, `ignored`, or 0 in `mask`."""

    name: str
    shift: int
    mask: str | None = None
    ignored: int = UNTRAINED

    def labels(self, fields: Fields) -> Array:
        values = fields[self.name]
        is_trained = (values >= 0) & (values != self.ignored) & (fields[self.mask] != 0 if self.mask else True)
        is_trained[:, : self.shift] = False
        return np.where(is_trained, values, UNTRAINED)

    def targets(self, fields: Fields, width: int) -> Array:
        shifted = self.labels(fields)[:, self.shift :][:, :width]
        return np.pad(shifted, [(0, 0), (0, width - shifted.shape[1])], constant_values=UNTRAINED)


def find_rule(fields: Fields, observed: Array, ignored: list[int]) -> Rule | None:
    """Of the rules that fit equally well, the one that masks most: what it leaves out was not seen to be trained."""
    is_known, scores = observed >= 0, {}
    for name, values in fields.items():
        if observed.ndim != 2 or len(values) != len(observed) or abs(values.shape[1] - observed.shape[1]) > 1:
            continue
        if not is_known.any() and values.min() >= 0:
            continue  # nothing shows that these are labels
        masks = [key for key, mask in fields.items() if key != name and mask.shape == values.shape and _is_mask(mask)]
        for shift, mask, value in itertools.product((1, 0, 2), [*masks, None], [*ignored, UNTRAINED]):
            rule = Rule(name, shift, mask, value)
            targets = rule.targets(fields, observed.shape[1])
            misplaced = np.mean((targets == UNTRAINED) != (observed == UNTRAINED))
            wrong = np.mean(targets[is_known] != observed[is_known]) if is_known.any() else 0
            if misplaced <= 0.005 and wrong <= 0.25 and shift < values.shape[1]:
                scores[rule] = misplaced + wrong
    return min(scores, key=scores.__getitem__, default=None)


def documents_in(fields: Fields, shape: tuple[int, ...]) -> Array:
    """For each token the number of its document in the row, by the borders that the collator marked."""
    starts = np.zeros(shape, bool)
    for name, values in fields.items():
        if name.startswith("cu_seq") and shape[0] == 1:
            starts[0, values[values < shape[1]]] = True
        elif values.shape == shape:
            steps = np.diff(values)
            counts_up = ((steps == 1) | (values[:, 1:] <= 2)).all() and values.max() > 3
            if counts_up and name not in ("seq_idx", "attention_mask"):
                starts[:, 1:] |= steps < 0  # positions that start again
            elif name in ("seq_idx", "attention_mask"):  # either may number the documents
                starts[:, 1:] |= (steps > 0) & (values[:, :-1] >= (name == "attention_mask"))
    starts[:, 0] = False
    return starts.cumsum(1)


def padding_in(fields: Fields, name: str | None, ids: Array, vocabulary: Vocabulary) -> Array:
    """Where the field's attention mask is 0, or a run of pad tokens ends or begins the row."""
    is_pad = ids == vocabulary.pad
    padding: Array = _trailing(is_pad)
    if vocabulary.pad in vocabulary.stops:  # the first of the run is real, and a template may add a second
        padding = padding & (padding.cumsum(1) > 1) & (padding.sum(1, keepdims=True) > 2)
    mask = fields.get(name.replace("input_ids", "attention_mask")) if name and "input_ids" in name else None
    if mask is not None and mask.shape == ids.shape and not mask.all():
        return np.where(mask == 0, True, padding)
    # A lone one at the start is a decoder's first token, and two that are bos as well may be a double bos.
    leading = np.logical_and.accumulate(is_pad, axis=1)
    is_long = leading.sum(1, keepdims=True) > 1 + (vocabulary.pad == vocabulary.bos)
    return np.where(leading & is_long, True, padding)


def rows_in(fields: Fields, name: str, labels: Array, vocabulary: Vocabulary) -> Iterator[Row]:
    """`name` is the field whose tokens the labels stand beside."""
    ids = fields[name]
    padding = padding_in(fields, name, ids, vocabulary) | _trailing(ids < 0)
    documents = documents_in(fields, ids.shape)
    for row in range(len(ids)):
        is_real = ~padding[row]
        trained_padding = int((labels[row, padding[row]] >= 0).sum())
        borders = np.flatnonzero(np.diff(documents[row, is_real])) + 1
        for own in zip(np.split(ids[row, is_real], borders), np.split(labels[row, is_real], borders), strict=True):
            yield Row(*own, trained_padding)
            trained_padding = 0


def field_holding(fields: Fields, ids: Array) -> str | None:
    """The field that these ids are, or are the start of."""
    return next((name for name, values in fields.items() if np.array_equal(values[:, : ids.shape[1]], ids)), None)


def _trailing(flags: Array) -> Array:
    return np.logical_and.accumulate(flags[:, ::-1], axis=1)[:, ::-1]


def _is_mask(values: Array) -> bool:
    return bool(values.min() >= 0 and values.max() == 1)
