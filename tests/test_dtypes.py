import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from toolkit.dtypes import convert_ndarray_dtype, dtype_byte_size, get_scale_by_dtype

TORCH_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype) and name != "bit"}


def torch_bits(array):
    return torch.from_numpy(array).bfloat16().view(torch.uint16).numpy()


def test_every_torch_dtype_by_object_and_by_name():
    assert {"float32", "bfloat16", "int8"} <= TORCH_DTYPES.keys()
    for name, dtype in TORCH_DTYPES.items():
        assert dtype_byte_size(dtype) == dtype_byte_size(name) == dtype_byte_size(str(dtype)) == dtype.itemsize, name


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        ("bf16", 2),
        ("FP32", 4),
        ("F8_E4M3", 1),
        ("fp8", 1),
        ("I64", 8),
        (np.float16, 2),
        (np.dtype(">i4"), 4),
        (bool, 1),
    ],
)
def test_other_spellings(dtype, size):
    assert dtype_byte_size(dtype) == size


@pytest.mark.parametrize("dtype", ["float17", "", "sixteen", None, 16])
def test_unknown_dtypes(dtype):
    with pytest.raises(ValueError, match="unknown dtype"):
        dtype_byte_size(dtype)


def test_every_bfloat16_widens_as_in_torch():
    bits = np.arange(2**16, dtype=np.uint16)
    expected = torch.from_numpy(bits).view(torch.bfloat16).float().numpy()
    np.testing.assert_array_equal(convert_ndarray_dtype(bits, torch.float32), expected)


@pytest.mark.parametrize("low_bits", [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
def test_every_float32_near_a_tie_rounds_as_in_torch(low_bits):
    values = (np.arange(2**16, dtype=np.uint32) << 16 | low_bits).view(np.float32)
    bits, nan = convert_ndarray_dtype(values, "bf16"), np.isnan(values)
    np.testing.assert_array_equal(bits[~nan], torch_bits(values)[~nan])
    assert np.isnan(convert_ndarray_dtype(bits, "float32")[nan]).all()


@given(
    arrays.arrays(
        st.sampled_from(["float64", "float16", "int32", "bool"]),
        arrays.array_shapes(min_dims=0, min_side=0),
        elements={"allow_nan": False},
    )
)
def test_any_array_becomes_bfloat16_as_in_torch(array):
    with warnings.catch_warnings(action="error"):
        bits = convert_ndarray_dtype(array.T, torch.bfloat16)
    np.testing.assert_array_equal(bits, torch_bits(array).T)
    assert isinstance(convert_ndarray_dtype(bits, "fp32"), np.ndarray)


def test_plain_casts_copy():
    array = np.array([1.5, 2.5], ">f4")
    assert convert_ndarray_dtype(array, "fp16").dtype == np.float16
    assert convert_ndarray_dtype(array, np.int8).tolist() == [1, 2]
    assert not np.shares_memory(convert_ndarray_dtype(array, "float32"), array)
    with pytest.raises(ValueError, match="numpy cannot hold"):
        convert_ndarray_dtype(array, torch.float8_e5m2)
    with pytest.raises(TypeError, match="expected a numpy array"):
        convert_ndarray_dtype(torch.ones(1), "fp16")


def test_mask_scales():
    assert [get_scale_by_dtype(d) for d in ("fp16", torch.bfloat16, np.float32, "double")] == [1e4, 1e6, 1e6, 1e6]
    for dtype in (torch.float16, torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz):
        assert torch.finfo(dtype).min <= get_scale_by_dtype(dtype, return_positive=False) <= -240
    with pytest.raises(ValueError, match="cannot hold an additive mask"):
        get_scale_by_dtype(torch.int32)


def test_the_default_dtype_is_read_at_the_call():
    torch.set_default_dtype(torch.float16)
    try:
        assert get_scale_by_dtype() == 1e4
    finally:
        torch.set_default_dtype(torch.float32)
    assert get_scale_by_dtype() == 1e6


@pytest.mark.parametrize("target", ["int32", "long", np.uint32, torch.int64, "uint16"], ids=str)
def test_token_ids_in_uint16_keep_their_values(target):
    ids = np.arange(2**16, dtype=np.uint16)
    assert convert_ndarray_dtype(ids, target).tolist() == list(range(2**16))


@pytest.mark.parametrize(
    ("value", "target"), [(128_255, "uint16"), (-100, "uint16"), (np.nan, "int64"), (2.0**63, "i64")]
)
def test_a_value_that_an_integer_type_cannot_hold(value, target):
    with pytest.raises(ValueError, match=r"the array holds .* goes from"):
        convert_ndarray_dtype(np.array([1, value]), target)
