"""The table of checks. Each takes a `Run`, and returns a problem or None, or raises `NotCheckedError`.

They run in this order, so that a symptom, such as a high loss, can stay silent once its cause has been found.
"""

from toolkit._checking.checks import accumulation, capacity, labels, leaks, learning, tokens
from toolkit._checking.checks.problem import Check

CHECKS: dict[str, Check] = {
    "id-range": tokens.id_range,
    "double-bos": tokens.double_bos,
    "frozen-tokens": tokens.frozen_tokens,
    "eval-overlap": tokens.eval_overlap,
    "labels-shifted": labels.labels_shifted,
    "padding-trained": labels.padding_trained,
    "truncation": labels.truncation,
    "no-labels": labels.no_labels,
    "stop-token": labels.stop_token,
    "future-leak": leaks.future_leak,
    "document-leak": leaks.document_leak,
    "batch-leak": leaks.batch_leak,
    "not-optimized": learning.not_optimized,
    "no-gradient": learning.no_gradient,
    "nonfinite": learning.nonfinite,
    "updates-lost": learning.updates_lost,
    "initial-loss": learning.initial_loss,
    "accumulation": accumulation.accumulation,
    "does-not-fit": capacity.does_not_fit,
}
ESTIMATED = ["does-not-fit"]
"""These open a sandbox of their own, so they run after ours has closed, and may ask the run only for its data."""
