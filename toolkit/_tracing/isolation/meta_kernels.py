"""The shapes of operators for which torch has no meta kernel, or too strict a one."""

import torch
from torch import Tensor

from toolkit._backends.torch.dispatch import GROUPED_MATMULS, Function
from toolkit._tracing.isolation import values


def _grouped_matmul(left: Tensor, right: Tensor, offsets: Tensor | None = None, *_: object, **__: object) -> Tensor:
    """torch's meta kernel takes only bfloat16, while the real ones take any float."""
    rows, columns = left.shape[-2], right.shape[-1]
    if left.ndim != right.ndim:
        return left.new_empty(rows, columns)
    return left.new_empty(len(left if offsets is None else offsets), rows, columns)


def _ctc_loss(
    log_probs: Tensor, targets: Tensor, _input_lengths: object, lengths: Tensor | list[int], *_: object
) -> tuple[Tensor, Tensor]:
    """The losses, and the table of alignments. Padded targets are taken to be as long as they can be."""
    steps, rows, _classes = log_probs.shape
    if targets.ndim == 2:
        longest = targets.shape[1]
    else:
        longest = max(values.real_value(lengths).tolist() if isinstance(lengths, Tensor) else lengths)
    return log_probs.new_empty(rows), log_probs.new_empty(rows, steps, 2 * longest + 1)


META_KERNELS: dict[str, Function] = {
    GROUPED_MATMULS[0]: _grouped_matmul,
    "aten._ctc_loss": _ctc_loss,
    "aten._ctc_loss_backward": lambda _gradient, log_probs, *_: torch.empty_like(log_probs),
    "aten._sample_dirichlet": lambda concentration, *_, **__: torch.empty_like(concentration),
    "aten._standard_gamma": lambda concentration, *_, **__: torch.empty_like(concentration),
}
