"""Checks of what the loss is computed on."""

from collections import Counter

import numpy as np

from toolkit._base.imports import transformers_in
from toolkit._checking.checks.problem import Problem
from toolkit._checking.report import NotCheckedError
from toolkit._checking.rows import Row
from toolkit._checking.run import Run

_TAIL = 3  # a template may put a newline or two after the stop token


def labels_shifted(run: Run) -> Problem | None:
    targets, ids, shift, _, _ = run.layout
    if ids is None or not (targets >= 0).any():
        raise NotCheckedError("the loss has no target for each token")
    if shift is None:
        raise NotCheckedError("the targets are not tokens of the input, as in a masked language model or a tagger")
    shapes = run.observation.shapes
    has_more_heads = sum(shape[-1] == run.observation.classes for shape in shapes) > 1
    if shift == 1 or (shift > 1 and has_more_heads):  # as in multi-token prediction
        return None
    row, position = np.argwhere(targets >= 0)[0]
    name = run.vocabulary.name
    example = f"the output at {name(ids[row, position])} is trained on {name(targets[row, position])}"
    if shift > 1:
        return Problem(
            f"Each position is trained on the token {shift} places ahead, not the next: {example}. The model will skip "
            "tokens when it generates. The labels are shifted twice. transformers' models shift them themselves, so "
            "give those labels=input_ids."
        )
    return Problem(
        f"Each position is trained on a token that it is given, not the next: {example}. The loss will fall to 0 while "
        "the model learns only to copy. Shift once: compare logits[:, :-1] with labels[:, 1:]."
    )


def padding_trained(run: Run) -> Problem | None:
    padding = sum(row.trained_padding for row in run.rows)
    total = padding + sum(len(row.targets) for row in run.rows)
    if padding <= 0.05 * total or "labels-shifted" in run.findings:
        return None
    return Problem(
        f"{padding:,} of the {total:,} labels in the loss ({padding / total:.0%}) are on padding. The loss will look "
        "better than it is, and the real tokens get less of the gradient. Set the labels of padding to the loss's "
        "ignore index, which is -100 unless you gave another."
    )


def no_labels(run: Run) -> Problem | None:
    empty = [row for row in run.rows if not len(row.targets)]
    share = len(empty) / len(run.rows)
    if share < (0.1 if run.predicts_tokens else 0.3):  # random masking leaves some short rows without labels
        return None
    longest = max(len(row.ids) for row in run.rows)
    are_cut = longest > 1 and all(len(row.ids) == longest for row in empty) and share < 1
    if are_cut and "truncation" in run.findings:
        return None  # that is the cause
    cause = (
        f"All of them are {longest:,} tokens long, so the prompt probably fills the maximum length: raise that."
        if are_cut
        else "Check how the labels are masked: a marker for the answer's start may be tokenized differently in context."
    )
    return Problem(
        f"{len(empty):,} of {len(run.rows):,} rows have no label in the loss. They cost time and teach nothing, and a "
        f"batch of them alone can make the loss NaN. {cause}{_example(run, empty[0])}",
        is_error=share >= 0.3,
    )


def truncation(run: Run) -> Problem | None:
    if _is_running_text(run):
        raise NotCheckedError("the rows are equal blocks of running text")
    cut = _cut_rows(run)
    if cut and not (len(cut[0].ids) == _trainers_limit(run) or _are_answers(run, shared_tokens=1)):
        raise NotCheckedError("the rows have no prompt or template, so a long text may go on in the next row")
    if len(cut) < max(2, 0.1 * len(run.rows)):
        return None
    if sum(not len(row.targets) for row in cut) >= 0.4 * len(run.rows):
        return None  # the lost labels matter more, and their finding names the limit
    return Problem(
        f"{len(cut):,} of {len(run.rows):,} rows are cut off at {len(cut[0].ids):,} tokens, before the end of their "
        "answer. The model will not learn to finish a long answer. Raise the maximum length, or drop the rows that "
        f"exceed it.{_example(run, cut[0])}",
        is_error=len(cut) >= 0.3 * len(run.rows),
    )


