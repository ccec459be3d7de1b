"""Which device a name means, and its peak rates and memory, with their sources."""

from __future__ import annotations

import functools
import math
import os
import re
import time
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from toolkit.errors import UnknownDeviceError

if TYPE_CHECKING:
    import torch


class Peaks(NamedTuple):
    """Dense TFLOP/s. Vendors often print twice as much, which assumes 2:4 sparsity."""

    bfloat16: float | None = None
    float16: float | None = None
    tfloat32: float | None = None
    float32: float | None = None
    float8: float | None = None


# The figures are the vendors', as quoted by these sources:
#   [L] github.com/Lightning-AI/pytorch-lightning, src/lightning/fabric/utilities/throughput.py
#   [M] github.com/stas00/ml-engineering, compute/accelerator/README.md
#   [T] github.com/pytorch/torchtitan, torchtitan/tools/utils.py
#   [P] github.com/citsjtu2020/LLM-Prof, hardware_spec.md
#   [V] github.com/volcengine/verl, verl/utils/flops_counter.py
#   [G] github.com/lamonoai/gpumap, nvidia/GPU.md
#   [A] github.com/NVIDIA-NeMo/Automodel, pull request 3598, from NVIDIA's RTX Blackwell PRO white paper
#   [R] github.com/huggingface/trl, trl/trainer/utils.py
#   [N] second-hand copies of NVIDIA's tables: product pages, data sheets, and the Ampere and Ada white papers
#   [S] the total that nvidia-smi prints, in published logs
_A100 = Peaks(bfloat16=312, float16=312, tfloat32=156, float32=19.5)
_H100_SXM = Peaks(bfloat16=989, float16=989, tfloat32=494.5, float32=67, float8=1979)
_H100_NVL = Peaks(bfloat16=835, float16=835, tfloat32=417.5, float32=60, float8=1671)
_H100_PCIE = Peaks(bfloat16=756, float16=756, tfloat32=378, float32=51.2, float8=1513)
_B200 = Peaks(bfloat16=2250, float16=2250, tfloat32=1125, float32=80, float8=4500)
_GB200 = Peaks(bfloat16=2500, float16=2500, tfloat32=1250, float32=80, float8=5000)
_MI300X = Peaks(bfloat16=1307.4, float16=1307.4, tfloat32=653.7, float32=163.4, float8=2600)

# A key is the words that a device's name must contain. The first match wins, so variants precede their base.
_PEAKS = {
    "v100s": Peaks(float16=130, float32=16.4),  # [L]
    "v100 pcie": Peaks(float16=112, float32=14),  # [L]
    "v100": Peaks(float16=125, float32=15.7),  # [L] SXM
    "t4": Peaks(float16=65, float32=8.1),  # [L]
    "a10": Peaks(bfloat16=125, float16=125, tfloat32=62.5, float32=31.2),  # [L]
    # [N] AWS's card has a data sheet of its own. [L] and [R] give it the figures of the A10, which are too high.
    "a10g": Peaks(bfloat16=70, float16=70, tfloat32=35, float32=35),
    "a30": Peaks(bfloat16=165, float16=165, tfloat32=82.6, float32=10.3),  # [G]
    "a40": Peaks(bfloat16=149.7, float16=149.7, tfloat32=74.8, float32=37.4),  # [N] [G]
    "a100": _A100,  # [L] [M] [T] SXM and PCIe alike
    "a800": _A100,  # [V] [G]
    "l4": Peaks(bfloat16=121, float16=121, tfloat32=60, float32=30.3, float8=242),  # [L], float8 as int8
    "l20": Peaks(bfloat16=119.5, float16=119.5, float8=239),  # [V] [N], float8 as int8
    "l40": Peaks(bfloat16=181, float16=181, tfloat32=90.5, float32=90.5, float8=362),  # [L], float8 as int8
    "l40s": Peaks(bfloat16=362, float16=362, tfloat32=183, float32=91.6, float8=733),  # [M] [T]
    "h100 nvl": _H100_NVL,  # [T] [N] one card of the pair
    "h100 pcie": _H100_PCIE,  # [L] [M] [T]
    "h100 hbm2e": _H100_PCIE,  # [L] another name for the PCIe card
    "h100": _H100_SXM,  # [M] [T] SXM, which calls itself "H100 80GB HBM3"
    # [V] [N] An H800 is an H100 with slower links, so each of its editions has the figures of that H100.
    "h800 nvl": _H100_NVL,
    "h800 pcie": _H100_PCIE,
    "h800": _H100_SXM,
    "h200 nvl": _H100_NVL,  # [N] [R]
    "h200": _H100_SXM,  # [M] [T]
    "gh200": _H100_SXM,  # [M]
    "h20": Peaks(bfloat16=148, float16=148, float8=296),  # [T] [P]; float8 runs at the int8 rate
    "b200": _B200,  # [M] [T]
    "b300": _B200,  # [M] [T]
    "gb200": _GB200,  # [M] [T] one GPU of the superchip
    "gb300": _GB200,  # [M] [T] likewise
    # GeForce cards halve their rate when they accumulate in float32, as training does.
    "3090": Peaks(bfloat16=71, float16=71, tfloat32=35.6, float32=35.6),  # [N] [L]
    "4090": Peaks(bfloat16=165.2, float16=165.2, tfloat32=82.6, float32=82.6),  # [N] [L]
    "5090": Peaks(bfloat16=209.5, float16=209.5, tfloat32=104.8, float32=104.8, float8=419),  # [G] [N]
    "a4000": Peaks(bfloat16=77, float16=77),  # [G]
    "a5000": Peaks(bfloat16=111, float16=111),  # [G]
    "5000 ada": Peaks(bfloat16=261, float16=261),  # [G]
    "a6000": Peaks(bfloat16=154.8, float16=154.8, tfloat32=77.4, float32=38.7),  # [T] [L]
    "6000 ada": Peaks(bfloat16=364, float16=364, tfloat32=182, float32=91.1, float8=728),  # [G] [N]
    "pro 6000 max q": Peaks(bfloat16=438.9, float16=438.9),  # [A]
    "pro 6000 server": Peaks(bfloat16=500, float16=500),  # [R]
    "pro 6000": Peaks(bfloat16=503.8, float16=503.8, float32=125),  # [A] [N] the Workstation Edition
    "mi250x": Peaks(bfloat16=191.5, float16=191.5),  # [T] [M] half of the card, which is two devices to torch
    "mi300x": _MI300X,  # [M], where 1300 is twice the TF32 rate, rounded
    "mi325x": _MI300X,  # [M] [T]
    "mi350x": Peaks(bfloat16=2300, float16=2300, float32=144.2, float8=4600),  # [M] [T]
    "mi355x": Peaks(bfloat16=2500, float16=2500, float32=157.3, float8=5000),  # [M] [T]
    "v4": Peaks(bfloat16=275),  # [T] [M] this and the rest are TPUs, per chip
    "v5e": Peaks(bfloat16=197),  # [T] [M]
    "v5p": Peaks(bfloat16=459),  # [T] [M]
    "v6e": Peaks(bfloat16=918),  # [T]
}

