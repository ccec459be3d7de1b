"""The rows of ids, labels and masks in what a dataset or a collator gives."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

from toolkit.tokenizer._ids import IGNORED, read_ids, rows_of

_LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")  # what trl and transformers call them


class Sample(NamedTuple):
    ids: list[int]
    labels: list[int] | None
    padding: list[int]
    document_starts: list[int]
    has_plain_mask: bool  # of 0 and 1, which cannot tell documents apart


def read_samples(ids: object, labels: object) -> list[Sample]:
    """One sample from bare ids, or any number from a dict. `labels` outrank the dict's own."""
    batch = dict(ids) if isinstance(ids, Mapping) else {"input_ids": ids}
    if "input_ids" not in batch:
        raise ValueError(f"ids is a dict without input_ids; its keys are {', '.join(map(str, batch))}")
    if labels is not None:
        batch["labels"] = labels
    rows = _rows(batch["input_ids"], "ids")
    if not rows or (len(rows) > 1 and not isinstance(ids, Mapping)):
        raise ValueError(f"ids has {len(rows)} rows; expected one sample, such as ids[0], or the whole batch as a dict")
    lowest = min(itertools.chain([0], *rows))
    if lowest < 0:
        raise ValueError(f"ids holds {lowest}; pass the input ids as ids, and the labels as labels")

    all_labels = _labels(batch, rows)
    attention = _per_token(batch, "attention_mask", rows)
    positions = _per_token(batch, "position_ids", rows)
    samples = []
    for number, row in enumerate(rows):
        padding = [place for place, seen in enumerate(attention[number]) if not seen] if attention else []
        starts = _document_starts(positions[number], padding) if positions else []
        if len(rows) == 1 and batch.get("seq_lengths") is not None:  # a packed sample, before trl's collator
            starts = list(itertools.accumulate(_rows(batch["seq_lengths"], "seq_lengths")[0]))[:-1]
        has_plain_mask = attention is not None and max(attention[number], default=0) == 1
        has_plain_mask &= batch.get("seq_lengths") is None  # the collator has yet to make the real mask
        samples.append(Sample(row, all_labels[number] if all_labels else None, padding, starts, has_plain_mask))
    return samples


def _labels(batch: dict[str, object], rows: list[list[int]]) -> list[list[int]] | None:
    if batch.get("labels") is None:
        found = [_per_token(batch, name, rows) for name in _LOSS_MASKS]
        masks = [mask for mask in found if mask]
        return _masked(rows, masks) if masks else None
    labels = _rows(batch["labels"], "labels")
    if len(labels) != len(rows):
        raise ValueError(f"labels has {len(labels)} rows, and the ids have {len(rows)}; expected as many")
    for row, label_row in zip(rows, labels, strict=True):
        if len(row) != len(label_row):
            raise ValueError(
                f"there are {len(row)} ids but {len(label_row)} labels; expected one label for each. "
                "For an encoder-decoder, pass post_process_generate_ids(tokenizer, labels) as ids"
            )
    is_a_mask = set(itertools.chain(*labels)) <= {0, 1} and labels != rows
    return _masked(rows, [labels]) if is_a_mask else labels


def _masked(rows: list[list[int]], masks: list[list[list[int]]]) -> list[list[int]]:
    """Labels for the ids that every mask keeps."""
    labels = [list(row) for row in rows]
    for mask in masks:
        for label_row, mask_row in zip(labels, mask, strict=True):
            label_row[:] = [label if keep else IGNORED for label, keep in zip(label_row, mask_row, strict=True)]
    return labels


def _document_starts(positions: list[int], padding: list[int]) -> list[int]:
    """Where the positions start again."""
    left_out = set(padding)
    real = [place for place in range(len(positions)) if place not in left_out]
    restarts = [place for before, place in itertools.pairwise(real) if positions[place] <= positions[before]]
    # Where no mask says so, padding still shows as a position that stays the same to the end of the row.
    return [place for place in restarts if positions[place] < positions[place - 1] or positions[place] != positions[-1]]


def _per_token(batch: dict[str, object], name: str, rows: list[list[int]]) -> list[list[int]] | None:
    """The entry of this name, if it has a value for each id. A 4-D mask or the 3-D positions of images do not."""
    value = batch.get(name)
    if value is None or getattr(value, "ndim", 0) > 2:
        return None
    found = _rows(value, name)
    return found if list(map(len, found)) == list(map(len, rows)) else None


def _rows(values: object, what: str) -> list[list[int]]:
    return [row.tolist() for row in rows_of(read_ids(values, what, is_mask=what != "ids"))]
