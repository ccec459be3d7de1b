"""Device peaks and `mfu`."""

from unittest import mock

import numpy as np
import pytest
import torch

from toolkit._devices import capacity_of, card_named, find_device
from toolkit._devices.table import CARDS
from toolkit.errors import UnknownDeviceError
from toolkit.flops import mfu, peak_flops

# Names as drivers, JAX and people write them.
TERAFLOPS = {
    "NVIDIA A10": 125,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA A100 80GB PCIe": 312,
    "a100": 312,
    "NVIDIA L4": 121,
    "NVIDIA L40": 181,
    "NVIDIA L40S": 362,
    "NVIDIA H100 80GB HBM3": 989,
    "H100-SXM5-80GB": 989,
    "H100SXM": 989,
    "NVIDIA H100 PCIe": 756,
    "h100_pcie": 756,
    "H100PCIe": 756,
    "NVIDIA H100 NVL": 835,
    "NVIDIA H200": 989,
    "NVIDIA H200 NVL": 835,
    "NVIDIA H20": 148,
    "NVIDIA B200": 2250,
    "NVIDIA GB200": 2500,
    "NVIDIA GeForce RTX 3090": 71,
    "RTX4090": 165.2,
    "NVIDIA GeForce RTX 3060": 25.4,
    "NVIDIA GeForce RTX 3060 Ti": 32.4,
    "rtx3090ti": 80,
    "NVIDIA GeForce RTX 4070": 58.2,
    "NVIDIA GeForce RTX 4070 SUPER": 71,
    "NVIDIA GeForce RTX 4070 Ti": 80,
    "NVIDIA GeForce RTX 4070 Ti SUPER": 88,
    "4070TiSuper": 88,
    "NVIDIA GeForce RTX 5080": 113,
    "NVIDIA RTX A4500": 94.6,
    "NVIDIA H100 80GB HBM2e": 756,
    "NVIDIA RTX A6000": 154.8,
    "AMD Instinct MI250X/MI250": 191.5,
    "AMD Instinct MI300X": 1307.4,
    "NVIDIA A10G": 70,
    "NVIDIA A30": 165,
    "NVIDIA A40": 149.7,
    "NVIDIA A800-SXM4-80GB": 312,
    "NVIDIA H800": 989,
    "NVIDIA H800 PCIe": 756,
    "NVIDIA L20": 119.5,
    "NVIDIA H20-3e": 148,
    "NVIDIA GH200 480GB": 989,
    "NVIDIA B300 SXM6 AC": 2250,
    "NVIDIA GB300": 2500,
    "NVIDIA GeForce RTX 5090": 209.5,
    "NVIDIA RTX 6000 Ada Generation": 364,
    "NVIDIA RTX PRO 6000 Blackwell Workstation Edition": 503.8,
    "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition": 438.9,
    "NVIDIA RTX PRO 6000 Blackwell Server Edition": 500,
    "AMD Instinct MI325X": 1307.4,
    "AMD Instinct MI350X": 2300,
    "AMD Instinct MI355X": 2500,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "v5litepod-8": 197,
    "TPU v5": 459,
    "TPUv5p": 459,
    "TPU v6 lite": 918,
    "TPU v6e": 918,
}


@pytest.mark.parametrize("name", TERAFLOPS)
def test_bfloat16(name):
    assert peak_flops(name) == float(f"{TERAFLOPS[name]}e12")


@pytest.mark.parametrize(
    ("name", "dtype", "expected"),
    [
        ("Tesla V100-SXM2-32GB", "float16", 125e12),
        ("Tesla V100-PCIE-16GB", torch.float16, 112e12),
        ("Tesla T4", "fp16", 65e12),
        ("Tesla T4", "F16", 65e12),
        ("Tesla T4", np.float16, 65e12),
        ("A100", "BF16", 312e12),
        ("H100", "F8_E4M3", 1979e12),
        ("H100", "fp8", 1979e12),
        ("A100", "TF32", 156e12),
        ("A100", torch.float32, 19.5e12),
        ("H100", torch.float8_e4m3fn, 1979e12),
    ],
)
def test_other_dtypes(name, dtype, expected):
    assert peak_flops(name, dtype) == expected


