"""The figures of each card, with their sources. `names` finds the row for a device's name."""

from typing import NamedTuple


class Peaks(NamedTuple):
    """Dense TFLOP/s. Vendors often print twice as much, which assumes 2:4 sparsity."""

    bfloat16: float | None = None
    float16: float | None = None
    tfloat32: float | None = None
    float32: float | None = None
    float8: float | None = None


class Links(NamedTuple):
    """GB/s in one direction."""

    direct: float | None = None  # NVLink, or AMD's XGMI
    pcie: float = 31  # PCIe 4 x16
    network: float = 200  # of a node, as such cards are usually rented


class Card(NamedTuple):
    peaks: Peaks
    sizes: tuple[int, ...]  # MiB, for each size that is sold. The driver's total where known, since ECC takes some.
    bandwidth: float | None = None  # of the memory, in GB/s
    best_matmul: float | None = None  # the highest bfloat16 TFLOP/s that anybody has measured
    links: Links = Links()


def _gib(*sizes: int) -> tuple[int, ...]:
    return tuple(1024 * size for size in sizes)


def _geforce(
    float32: float, sizes: tuple[int, ...], bandwidth: float, best_matmul: float | None = None, pcie: float = 31
) -> Card:
    """From Ampere on, with float32 accumulation, as in training: NVIDIA's headline figure is twice as high.

    They boost past the clock of their stated peak, so one that nobody has measured is taken to reach it.
    """
    peaks = Peaks(2 * float32, 2 * float32, float32, float32)
    return Card(peaks, sizes, bandwidth, best_matmul or peaks.bfloat16, Links(pcie=pcie))


_A100 = Peaks(312, 312, 156, 19.5)
_H100_SXM = Peaks(989, 989, 494.5, 67, 1979)
_H100_NVL = Peaks(835, 835, 417.5, 60, 1671)
_H100_PCIE = Peaks(756, 756, 378, 51.2, 1513)
_H20 = Peaks(148, 148, float8=296)
_B200 = Peaks(2250, 2250, 1125, 80, 4500)
_GB200 = Peaks(2500, 2500, 1250, 80, 5000)
_MI300X = Peaks(1307.4, 1307.4, 653.7, 163.4, 2600)

# From [M]'s network/README.md.
_PCIE3, _PCIE5 = Links(pcie=16), Links(pcie=63)
_HOPPER_PCIE, _NVLINK4, _NVLINK5, _XGMI = (Links(direct, 63, 400) for direct in (None, 450, 900, 448))