def stop_token(run: Run) -> Problem | None:
    stops, name = list(run.vocabulary.stops), run.vocabulary.name
    if _is_running_text(run):
        rows = [row for row in run.rows if np.isin(row.ids[2:], stops).any()]
        missing = [] if any(np.isin(row.targets, stops).any() for row in rows) else rows
    else:
        cut = _cut_rows(run)
        longest = len(cut[0].ids) if cut else None
        rows = [row for row in run.rows if len(row.targets) and len(row.ids) != longest]
        missing = [row for row in rows if not _stops(run, row)]
    if not rows:
        raise NotCheckedError("no row holds the end of a text")
    if len(missing) < max(2, 0.5 * len(rows)) or "labels-shifted" in run.findings:
        return None
    ends = run.vocabulary.stops | run.vocabulary.turn_ends
    masked = Counter(id_ for row in missing for id_ in ends.intersection(row.ids[-_TAIL:].tolist()))
    stop = masked.most_common(1)[0][0] if masked else run.vocabulary.eos or stops[0]
    if stop == run.vocabulary.pad and not any(np.isin(row.targets, stop).any() for row in missing):
        fix = (
            "It is the pad token too, so a collator that masks padding by id masks it. Make sure that each answer ends "
            "with it, and mask by position or use another pad token."
        )
    else:
        fix = "It is in the rows, but masked: include it in the labels." if masked else "Append it to each answer."
    return Problem(
        f"{len(missing):,} of {len(rows):,} rows never train {name(stop)} at their end. The model will not learn to "
        f"stop. {fix}{_example(run, missing[0])}"
    )


def _is_running_text(run: Run) -> bool:
    """Whether the rows are blocks of one length, with no prompt and no template. Raises if they are no text at all."""
    if not run.predicts_tokens:
        raise NotCheckedError("the model is not trained on next tokens")
    rows, stops = run.rows, run.vocabulary.stops
    # A config has an eos_token_id by default, which may have nothing to do with the data.
    if not stops or (run.vocabulary.tokenizer is None and np.mean([_ends_with(row, stops) for row in rows]) < 0.3):
        raise NotCheckedError("no stop token is known; pass the tokenizer")
    lengths = Counter(len(row.ids) for row in rows)
    is_even = lengths[max(lengths)] >= min(0.9 * len(rows), len(rows) - 1)  # a last block may be shorter
    return is_even and not _are_answers(run, shared_tokens=2)


def _are_answers(run: Run, shared_tokens: int) -> bool:
    """Whether the rows follow a masked prompt or an encoder's input, or all start alike, as under a template."""
    rows = run.rows
    has_prompts = np.mean([(row.labels[:2] < 0).all() for row in rows]) > 0.95  # a block may start in an answer
    has_encoder = any(model.config.is_encoder_decoder for model in transformers_in(run.given.model))
    starts = Counter(row.ids[:shared_tokens].tobytes() for row in rows)
    return bool(has_prompts or has_encoder or (len(rows) > 4 and max(starts.values()) > 0.9 * len(rows)))


def _cut_rows(run: Run) -> list[Row]:
    """The rows at the greatest length that lack their end, if lengths pile up there as they do under a limit."""
    lengths = Counter(len(row.ids) for row in run.rows)
    longest = max(lengths)
    at_limit = [row for row in run.rows if len(row.ids) == longest]
    shorter = [row for row in run.rows if len(row.ids) < longest and len(row.targets) > 1]
    is_pile = lengths.pop(longest) > 2 * max(lengths.values(), default=0)
    unfinished = [row for row in at_limit if not _stops(run, row)]
    if unfinished:
        do_others_stop = sum(_stops(run, row) for row in shorter) > len(shorter) / 2
        # If none is shorter, rows that all end alike are of one length by nature, and only lack the stop token.
        end_alike = not shorter and len({row.ids[-1] for row in unfinished}) <= 2 and longest != _trainers_limit(run)
        return unfinished if (is_pile or do_others_stop) and not end_alike else []
    # A tokenizer may add the stop token after it cuts. Whole answers end in ways of their own, as with a full stop.
    endings = {row.targets[-2] for row in shorter}
    unusual = [row for row in at_limit if len(row.targets) > 1 and row.targets[-2] not in endings]
    return unusual if is_pile and len(lengths) > 3 and len(unusual) > len(at_limit) / 2 else []


def _trainers_limit(run: Run) -> int | None:
    return getattr(getattr(run.given.trainer, "args", None), "max_length", None)


def _ends_with(row: Row, ids: set[int]) -> bool:
    return not ids.isdisjoint(row.ids[-_TAIL:].tolist())


def _stops(run: Run, row: Row) -> bool:
    """Where a row holds no known stop token, its format may end it with a special token of its own."""
    vocabulary = run.vocabulary
    stops = vocabulary.stops | vocabulary.turn_ends
    if not _ends_with(row, stops):
        stops = vocabulary.special
    return not stops.isdisjoint(row.targets[-_TAIL:].tolist())


def _example(run: Run, row: Row) -> str:
    return run.vocabulary.example(row.ids, row.labels)
