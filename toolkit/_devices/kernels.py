"""Which calls a GPU has a fused kernel for. Paths are under torch's aten/src/ATen."""

from typing import NamedTuple

from toolkit._devices.names import has_any_word

_BEFORE_AMPERE = ("t4", "v100", "v100s", "p100", "p40", "1080", "2060", "2070", "2080")
_AMD = ("amd", "mi250x", "mi300x", "mi325x", "mi350x", "mi355x")


class AttentionCall(NamedTuple):
    """What decides the kernel of one call to `scaled_dot_product_attention`."""

    dtype: str
    itemsize: int
    key_size: int
    value_size: int
    has_mask: bool
    has_grouped_queries: bool


def is_ampere_or_newer(card: str) -> bool:
    """Older cards have no FlashAttention, and no kernels for bfloat16. A card that is not known is taken to be new."""
    return not has_any_word(card, _BEFORE_AMPERE)


def has_fused_attention(call: AttentionCall, card: str, torch_version: tuple[int, ...]) -> bool:
    """native/transformers/cuda/sdp_utils.cpp. Without a fused kernel, each layer keeps its whole matrix of scores."""
    is_new = is_ampere_or_newer(card)
    if call.itemsize > 4 or (call.dtype == "bfloat16" and not is_new):
        return False
    if is_new and call.itemsize == 2 and not call.has_mask and call.key_size == call.value_size <= 256:
        return True  # FlashAttention
    # What is left is the memory-efficient kernel.
    is_aligned = all(size * call.itemsize % 16 == 0 for size in (call.key_size, call.value_size))
    takes_grouped_queries = torch_version >= (2, 14) and not has_any_word(card, _AMD)
    return is_aligned and (takes_grouped_queries or not call.has_grouped_queries)
