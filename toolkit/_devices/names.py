"""Which card a name means, however a driver or a person spells it."""

import math
import re
from collections.abc import Iterable

from toolkit._devices.table import CARDS, Card

_EDITIONS = {"ti", "super", "max"}  # a key must have the same ones as the name
_OTHER_DEVICES = {"mig", "grid", "d", "laptop", "mobile", "xeon"}  # a slice of the card, or a slower relative
# A virtual GPU is named for its card, its gigabytes and a letter for its licence: "A10-4Q", "H100XM-1-10C".
_VIRTUAL_GPU = re.compile(r"\d+[abcq]")
_SPELLINGS = {
    r"\b(\d{1,3}) ?g(i?b)?\b": r"\1gb",
    r"(?<=\d)ti|super": r" \g<0> ",
    r"\bh100\b(.*)\bhbm2e\b": r"h100 pcie\1",
    r"\bh20 3e\b": "h20 141gb",
    r"\bgh200 144gb\b": "gh200 141gb",
    r"\b(gh200.*)\b(120|240|480)gb\b": r"\1",  # the memory of its CPU
    r"v(\d) ?lite(pod)?": r"v\1e",
    r"tpu v5$": "v5p",
    "trillium": "v6e",
}
# The driver keeps some MiB for itself. These follow from the totals in torch's out-of-memory messages: 11.63 GiB on an
# RTX 3060, 14.56 on a T4, 22.03 on an L4, 23.64 on an RTX 4090 and 79.25 on an A100. Other cards are taken to lose what
# the L4 does, or above 32 GiB what the A100 does.
_RESERVED = {12_288: 380, 15_360: 450, 24_564: 356}


def card_named(name: str) -> Card | None:
    """The first row whose key has only words of the name. Whole words count, so an L40S is no L4."""
    words = _words_of(name)
    is_other_v4 = "v4" in words[1:] and "tpu" not in words  # CPUs have versions too
    if is_other_v4 or any(word in _OTHER_DEVICES or _VIRTUAL_GPU.fullmatch(word) for word in words):
        return None
    return next((card for key, card in CARDS.items() if _EDITIONS & set(words) <= set(key.split()) <= set(words)), None)


def capacity_of(name: str) -> int | None:
    """The bytes that torch can use. None if the name is unknown, or leaves the size open, as a bare "A100" does."""
    card = card_named(name)
    # A name may state a size that is not on record, as that of a rebuilt "RTX 4090 48GB" does.
    stated = [1024 * int(word.removesuffix("gb")) for word in _words_of(name) if re.fullmatch(r"\d+gb", word)]
    sizes = [size for size in card.sizes if all(math.isclose(size, one, rel_tol=0.1) for one in stated)] if card else []
    if len(sizes) != 1:
        return None
    return (sizes[0] - _RESERVED.get(sizes[0], 768 if sizes[0] > 32 * 1024 else 475)) * 2**20


def has_any_word(name: str, words: Iterable[str]) -> bool:
    return not set(_words_of(name)).isdisjoint(words)


def _words_of(name: str) -> list[str]:
    spaced = re.sub(r"(rtx|tpu|sxm|pcie|nvl|ada|pro)", r" \1 ", name.lower())  # "H100PCIe" is two words
    text = " ".join(re.findall(r"[a-z0-9]+", spaced))
    for pattern, spelling in _SPELLINGS.items():
        text = re.sub(pattern, spelling, text)
    return text.split()