# A key is the words that a device's name must contain. The first match wins, so variants precede their base.
# Each comment gives the sources of the row's figures in order. All but the best matmul are the vendor's, as quoted by:
#   [A] github.com/NVIDIA-NeMo/Automodel, pull request 3598, from NVIDIA's RTX Blackwell PRO white paper
#   [B] github.com/zzc0721/torch-performance-test-data, database.md: the median of users' best square matmuls
#   [C] github.com/cli99/llm-analysis, llm_analysis/gpu_configs
#   [G] github.com/lamonoai/gpumap, nvidia/GPU.md
#   [J] github.com/nicejunjie/nicejunjie.github.io, _posts/2024-06-08-gpu-ranking.md
#   [L] github.com/Lightning-AI/pytorch-lightning, src/lightning/fabric/utilities/throughput.py
#   [M] github.com/stas00/ml-engineering, compute/accelerator/README.md
#   [N] second-hand copies of NVIDIA's tables: product pages, data sheets and white papers
#   [P] github.com/citsjtu2020/LLM-Prof, hardware_spec.md
#   [R] github.com/huggingface/trl, trl/trainer/utils.py
#   [S] the total that nvidia-smi prints, in published logs
#   [T] github.com/pytorch/torchtitan, torchtitan/tools/utils.py
#   [V] github.com/volcengine/verl, verl/utils/flops_counter.py
#   [Y] github.com/CYBIRD-D/How-to-Choose-your-LLM-Model-for-translation, Nvidia_GPU_Specification.md
# Where a source has only an int8 rate, as for the L4, L20, L40 and H20, float8 is taken to run at that.
CARDS = {
    "v100s": Card(Peaks(float16=130, float32=16.4), _gib(32)),  # L N
    "v100 pcie": Card(Peaks(float16=112, float32=14), _gib(16, 32), 900, None, _PCIE3),  # L N N
    "v100": Card(Peaks(float16=125, float32=15.7), _gib(16, 32), 900, None, Links(150, 16)),  # L N N
    "t4": Card(Peaks(float16=65, float32=8.1), (15_360,), 320, None, _PCIE3),  # L S N
    "a10": Card(Peaks(125, 125, 62.5, 31.2), (23_028,), 600),  # L S G
    # AWS's card has a data sheet of its own. [L] and [R] give it the peaks of the A10, which are too high.
    "a10g": Card(Peaks(70, 70, 35, 35), (23_028,), 600),  # N S, and the A10's bandwidth
    "a30": Card(Peaks(165, 165, 82.6, 10.3), _gib(24), 933),  # G G G
    "a40": Card(Peaks(149.7, 149.7, 74.8, 37.4), (46_068,), 696),  # N S G
    "a100 pcie 40gb": Card(_A100, _gib(40), 1555, 234.1),  # M G G B
    "a100 pcie": Card(_A100, _gib(40, 80), 1935, 252.9),  # M S G M
    "a100 40gb": Card(_A100, _gib(40), 1555, 246.3, Links(300)),  # M G C B
    "a100": Card(_A100, _gib(40, 80), 2039, 271.2, Links(300)),  # M S C M
    "a800": Card(_A100, _gib(40, 80), 2039, 271.2, Links(200)),  # V: an A100 with two thirds of the links
    "l4": Card(Peaks(121, 121, 60, 30.3, 242), (23_034,), 300, 70.9),  # L S G B
    "l20": Card(Peaks(119.5, 119.5, float8=239), (46_068,), 864, 114.1),  # V S P B
    "l40": Card(Peaks(181, 181, 90.5, 90.5, 362), (46_068,), 864),  # L S G
    "l40s": Card(Peaks(362, 362, 183, 91.6, 733), (46_068,), 864, 269.1),  # M S G B
    "h100 nvl": Card(_H100_NVL, (95_830,), 3900, None, _HOPPER_PCIE),  # T S N, for one card of the pair
    "h100 pcie": Card(_H100_PCIE, (81_559,), 2000, 495.9, _HOPPER_PCIE),  # M S M B
    "h100": Card(_H100_SXM, (81_559,), 3350, 794.5, _NVLINK4),  # M S M M; the SXM calls itself "H100 80GB HBM3"
    "h800 nvl": Card(_H100_NVL, (95_830,), 3900, None, _HOPPER_PCIE),  # V N: each H800 is an H100 with slower links
    "h800 pcie": Card(_H100_PCIE, (81_559,), 2000, 495.9, _HOPPER_PCIE),
    "h800": Card(_H100_SXM, (81_559,), 3350, 794.5, Links(200, 63, 400)),
    "h200 nvl": Card(_H100_NVL, (143_771,), 4800, None, _HOPPER_PCIE),  # R S G
    "h200": Card(_H100_SXM, (143_771,), 4800, 790.3, _NVLINK4),  # M S M B
    "gh200 141gb": Card(_H100_SXM, _gib(141), 4000, 828.6, _NVLINK4),  # M M M M
    "gh200": Card(_H100_SXM, (97_871,), 4000, 828.6, _NVLINK4),  # M S M M
    "h20 141gb": Card(_H20, (143_771,), 4800, 142.1, _NVLINK4),  # T N P B
    "h20": Card(_H20, (97_871,), 4022, 142.1, _NVLINK4),  # T S P B
    "b200": Card(_B200, (183_359,), 8000, 1745, _NVLINK5),  # M S M M
    "b300": Card(_B200, (275_040,), 8000, 1769, Links(900, 63, 800)),  # M S M M
    "gb200": Card(_GB200, (189_471,), 8000, 1822, _NVLINK5),  # M S M M, for one GPU of the superchip
    "gb300": Card(_GB200, (284_208,)),  # M S
    # A 3060 or a 3080 with no size in its name is taken to be the usual one.
    "3060 8gb": _geforce(12.7, _gib(8), 240),  # J Y Y
    "3060": _geforce(12.7, _gib(12), 360),  # J Y Y
    "3060 ti": _geforce(16.2, _gib(8), 448, 36.5),  # J Y Y B
    "3070": _geforce(20.3, _gib(8), 448, 41.4),  # G G G B
    "3070 ti": _geforce(21.7, _gib(8), 608),  # J Y Y
    "3080 12gb": _geforce(29.8, _gib(12), 912),  # J Y Y
    "3080": _geforce(29.8, _gib(10), 760, 64.7),  # G G G B
    "3080 ti": _geforce(34.1, _gib(12), 912, 77.4),  # J Y Y B
    "3090": Card(Peaks(71, 71, 35.6, 35.6), _gib(24), 936, 76.6),  # N N N B
    "3090 ti": _geforce(40, _gib(24), 1008),  # G G G
    "4060": _geforce(15.1, _gib(8), 272, 31.2, pcie=16),  # N Y Y B
    "4060 ti": _geforce(22.1, _gib(8, 16), 288, 42.7, pcie=16),  # N Y Y B
    "4070": _geforce(29.1, _gib(12), 504),  # G G G
    "4070 super": _geforce(35.5, _gib(12), 504, 74.9),  # N Y Y B
    "4070 ti": _geforce(40, _gib(12), 504),  # G G G
    "4070 ti super": _geforce(44, _gib(16), 672, 92.7),  # J Y Y B
    "4080": _geforce(48.7, _gib(16), 717),  # J G G
    "4080 super": _geforce(52.2, _gib(16), 736),  # J Y Y
    "4090": _geforce(82.6, (24_564,), 1008, 165.3),  # N S G B
    "5060": _geforce(19.2, _gib(8), 448, 40.1),  # N Y Y B; this and the next have 8 lanes of PCIe 5
    "5060 ti": _geforce(23.7, _gib(8, 16), 448, 48.2),  # N Y Y B
    "5070": Card(Peaks(62, 62, 31, 31, 123), _gib(12), 672, 67.2, _PCIE5),  # G G G B
    "5070 ti": Card(Peaks(88, 88, 44, 44, 176), _gib(16), 896, 99.1, _PCIE5),  # G G G B
    "5080": Card(Peaks(113, 113, 56, 56, 225), _gib(16), 960, 102.9, _PCIE5),  # G G G B
    "5090": Card(Peaks(209.5, 209.5, 104.8, 104.8, 419), (32_607,), 1792, 238, _PCIE5),  # G S G B
    "a4000": Card(Peaks(77, 77, 38, 19.2), _gib(16), 448, 62.8),  # G G G B
    "a4500": Card(Peaks(94.6, 94.6, 47.3, 23.7), _gib(20), 640),  # G G G
    "a5000": Card(Peaks(111, 111, 56, 27.8), _gib(24), 768),  # G G G
    "a5500": Card(Peaks(138.8, 138.8, 69.4, 34.7), _gib(24), 768),  # G G G
    "a6000": Card(Peaks(154.8, 154.8, 77.4, 38.7), (49_140,), 768, 123.3),  # T S G B
    "5000 ada": Card(Peaks(261, 261, 131, 65, 522), _gib(32), 576),  # G G G
    "6000 ada": Card(Peaks(364, 364, 182, 91.1, 728), (49_140,), 960),  # G S G
    "pro 6000 max q": Card(Peaks(438.9, 438.9), (97_887,), 1792, None, _PCIE5),  # A S N
    "pro 6000 server": Card(Peaks(500, 500), (97_887,), 1597, 409.4, _PCIE5),  # R S N B
    "pro 6000": Card(Peaks(503.8, 503.8, float32=125), (97_887,), 1792, 418, _PCIE5),  # A S N B
    "mi250x": Card(Peaks(191.5, 191.5), _gib(64)),  # T M, for half of the card, which is two devices to torch
    "mi300x": Card(_MI300X, _gib(192), 5300, 668.4, _XGMI),  # M M M M
    "mi325x": Card(_MI300X, _gib(256), 6000, 784.9, _XGMI),  # M M M M
    "mi350x": Card(Peaks(2300, 2300, float32=144.2, float8=4600), _gib(288)),  # M M
    "mi355x": Card(Peaks(2500, 2500, float32=157.3, float8=5000), _gib(288), 8000, 1565, _XGMI),  # M M M M
    # TPUs, per chip.
    "v4": Card(Peaks(275), _gib(32)),  # T M
    "v5e": Card(Peaks(197), _gib(16)),  # T M
    "v5p": Card(Peaks(459), _gib(95)),  # T M
    "v6e": Card(Peaks(918), _gib(32)),  # T, and cloud.google.com/tpu/docs/v6e
}
