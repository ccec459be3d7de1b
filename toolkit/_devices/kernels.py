"""Which calls a GPU has a fused kernel for. Paths are under torch's aten/src/ATen."""

from typing import NamedTuple


class AttentionCall(NamedTuple):
    """What decides the kernel of one call to `scaled_dot_product_attention`."""

    itemsize: int
    key_size: int
    value_size: int
    has_mask: bool
    has_grouped_queries: bool


def has_fused_attention(call: AttentionCall) -> bool:
    """native/transformers/cuda/sdp_utils.cpp, for Ampere and later."""
    if call.itemsize > 4:
        return False
    if call.itemsize == 2 and not call.has_mask and call.key_size == call.value_size <= 256:
        return True  # FlashAttention
    is_aligned = all(size * call.itemsize % 16 == 0 for size in (call.key_size, call.value_size))
    return is_aligned and not call.has_grouped_queries  # the memory-efficient kernel
