"""Modules that load a state dict in their own way. The oracle is torch's `load_state_dict`."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tests.checkpoints.test_load_weights import same
from toolkit.checkpoints import CheckpointManager, load_weights

pytestmark = pytest.mark.filterwarnings("ignore")


class Transposing(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *rest):
        state[f"{prefix}weight"] = state[f"{prefix}weight"].T
        super()._load_from_state_dict(state, prefix, *rest)


def with_hook():
    def rename(module, state, prefix, *_):
        state[f"{prefix}weight"] = 2 * state.pop(f"{prefix}kernel")

    (layer := nn.Linear(4, 4)).register_load_state_dict_pre_hook(rename)
    return layer


def qat():
    model = nn.Sequential(nn.Linear(4, 4))
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig()
    return torch.ao.quantization.prepare_qat(model)


def used(layer):
    layer(torch.randn(3, 4))
    return layer.state_dict()


CASES = {
    "qat": (qat, lambda: used(qat())),
    "lazy": (lambda: nn.LazyLinear(4), lambda: used(nn.Linear(4, 4))),
    "lazy buffers": (nn.LazyBatchNorm1d, lambda: used(nn.BatchNorm1d(4))),
    "square transposed": (lambda: Transposing(4, 4), lambda: used(nn.Linear(4, 4))),
    "transposed": (lambda: Transposing(2, 4, bias=False), lambda: used(nn.Linear(4, 2, bias=False))),
    "hook": (with_hook, lambda: {"kernel": torch.randn(4, 4), "bias": torch.randn(4)}),
    "old weight norm": (
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
        lambda: used(nn.utils.weight_norm(nn.Linear(4, 4))),
    ),
    "old batch norm": (
        lambda: nn.BatchNorm1d(4),
        lambda: {name: tensor for name, tensor in used(nn.BatchNorm1d(4)).items() if "num_batches" not in name},
    ),
}


@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel, checkpoint_wrapper])
@pytest.mark.parametrize("case", CASES)
def test_load_weights_does_as_torch(tmp_path, case, wrap):
    build, save = CASES[case]
    expected, model = (nn.Sequential(nn.Linear(4, 4), build()) for _ in range(2))
    expected[1].load_state_dict(own := save())
    state = expected[0].state_dict(prefix="0.") | {f"1.{name}": tensor for name, tensor in own.items()}
    torch.save({"net": state}, tmp_path / "last.pt")
    report = load_weights(wrap(model), tmp_path / "last.pt")
    same(model, expected)
    assert (len(report.loaded), report.ignored) == (len(model.state_dict()), ())


def test_what_the_loader_refuses_changes_nothing():
    model = nn.Sequential(nn.LazyLinear(4), nn.BatchNorm1d(4))
    with pytest.raises(ValueError, match="of another shape"):
        load_weights(model, nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(5)).state_dict())
    assert model[0].has_uninitialized_params()


@pytest.mark.parametrize(
    "wrap", [nn.Sequential, lambda layer: checkpoint_wrapper(nn.DataParallel(nn.Sequential(layer)))]
)
@pytest.mark.parametrize("case", ["qat", "lazy", "lazy buffers", "square transposed"])
def test_resume_does_as_torch(tmp_path, case, wrap):
    trained, expected, resumed = (CASES[case][0]() for _ in range(3))
    expected.load_state_dict(used(trained))
    CheckpointManager(tmp_path, model=nn.Sequential(trained)).save(1)
    assert CheckpointManager(tmp_path, model=wrap(resumed)).resume() == 1
    same(resumed, expected)
