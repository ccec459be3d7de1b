import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot
from torch import nn

from tests.support.models import loss_of, tiny_llama
from toolkit.errors import NonFiniteGradientError
from toolkit.params import gradient_report


def with_gradients(**gradients):
    model = nn.ParameterDict()
    for name, gradient in gradients.items():
        model[name] = torch.zeros(3) if gradient is None else torch.zeros(gradient.shape, dtype=gradient.dtype)
        model[name].grad = gradient
    return model


def test_it_agrees_with_torch_and_changes_nothing():
    model = tiny_llama(tie_word_embeddings=True)
    model.model.norm.requires_grad_(False)
    loss_of(model).backward()
    before = {name: p.grad.clone() for name, p in model.named_parameters() if p.requires_grad}
    report = gradient_report(model)
    assert [row.name for row in report.rows] == list(before)
    assert all(torch.equal(model.get_parameter(name).grad, gradient) for name, gradient in before.items())
    assert report.total_norm == pytest.approx(nn.utils.clip_grad_norm_(model.parameters(), 1).item(), rel=1e-5)
    report.raise_if_nonfinite()


SHAPES = st.sampled_from([(), (1,), (7,), (3, 5), (8192,), (90, 100), (700, 400)])
DTYPES = st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64])


@given(st.lists(st.tuples(SHAPES, DTYPES, st.booleans()), max_size=8))
def test_rows_equal_a_float64_loop(specs):
    generator = torch.Generator().manual_seed(0)
    gradients = [torch.randn(shape, generator=generator).to(dtype) for shape, dtype, _ in specs]
    gradients = [gradient.t() if flip else gradient for gradient, (*_, flip) in zip(gradients, specs, strict=True)]
    report = gradient_report(with_gradients(**{f"g{i}": gradient for i, gradient in enumerate(gradients)}))
    for row, gradient in zip(report.rows, gradients, strict=True):
        assert row.norm == pytest.approx(gradient.double().norm().item(), rel=1e-5)
        assert (row.min, row.max) == (gradient.min().item(), gradient.max().item())


def test_many_small_gradients_keep_their_own_rows():
    report = gradient_report(with_gradients(**{f"g{i}": torch.full((4096,), float(i)) for i in range(150)}))
    assert [row.norm for row in report.rows] == pytest.approx([64 * i for i in range(150)], rel=1e-5)


@pytest.mark.parametrize("size", [100, 640_000])
@pytest.mark.parametrize(
    ("dtype", "value"),
    [(torch.float16, 2.0**15), (torch.bfloat16, 2.0**120), (torch.float32, 2.0**120), (torch.float32, 2.0**-100)],
)
def test_finite_gradients_have_a_finite_and_right_norm(dtype, value, size):
    report = gradient_report(with_gradients(g=torch.full((size,), value, dtype=dtype)))
    assert report.total_norm / value == pytest.approx(math.sqrt(size))
    assert report.inf == report.zero == ()


def test_sparse_empty_and_complex_gradients():
    model = with_gradients(empty=torch.zeros(0, 3), complex=torch.tensor([3 - 4j]).conj())
    embedding = nn.Embedding(10, 4, sparse=True)
    embedding(torch.tensor([1, 1, 2])).sum().backward()  # uncoalesced: row 1 appears twice
    model["sparse"] = embedding.weight
    report = gradient_report(model)
    assert [(row.norm, row.min, row.max) for row in report.rows] == [
        (0, 0, 0),
        (5, 3, 4),
        (pytest.approx(20**0.5), 0, 2),
    ]
    assert report.missing == report.zero == ()


@pytest.fixture
def faulty():
    late_nan = torch.ones(300_000)
    late_nan[-1] = math.nan
    return gradient_report(
        with_gradients(fine=torch.ones(4), a=late_nan, b=torch.tensor([1, -math.inf]), c=None, d=torch.zeros(2))
    )


def test_faults_are_named(faulty):
    assert (faulty.nan, faulty.inf, faulty.missing, faulty.zero) == (("a",), ("b",), ("c",), ("d",))
    assert math.isnan(faulty.total_norm)
    assert str(faulty).splitlines()[:4] == ["NaN (1): a", "infinite (1): b", "missing (1): c", "all zero (1): d"]
    assert json.loads(json.dumps(faulty.to_dict(), allow_nan=False))["rows"][2]["min"] == "-inf"
    with pytest.raises(NonFiniteGradientError, match="2 of 5 gradients are not finite: NaN in a; infinity in b"):
        faulty.raise_if_nonfinite()


def test_the_plot_shows_norms_and_faults(faulty):
    figure = faulty.plot()
    figure.canvas.draw()
    lines = {line.get_label().strip(): line.get_xydata().tolist() for line in figure.axes[0].lines}
    pyplot.close(figure)
    assert lines == {"fine": [[0, 2]], "NaN": [[1, 1]], "infinite": [[2, 1]], "missing": [[3, 0]], "all zero": [[4, 0]]}


def test_a_model_without_parameters():
    report = gradient_report(nn.ReLU())
    assert str(report) == "total norm 0 over 0 trainable tensors"
    pyplot.close(report.plot())


def test_a_scaler_is_divided_out_once():
    model, scaler = tiny_llama(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters())
    scaler.scale(loss_of(model)).backward()
    early = gradient_report(model, scaler=scaler)
    scaler.unscale_(optimizer)
    late = gradient_report(model, scaler=scaler)
    assert early == late
    assert late.total_norm == pytest.approx(nn.utils.clip_grad_norm_(model.parameters(), 1).item(), rel=1e-5)


def test_a_scaler_that_has_unscaled_one_of_two_optimizers():
    model, scaler = tiny_llama(), torch.amp.GradScaler("cpu")
    optimizers = [torch.optim.SGD(part.parameters()) for part in (model.model, model.lm_head)]
    scaler.scale(loss_of(model)).backward()
    scaler.unscale_(optimizers[0])
    between = gradient_report(model, scaler=scaler)
    scaler.unscale_(optimizers[1])
    assert between == gradient_report(model)


def test_a_frozen_parameter_that_keeps_a_gradient_is_flagged():
    model = with_gradients(trained=torch.ones(4), stale=torch.zeros(2), clean=None)
    model["stale"].requires_grad = model["clean"].requires_grad = False
    report = gradient_report(model)
    assert (report.frozen, report.zero, report.missing, report.total_norm) == (("stale",), (), (), 2)
