"""Checks of which inputs an output depends on."""

import numpy as np

from toolkit._checking.checks.problem import Problem
from toolkit._checking.data import Array
from toolkit._checking.influence import Source
from toolkit._checking.report import NotCheckedError
from toolkit._checking.run import Run


def future_leak(run: Run) -> Problem | None:
    if not run.predicts_tokens:
        raise NotCheckedError("the model is not trained on next tokens")
    probe, source = run.probe, _own_tokens(run)
    is_later = np.arange(source.strength.shape[1]) > probe.position
    if not (leak := probe.leak(source, probe.in_row(is_later))):
        return None
    return Problem(
        f"The outputs up to position {probe.position} depend on later tokens{_compared(leak)}. The model can read what "
        "it is to predict, so its loss will fall while it cannot generate. Give attention a causal mask; for an "
        "encoder such as BERT, set is_decoder=True in its config."
    )


def document_leak(run: Run) -> Problem | None:
    probe = run.probe
    if not probe.documents[probe.row].any():
        raise NotCheckedError("no row marks several documents")
    is_other = probe.documents[probe.row] != probe.document
    leak = probe.leak(_own_tokens(run), probe.in_row(is_other))
    if not leak or "future-leak" in run.findings:
        return None
    return Problem(
        f"In a row of {probe.documents[probe.row].max() + 1} packed documents, the outputs of one depend on the "
        f"others{_compared(leak)}. The model will learn from context that it never has at inference. In transformers, "
        "position_ids part documents only with use_cache=False and no attention_mask. A recurrent or convolutional "
        "layer needs kernels that reset at the borders; without those, turn packing off."
    )


def batch_leak(run: Run) -> Problem | None:
    probe = run.probe
    rows = len(probe.chosen)
    for source in probe.sources:
        is_other = np.ones(source.strength.shape, bool)
        is_other[probe.row] = False
        # One row alone may be the example's own, in another order.
        if (leak := probe.leak(source, is_other)) and source.strength.reshape(rows, -1).any(1).sum() > 1:
            if not _are_rows_examples(run):
                raise NotCheckedError("the rows interact, but they may be time steps or a graph's nodes, not examples")
            return Problem(
                f"The outputs of one example depend on the others in its batch of {rows}{_compared(leak)}. The model "
                "will behave differently at another batch size, and at inference. Look for batch_first=True missing "
                "from an attention or recurrent layer, a view where a transpose is needed, or a softmax over dim 0."
            )
    paddings = [
        (source, probe.in_row(run.padding_of(source.ids)[probe.row]))
        for source in probe.sources
        if source.ids is not None and not run.layout.is_time_major
    ]
    if rows == 1 and not any(padding.any() for _, padding in paddings):
        raise NotCheckedError("a batch has one row, and no padding")
    for source, padding in paddings:
        if (
            (leak := probe.leak(source, padding))
            and "future-leak" not in run.findings
            and _padding_counts(run, padding)
        ):
            return Problem(
                f"The outputs of an example depend on its {padding.sum()} pad tokens{_compared(leak)}. They will "
                "change with the length of the batch's longest row, and at inference. Have the collator return an "
                "attention_mask, pass it to the model, and leave the padding out of any pooling."
            )
    return None


def _own_tokens(run: Run) -> Source:
    """The tokens that stand at the positions of the outputs."""
    for source in run.probe.sources:
        if source.ids is not None and np.array_equal(source.ids, run.layout.ids):  # type: ignore[arg-type]
            return source
    raise NotCheckedError("no gradient leads from the outputs back to the tokens")


def _are_rows_examples(run: Run) -> bool:
    """A time-major sequence and the nodes of a graph also mix along the first dimension, and rightly."""
    shape, arguments = run.probe.chosen.shape, run.probe.arguments
    rows = shape[0]
    if run.layout.shift is not None or run.data.batch_size == rows:
        return True
    has_edges = any(len(other) == 2 and (other[1] == rows or other[0] == 2) for other in arguments[1:])
    has_label_per_row = any(values.shape == (rows, 1) for values in run.fields.values())
    if shape[1:] == (1,):
        return not has_edges and (len(run.data.fields) > 1 or len(arguments[0]) > 2)
    return has_label_per_row or "attention_mask" in run.fields or len(shape) > 2


def _padding_counts(run: Run, padding: Array) -> bool:
    """Whether the amount of padding changes anything, or it is a fixed part of the input."""
    has_mask = any("attention_mask" in name for name in run.fields)
    widths = {values.shape[1] for fields in run.data.fields for values in fields.values() if values.shape[1] > 1}
    has_floats = any(len(shape) > 3 for shape in run.probe.arguments)
    if has_floats and len(widths) == 1 and not has_mask:
        return False  # as SigLIP and Stable Diffusion were trained, and are used
    return not run.probe.is_same_without(padding)


def _compared(leak: float) -> str:
    return f" ({leak:.2g} times as strongly as on their own inputs)"