@pytest.mark.parametrize(
    "name",
    [
        *("NVIDIA A1000", "NVIDIA T400", "NVIDIA RTX 2000 Ada Generation", "Quadro RTX 6000", "mps", "meta", ""),
        *("NVIDIA A10-4Q", "NVIDIA L40S-24C", "NVIDIA H100-1-10C", "NVIDIA RTX6000-Ada-8Q", "RTX 5090 D", "xla:0"),
        *("NVIDIA GeForce RTX 4090 Ti", "NVIDIA GeForce RTX 4090 Laptop GPU", "NVIDIA GeForce RTX 4090 D"),
        *("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "GRID A100-4C", "Intel(R) Xeon(R) CPU E5-2690 v4", "cuda:99"),
    ],
)
def test_an_unknown_device_is_not_taken_for_a_similar_one(name):
    with pytest.raises(UnknownDeviceError, match="pass peak="):
        peak_flops(name, "float16")


@pytest.mark.parametrize(("name", "dtype", "message"), [("V100", "bfloat16", "only float16"), ("A100", "int4", "int4")])
def test_a_dtype_without_a_figure(name, dtype, message):
    with pytest.raises(UnknownDeviceError, match=f"{message}.*pass peak="):
        peak_flops(name, dtype)


@pytest.mark.parametrize(
    ("name", "mebibytes"),
    [
        ("NVIDIA A100-SXM4-40GB", 40960),
        ("NVIDIA A100 80GB PCIe", 81920),
        ("a100 80 GiB", 81920),
        ("A100-40G", 40960),
        ("Tesla V100-SXM2-16GB", 16384),
        ("NVIDIA H100 80GB HBM3", 81559),
        ("NVIDIA H100 NVL", 95830),
        ("NVIDIA H20-3e", 143771),
        ("NVIDIA GH200 480GB", 97871),
        ("NVIDIA GH200 144G HBM3e", 141 * 1024),
        ("L40S 48GB", 46068),
        ("RTX 4090", 24564),
        ("RTX 3060", 12288),
        ("RTX 3060 8GB", 8192),
        ("RTX 3060 Ti 8GB", 8192),
        ("RTX 4060 Ti 16 GB", 16384),
    ],
)
def test_memory(name, mebibytes):
    assert 300 < mebibytes - capacity_of(name) / 2**20 < 800  # the driver's own


@pytest.mark.parametrize(("name", "gibibytes"), [("T4", 14.56), ("L4", 22.03), ("A100 80GB", 79.25), ("4090", 23.64)])
def test_memory_is_what_torch_reports(name, gibibytes):
    assert round(capacity_of(name) / 2**30, 2) == gibibytes


@pytest.mark.parametrize(
    "name",
    ["A100", "V100", "RTX 4090 48GB", "RTX 4060 Ti", "3080 20G", "RTX 4090 Max-Q", "NVIDIA A10-4Q", "NVIDIA Z1", "cpu"],
)
def test_memory_is_not_guessed(name):
    assert capacity_of(name) is None


def test_every_device_with_a_peak_has_its_memory():
    assert [name for name in TERAFLOPS if capacity_of(name) is None] == ["a100"]


def test_measured_matmuls_bear_out_the_peaks():
    """A peak that assumed sparsity or float16 accumulation would be twice too high."""
    shares = {key: card.best_matmul / card.peaks.bfloat16 for key, card in CARDS.items() if card.best_matmul}
    assert all(0.5 < share < 1.15 for share in shares.values()), shares
    assert all(share > 0.9 for key, share in shares.items() if key[0].isdigit()), shares


def test_no_row_is_hidden_by_an_earlier_one():
    assert [key for key, card in CARDS.items() if card_named(key) is not card] == []


def test_a_card_of_several_sizes_asks_for_one():
    with pytest.raises(ValueError, match="add 8GB or 16GB to its name"):
        find_device("RTX 4060 Ti", None)


@pytest.mark.parametrize("name", ["2x RTX 3090", "8 x H100", "H100 x8", "4090*4"])
def test_a_count_in_the_name_is_not_dropped(name):
    with pytest.raises(ValueError, match="their number as devices="):
        find_device(name, None)


def test_a_torch_device_is_looked_up_by_its_name():
    names = {None: "NVIDIA L4", 0: "NVIDIA L4", 1: "NVIDIA L40S"}
    with mock.patch.multiple(torch.cuda, is_available=lambda: True, device_count=lambda: 2, get_device_name=names.get):
        peaks = [peak_flops(device) for device in (None, "cuda", 1, torch.device("cuda", 1))]
    assert peaks == [121e12, 121e12, 362e12, 362e12]


def test_a_cpu_is_measured_once_and_draws_no_random_numbers():
    state = torch.get_rng_state()
    rate = peak_flops("cpu", "float32")
    assert 1e8 < rate < 1e14
    assert peak_flops(torch.device("cpu"), torch.float32) == rate
    assert torch.equal(torch.get_rng_state(), state)


def test_mfu_is_a_fraction():
    assert mfu(6e9, 26000, 312e12) == mfu(np.float32(6e9), torch.tensor(26000), 312 * 10**12) == 0.5
    assert mfu(6e9, 0, 312e12) == 0


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((6e9, 1, 0), ValueError, "peak is 0"),
        ((6e9, 1, None), TypeError, "peak is None"),
        ((6e9, -1, 1), ValueError, "tokens_per_second is -1"),
        ((float("nan"), 1, 1), ValueError, "flops_per_token is nan"),
    ],
)
def test_bad_arguments_to_mfu(arguments, error, message):
    with pytest.raises(error, match=message):
        mfu(*arguments)