# Memory in MiB, keyed in the same way. The driver's total is given where it is known, because error correction takes
# up to a sixteenth of the size on the box. A card that is sold in several sizes has no row without its size.
_GIB = 1024
_MEMORY = {
    "v100s": 32 * _GIB,  # [N]
    "v100 16gb": 16 * _GIB,  # [N]
    "v100 32gb": 32 * _GIB,  # [N]
    "t4": 15_360,  # [S]
    "a10": 23_028,  # [S]
    "a10g": 23_028,  # [S]
    "a30": 24 * _GIB,  # [G]
    "a40": 46_068,  # [S]
    "a100 40gb": 40 * _GIB,  # [G]
    "a100 80gb": 80 * _GIB,  # [S] [M]
    "a800 40gb": 40 * _GIB,  # [G]
    "a800 80gb": 80 * _GIB,  # [S]
    "l4": 23_034,  # [S]
    "l20": 46_068,  # [S]
    "l40": 46_068,  # [S]
    "l40s": 46_068,  # [S]
    "h100 nvl": 95_830,  # [S]
    "h100": 81_559,  # [S]
    "h800 nvl": 95_830,  # as the H100 NVL
    "h800": 81_559,  # [N], as the H100
    "h200": 143_771,  # [S]
    "gh200 141gb": 141 * _GIB,  # [M]
    "gh200": 97_871,  # [S] The "480GB" in the driver's name for it is the memory of its CPU.
    "h20 141gb": 143_771,  # [N], as the H200
    "h20": 97_871,  # [S]
    "b200": 183_359,  # [S]
    "b300": 275_040,  # [S]
    "gb200": 189_471,  # [S]
    "gb300": 284_208,  # [S]
    "3090": 24 * _GIB,  # [N]
    "4090": 24_564,  # [S]
    "5090": 32_607,  # [S]
    "a4000": 16 * _GIB,  # [G]
    "a5000": 24 * _GIB,  # [G]
    "5000 ada": 32 * _GIB,  # [G]
    "a6000": 49_140,  # [S]
    "6000 ada": 49_140,  # [S]
    "pro 6000": 97_887,  # [S]
    "mi250x": 64 * _GIB,  # [M] half of the card
    "mi300x": 192 * _GIB,  # [M]
    "mi325x": 256 * _GIB,  # [M]
    "mi350x": 288 * _GIB,  # [M]
    "mi355x": 288 * _GIB,  # [M]
    "v4": 32 * _GIB,  # [M]
    "v5e": 16 * _GIB,  # [M]
    "v5p": 95 * _GIB,  # [M]
    "v6e": 32 * _GIB,  # cloud.google.com/tpu/docs/v6e
}
# The driver keeps some MiB for itself. These follow from the totals in torch's out-of-memory messages: 14.56 GiB on a
# T4, 22.03 on an L4, 23.64 on an RTX 4090 and 79.25 on an A100. Other cards are taken to lose what the L4 does,
# or above 32 GiB what the A100 does.
_RESERVED = {_MEMORY["t4"]: 450, _MEMORY["4090"]: 356}

