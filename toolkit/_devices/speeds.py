"""How fast each card really multiplies, reads its memory and talks to others. The keys are read as in `table`."""

from typing import NamedTuple

from toolkit._devices.table import look_up


class Speeds(NamedTuple):
    matmul: float | None  # the best bfloat16 TFLOP/s that anybody has measured
    memory: float  # GB/s
    link: float | None = None  # GB/s in one direction, of NVLink or AMD's XGMI
    pcie: float = 31  # GB/s in one direction; the default is PCIe 4 x16
    network: float = 200  # GB/s of a node, as such cards are usually rented


# Sources, as in `table`, for the matmul rate and for the memory. Links and networks are from [M]'s network/README.md.
#   [T] here is github.com/zzc0721/torch-performance-test-data, database.md: the median of users' best square matmuls
#   [C] github.com/cli99/llm-analysis, llm_analysis/gpu_configs
_A100_80 = Speeds(271.2, 2039, 300)  # [M] [C]
_H100 = Speeds(794.5, 3350, 450, 63, 400)  # [M] [M]
_H100_PCIE = Speeds(495.9, 2000, None, 63, 400)  # [T] [M]
_H100_NVL = Speeds(None, 3900, None, 63, 400)  # [N]
_SPEEDS = {
    "v100 pcie": Speeds(None, 900, None, 16),  # [N]
    "v100": Speeds(None, 900, 150, 16),  # [N]
    "t4": Speeds(None, 320, None, 16),  # [N]
    "a10": Speeds(None, 600),  # [G]
    "a10g": Speeds(None, 600),  # as the A10
    "a30": Speeds(None, 933),  # [G]
    "a40": Speeds(None, 696),  # [G]
    "a100 pcie 40gb": Speeds(234.1, 1555),  # [T] [G]
    "a100 pcie": Speeds(252.9, 1935),  # [M] [G]
    "a100 40gb": Speeds(246.3, 1555, 300),  # [T] [C]
    "a100": _A100_80,
    "a800": _A100_80._replace(link=200),  # an A100 with two thirds of the links
    "l4": Speeds(70.9, 300),  # [T] [G]
    "l40": Speeds(None, 864),  # [G]
    "l40s": Speeds(269.1, 864),  # [T] [G]
    "h100 pcie": _H100_PCIE,
    "h100 hbm2e": _H100_PCIE,
    "h100 nvl": _H100_NVL,
    "h100": _H100,
    "h800 pcie": _H100_PCIE,
    "h800 nvl": _H100_NVL,
    "h800": _H100._replace(link=200),
    "h200 nvl": _H100_NVL._replace(memory=4800),  # the H200's memory
    "h200": Speeds(790.3, 4800, 450, 63, 400),  # [T] [M]
    "gh200": Speeds(828.6, 4000, 450, 63, 400),  # [M] [M]
    "b200": Speeds(1745, 8000, 900, 63, 400),  # [M] [M]
    "b300": Speeds(1769, 8000, 900, 63, 800),  # [M] [M]
    "gb200": Speeds(1822, 8000, 900, 63, 400),  # [M] [M]
    "3090": Speeds(76.6, 936),  # [T] [N] GeForce cards boost past the clock of their stated peak.
    "4090": Speeds(165.3, 1008),  # [T] [G]
    "5090": Speeds(238, 1792, None, 63),  # [T] [G]
    "a4000": Speeds(62.8, 448),  # [T] [G]
    "a5000": Speeds(None, 768),  # [G]
    "a6000": Speeds(123.3, 768),  # [T] [G]
    "5000 ada": Speeds(None, 576),  # [G]
    "6000 ada": Speeds(None, 960),  # [G]
    "mi300x": Speeds(668.4, 5300, 448, 63, 400),  # [M] [M]
    "mi325x": Speeds(784.9, 6000, 448, 63, 400),  # [M] [M]
    "mi355x": Speeds(1565, 8000, 448, 63, 400),  # [M] [M]; the links are taken to be the MI300X's
}


def speeds_of(name: str) -> Speeds | None:
    return look_up(_SPEEDS, name)
