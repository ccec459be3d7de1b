"""Reading values into memory, on one thread and on several, beside the tensors that were saved."""

import os

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from toolkit.errors import CorruptFileError
from toolkit.hub import open_checkpoint
from toolkit.hub._formats import values

SAVERS = {"a.safetensors": safetensors.torch.save_file, "a.pt": torch.save}


@pytest.fixture(params=[1, 3], ids="{} threads".format)
def threads(request, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: request.param)
    monkeypatch.setattr(values, "_LEAST_BYTES_PER_THREAD", 16)


@pytest.mark.parametrize("name", SAVERS)
def test_each_way_to_read_gives_the_saved_values(tmp_path, threads, name):
    torch.manual_seed(0)
    saved = {str(shape): torch.randn(shape).bfloat16() for shape in [(), (0, 3), (7, 11), (1100, 2000)]}
    if name == "a.pt":
        saved |= {"transposed": torch.randn(9, 5).T, "a slice": torch.arange(99)[40:]}
    SAVERS[name](saved, tmp_path / name)
    checkpoint = open_checkpoint(tmp_path / name)
    for key, tensor in saved.items():
        assert torch.equal(checkpoint[key], tensor)
        assert all(map(torch.equal, checkpoint.pieces(key, 10**6), tensor.flatten().split(10**6)))
        for dtype in (tensor.dtype, torch.float16):
            checkpoint.read_into(key, destination := torch.empty(tensor.shape, dtype=dtype))
            assert torch.equal(destination, tensor.to(dtype))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_chunk_of_a_distributed_checkpoint_is_no_file_of_its_own(tmp_path, threads):
    dcp.save({"w": (weight := torch.randn(9, 9))}, checkpoint_id=tmp_path)
    assert torch.equal(open_checkpoint(tmp_path)["w"], weight)


def test_autograd_sees_a_write_and_a_misfit_is_refused(tmp_path):
    torch.save({"w": torch.ones(2, 3)}, tmp_path / "a.pt")
    checkpoint, weight = open_checkpoint(tmp_path / "a.pt"), torch.zeros(2, 3, requires_grad=True)
    loss = weight.square().sum()
    checkpoint.read_into("w", weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    for misfit in (torch.zeros(3, 2), torch.zeros(3, 2).T):
        with pytest.raises(ValueError, match=r"contiguous tensor of shape \[2, 3\]"):
            checkpoint.read_into("w", misfit)


def test_a_file_that_is_cut_during_the_read(tmp_path, threads):
    (path := tmp_path / "values").write_bytes(bytes(400))
    with path.open("rb") as file:
        os.truncate(path, 399)
        with pytest.raises(CorruptFileError, match="ends inside a tensor"):
            values.fill_tensor(torch.empty(100), file, "values")