# Words that make it a different device: a slice of one, or a faster or slower edition.
_OTHER_EDITIONS = {"mig", "grid", "ti", "d", "laptop", "mobile", "xeon"}
# A virtual GPU is named for its card, its gigabytes and a letter for its licence: "A10-4Q", "H100XM-1-10C".
_VIRTUAL_GPU = re.compile(r"\d+[abcq]")
_SPELLINGS = {
    r"\b(\d{2,3}) ?g(i?b)?\b": r"\1gb",
    r"\bh20 3e\b": "h20 141gb",
    r"\bgh200 144gb\b": "gh200 141gb",
    r"v(\d) ?lite(pod)?": r"v\1e",
    r"tpu v5$": "v5p",
    "trillium": "v6e",
}

_SECONDS_FOR_EACH_SIZE = 0.1  # of the matmuls that measure a CPU

_Row = TypeVar("_Row")


def recorded_peaks(name: str) -> Peaks | None:
    """The peaks on record for a device's name, however a driver or a person spells it."""
    return look_up(_PEAKS, name)


def capacity_of(name: str) -> int | None:
    """The bytes that torch can use. None if the name is unknown, or leaves the size open, as a bare "A100" does."""
    mebibytes = look_up(_MEMORY, name)
    if mebibytes is None:
        return None
    # A name may state a size that is not the one on record, as that of a rebuilt "RTX 4090 48GB" does.
    words = _words_of(name)
    stated = [int(word.removesuffix("gb")) for word in words if re.fullmatch(r"\d+gb", word)]
    if "gh200" not in words and not all(math.isclose(size * _GIB, mebibytes, rel_tol=0.1) for size in stated):
        return None
    return (mebibytes - _RESERVED.get(mebibytes, 768 if mebibytes > 32 * _GIB else 475)) * 2**20


def look_up(table: dict[str, _Row], name: str) -> _Row | None:
    """The first row whose key has only words that the device's name has."""
    words = _words_of(name)
    is_other_v4 = "v4" in words[1:] and "tpu" not in words  # CPUs have versions too
    if is_other_v4 or any(word in _OTHER_EDITIONS or _VIRTUAL_GPU.fullmatch(word) for word in words):
        return None
    # Compare whole words, so that an L40S is no L4, an A100 no A10, and an H200 no H20.
    return next((row for key, row in table.items() if set(words).issuperset(key.split())), None)


def _words_of(name: str) -> list[str]:
    spaced = re.sub(r"(rtx|tpu|sxm|pcie|nvl|ada|pro)", r" \1 ", name.lower())  # "H100PCIe" is two words
    text = " ".join(re.findall(r"[a-z0-9]+", spaced))
    for pattern, spelling in _SPELLINGS.items():
        text = re.sub(pattern, spelling, text)
    return text.split()


def device_name(device: str | int | torch.device | None) -> str:
    """The driver's name for a torch device, by default the current one. Any other text is a name already."""
    if device is None:
        device = _current_device_type()
    text = f"cuda:{device}" if isinstance(device, int) else str(device).strip()
    device_type, _, index = text.lower().partition(":")
    if device_type == "cpu":
        return "cpu"
    if device_type == "xla":
        raise UnknownDeviceError(
            f"cannot tell which chip is behind {text!r}; name it, such as 'TPU v5e', or pass peak= in FLOP/s"
        )
    if device_type not in ("cuda", "xpu"):
        return text
    import torch

    backend = getattr(torch, device_type)
    is_valid_index = not index or (index.isdigit() and int(index) < backend.device_count())
    if not (backend.is_available() and is_valid_index):
        raise UnknownDeviceError(f"this machine has no device {text!r}; name a device, or pass peak= in FLOP/s")
    return str(backend.get_device_name(int(index) if index else None))


def _current_device_type() -> str:
    import torch

    return next((name for name in ("cuda", "xpu", "mps") if getattr(torch, name).is_available()), "cpu")


@functools.cache
def measured_cpu_rate(dtype: str) -> float:
    """The best rate of square matmuls, which other programs on the machine do not lower."""
    import torch

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(torch.get_num_threads(), cores)
    best = 0.0
    with torch.autocast("cpu", enabled=False):
        for size in (256, 512, 1024, 2048):
            matrix = torch.full((size, size), 1 / size, dtype=getattr(torch, dtype), device="cpu")
            durations: list[float] = []
            started = time.process_time()
            # Time on the cores leaves out the time for which other programs had them.
            while (busy := (time.process_time() - started) / threads) < _SECONDS_FOR_EACH_SIZE:
                start = time.perf_counter()
                torch.mm(matrix, matrix.T)
                durations.append(time.perf_counter() - start)
            best = max(best, 2 * size**3 / min(*durations, busy / len(durations)))
            if len(durations) < 3:  # the next size would take eight times as long
                break
    return best
