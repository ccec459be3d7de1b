import copy
import functools
import math
import pickle
import random
import re
import warnings
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from transformers import BatchEncoding

from tests.params.test_gradients import DTYPES, SHAPES
from tests.params.test_nonfinite import SETUPS, Apply, bad_backward, bad_forward
from tests.support.models import loss_of, tiny_llama
from toolkit.errors import NonFiniteGradientError, TrainingWarning
from toolkit.params import GradientMonitor, freeze, gradient_report
from toolkit.params._health.history import Spikes
from toolkit.params._health.norms import NormReader

pytestmark = pytest.mark.filterwarnings("error::toolkit.errors.TrainingWarning")


def small():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.0), nn.Linear(4, 1))


def warnings_of(model, factors, *, scaler=None, clip_first=True, **settings):
    """The warnings of a run in which each step's loss is multiplied by its factor."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    monitor = GradientMonitor(model, scaler=scaler, **settings)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    with warnings.catch_warnings(record=True, action="always") as seen:
        for factor in factors:
            loss = model(torch.ones(4)).sum() * factor
            scaler.scale(loss).backward()
            if not clip_first:
                monitor.check(loss)
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            if clip_first:
                monitor.check(loss)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert all((warning.category, warning.filename) == (TrainingWarning, __file__) for warning in seen)
    return [str(warning.message) for warning in seen]


@pytest.mark.parametrize("setup", SETUPS)
def test_the_norm_is_the_one_before_clipping_and_without_the_scale(setup):
    prepare, run = SETUPS[setup]
    model, scaler = prepare(tiny_llama()), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters())
    with GradientMonitor(model, scaler=scaler) as monitor:
        for _ in range(2):
            scaler.scale(run(model)).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        assert monitor.check() == pytest.approx(norm.item(), rel=1e-4)
    assert not any(parameter._post_accumulate_grad_hooks for parameter in model.parameters())
    assert not any(module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("max_norm", [1e-2, 1e3])
@pytest.mark.parametrize("unscales", [False, True])
def test_max_norm_clips_as_torch_does_with_one_read(max_norm, unscales):
    def train(is_watched):
        model, scaler = tiny_llama(hidden_size=16, tie_word_embeddings=True), torch.amp.GradScaler("cpu")
        optimizer, norms = torch.optim.SGD(model.parameters(), 1.0), []
        monitor = GradientMonitor(model, scaler=scaler) if is_watched else None
        for _ in range(3):
            read.reset_mock()
            for _ in range(2):
                scaler.scale(loss_of(model)).backward()
            model.model.norm.weight.grad.data.mul_(50)  # as a hand-written all-reduce changes it
            if unscales or not is_watched:
                scaler.unscale_(optimizer)
            clip = monitor.check if is_watched else functools.partial(nn.utils.clip_grad_norm_, model.parameters())
            norms.append(float(clip(max_norm=max_norm)))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert read.call_count == is_watched
        return norms, model.state_dict()

    with mock.patch.object(NormReader, "read", autospec=True, side_effect=NormReader.read) as read:
        torch.testing.assert_close(train(is_watched=True), train(is_watched=False), rtol=1e-4, atol=1e-5)


def test_max_norm_spreads_no_nan():
    model = small()
    monitor = GradientMonitor(model)
    model(torch.ones(4)).backward()
    model[0].bias.grad.data[0] = math.nan
    with pytest.raises(NonFiniteGradientError, match=r"1 parameter was NaN or infinite before clipping: 0\.bias"):
        monitor.check(max_norm=1e-3)
    assert model[0].weight.grad.isfinite().all()
    with pytest.raises(ValueError, match="max_norm is 0"):
        monitor.check(max_norm=0)


def test_reentrant_checkpointing_measures_once():
    model = SETUPS["reentrant"][0](tiny_llama())
    freeze(model, "lm_head", "model.norm")  # so that the first gradient comes from an inner pass
    monitor = GradientMonitor(model)
    with mock.patch.object(NormReader, "read", autospec=True, side_effect=NormReader.read) as read:
        loss_of(model).backward()
    assert read.call_count == 1
    monitor.close()


def test_a_gradient_that_is_spoilt_through_data_is_seen():
    model = small()
    monitor = GradientMonitor(model)
    model(torch.ones(4)).backward()
    model[0].bias.grad.data.mul_(math.nan)
    with pytest.raises(NonFiniteGradientError, match=r"after reduction and clipping.*: 0\.bias"):
        monitor.check()


@given(st.lists(st.tuples(SHAPES, DTYPES, st.booleans()), min_size=1, max_size=8), st.sampled_from([1, 16]))
def test_each_norm_belongs_to_its_own_gradient(specs, copies):
    specs = specs * copies
    generator = torch.Generator().manual_seed(0)
    gradients = [torch.randn(shape, generator=generator).to(dtype) if has else None for shape, dtype, has in specs]
    present = [index for index, each in enumerate(gradients) if each is not None]
    indices, _, values = NormReader(gradients, present).read(gradients)
    norms = dict(zip(indices, values.tolist(), strict=True))
    expected = {index: each.double().norm().item() for index, each in enumerate(gradients) if each is not None}
    is_rounded = any(dtype is torch.bfloat16 for _, dtype, _ in specs)
    assert norms == pytest.approx(expected, rel=1e-3 if is_rounded else 1e-5)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-6), (torch.float16, 1e-6), (torch.bfloat16, 5e-4)])
@pytest.mark.parametrize("shape", [(2048, 1024), (256, 256, 3, 3)])
def test_large_gradients_lose_no_precision_and_do_not_overflow(shape, dtype, error):
    gradient = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 5000).to(dtype)
    (norm,) = NormReader([gradient], [0]).read([gradient]).values
    assert norm.item() == pytest.approx(gradient.double().norm().item(), rel=error)


def clipped_step(model, monitor, *losses):
    """The monitor's norm, and that of clipping."""
    model.zero_grad()
    for loss in losses or [lambda: loss_of(model)]:
        loss().backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
    return monitor.check(), pytest.approx(norm.item(), rel=1e-5)


@pytest.fixture
def settled():
    """A model, its optimizer, and a monitor that has watched it for a while."""
    model = tiny_llama(hidden_size=16, intermediate_size=16)
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.param_groups[0]["lr"] = None  # it never steps, which is then not judged
    with GradientMonitor(model, optimizer=optimizer, patience=100) as monitor, warnings.catch_warnings(action="ignore"):
        for _ in range(22):
            clipped_step(model, monitor)
        yield model, optimizer, monitor


def test_it_follows_a_late_change_of_the_part_that_trains(settled):
    model, _, monitor = settled
    model.requires_grad_(False)
    model.model.layers[1].mlp.requires_grad_(True)
    found, expected = clipped_step(model, monitor)
    assert found == expected


@pytest.mark.parametrize("after_a_usual_pass", [False, True])
def test_a_late_pass_over_one_parameter_counts(settled, after_a_usual_pass):
    model, _, monitor = settled
    usual, weight = [lambda: loss_of(model)] * after_a_usual_pass, model.model.layers[1].mlp.up_proj.weight
    found, expected = clipped_step(model, monitor, *usual, weight.sum)
    assert found == expected
    with pytest.raises(NonFiniteGradientError):
        clipped_step(model, monitor, *usual, lambda: weight[0, 0] * math.nan)


def norm_of(parameters):
    return math.hypot(*(parameter.grad.norm().item() for parameter in parameters if parameter.grad is not None))


COUNTED_EDITS = {
    "grown": lambda model, one: one.grad.mul_(1000),
    "replaced": lambda model, one: setattr(one, "grad", one.grad * 1000),
    "removed": lambda model, one: setattr(one, "grad", None),
    "repaired": lambda model, one: ((one * 0).sqrt().sum().backward(), one.grad.nan_to_num_()),
    "all repaired": lambda model, one: (
        (one * math.inf).sum().backward(),
        [each.grad.nan_to_num_(posinf=0) for each in model.parameters()],
    ),
}
CLIPPING_EDITS = {
    "shrunk": lambda model, one: one.grad.mul_(0.1),
    "masked": lambda model, one: one.grad[0].zero_(),
    "clipped alone": lambda model, one: nn.utils.clip_grad_norm_(one, 1e-3),
    "the rest clipped": lambda model, one: nn.utils.clip_grad_norm_(set(model.parameters()) - {one}, 1e-3),
    "clipped by value": lambda model, one: nn.utils.clip_grad_value_(model.parameters(), 1e-3),
}


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("scale", [None, 1024.0])
@pytest.mark.parametrize("edit", COUNTED_EDITS | CLIPPING_EDITS)
def test_an_edit_counts_unless_it_shrinks_a_gradient(edit, scale, clips):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(5)))
    scaler = torch.amp.GradScaler("cpu", init_scale=scale or 1, enabled=bool(scale))
    monitor = GradientMonitor(model, scaler=scaler)
    for one in model.parameters():
        model.zero_grad()
        scaler.scale(model(torch.randn(3, 4)).square().sum()).backward()
        unedited = norm_of(model.parameters())
        (COUNTED_EDITS | CLIPPING_EDITS)[edit](model, one)
        expected = norm_of(model.parameters()) if edit in COUNTED_EDITS else unedited
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 1e-4)
        assert monitor.check() == pytest.approx(expected / (scale or 1), rel=1e-4)


def test_an_edit_of_every_gradient_hides_no_growth_and_no_nan():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(5)))
    monitor = GradientMonitor(model)
    model(torch.ones(4)).sum().backward()
    for each in model.parameters():
        each.grad.mul_(1000)
    assert monitor.check() == pytest.approx(norm_of(model.parameters()), rel=1e-5)

    model(torch.ones(4)).sum().backward()
    model[2].weight.grad.data.zero_()
    for each in model.parameters():
        each.grad.div_(each.grad.norm())
    with pytest.raises(NonFiniteGradientError, match=r": 2\.weight"):
        monitor.check()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("max_norm", [1e-2, 1e6])
def test_clipping_costs_no_second_read(dtype, max_norm):
    model = tiny_llama().to(dtype)
    monitor = GradientMonitor(model)
    loss_of(model).backward()
    nn.utils.clip_grad_norm_(model.parameters(), max_norm)
    with mock.patch.object(NormReader, "read", autospec=True, side_effect=NormReader.read) as read:
        monitor.check()
    assert [len(call.args[0]._indices) for call in read.call_args_list] == [4]


@pytest.mark.parametrize("max_norm", [None, 1e3])
def test_each_optimizer_has_its_own_norm_whichever_is_unscaled(max_norm):
    model, scaler = small(), torch.amp.GradScaler("cpu", init_scale=1024)
    first, second = torch.optim.SGD(model[0].parameters()), torch.optim.SGD([model[2].weight])
    whole = GradientMonitor(model, scaler=scaler)
    own = GradientMonitor(model, scaler=scaler, optimizer=first, other_optimizers=[second])
    other = GradientMonitor(model, scaler=scaler, optimizer=second, other_optimizers=[first])
    second.add_param_group({"params": [model[2].bias]})
    scaler.scale(model(torch.ones(4))).backward()
    expected = [norm_of(part.parameters()) / 1024 for part in (model, model[0], model[2])]
    scaler.unscale_(first)
    assert [monitor.check(max_norm=max_norm) for monitor in (whole, own, other)] == pytest.approx(expected, rel=1e-5)


def test_max_norm_needs_no_hooks_and_may_be_dropped_again():
    model = small()
    monitor = GradientMonitor(model)
    for _ in range(3):
        model.append(nn.Linear(1, 1))(torch.ones(4)).backward()
        assert norm_of(model.parameters()) == pytest.approx(monitor.check(max_norm=1e-3), rel=1e-5)
        assert not any(parameter._post_accumulate_grad_hooks for parameter in model.parameters())
    monitor.check()
    found, expected = clipped_step(model, monitor, lambda: model(torch.ones(4)))
    assert found == expected


def test_it_follows_late_changes_to_the_model(settled):
    model, optimizer, monitor = settled
    mlp = model.model.layers[0].mlp
    mlp.act_fn = nn.Sequential(mlp.act_fn, nn.Linear(16, 16))
    optimizer.add_param_group({"params": mlp.act_fn.parameters()})
    for change in (lambda model: None, resize, nn.Module.double):
        change(model)
        found, expected = clipped_step(model, monitor)
        assert found == expected


@pytest.mark.filterwarnings("ignore:Using backward")
def test_gradients_with_a_graph_and_a_backward_pass_under_autocast():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(16))).half()
    with GradientMonitor(model) as monitor:
        loss = model(torch.ones(2).half()).sum()
        with torch.autocast("cpu", torch.bfloat16):
            loss.backward(create_graph=True)
            norm = monitor.check(loss)
    assert norm == pytest.approx(gradient_report(model).total_norm, rel=1e-5)


def test_a_lazy_model():
    model = nn.Sequential(nn.LazyLinear(3), nn.Linear(3, 1))
    with GradientMonitor(model) as monitor:
        found, expected = clipped_step(model, monitor, lambda: model(torch.ones(4)).sum())
    assert found == expected == math.hypot(*(norm for name, norm in monitor.to_log().items() if "/" in name))


def resize(model):
    model.resize_token_embeddings(300, mean_resizing=False)  # grows the embedding in place, and replaces the head


def add_a_layer(model):
    mlp = model.model.layers[0].mlp
    mlp.act_fn = nn.Sequential(mlp.act_fn, nn.Linear(128, 128))


@pytest.mark.parametrize("change", [resize, add_a_layer])
def test_it_follows_a_model_that_changes_in_part(change):
    model = tiny_llama()
    monitor = GradientMonitor(model)
    change(model)
    for _ in range(2):
        loss_of(model).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        assert monitor.check() == pytest.approx(norm.item(), rel=1e-5)
        model.zero_grad()


def test_steps_may_take_turns_at_training_different_parts():
    model = small()
    model[0].requires_grad_(False)
    monitor = GradientMonitor(model)
    assert not model[0].weight.requires_grad
    for trained in (2, 0, 2):
        model.requires_grad_(False)
        model[trained].requires_grad_(True)
        model(torch.ones(4)).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        assert monitor.check() == pytest.approx(norm.item(), rel=1e-5)
        model.zero_grad()


@pytest.mark.parametrize("kind", [dict, BatchEncoding])
def test_a_batch_that_the_step_empties_is_run_again_as_it_came(kind):
    model = nn.Sequential(Apply(lambda batch: batch.pop("x")), nn.Linear(1, 1), Apply(bad_forward))
    monitor = GradientMonitor(model)
    model(kind({"x": torch.ones(1)})).backward()
    with pytest.raises(NonFiniteGradientError) as error:
        monitor.check()
    assert error.value.module == "2"


def test_the_models_whole_output_is_no_loss():
    with pytest.raises(TypeError, match=r"loss is a dict; .* outputs\.loss"):
        GradientMonitor(small()).check({"loss": 1.0})


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize(("function", "loss"), [(bad_forward, "already NaN"), (bad_backward, "finite")])
def test_a_fault_is_traced_to_its_module_and_nothing_is_changed(setup, function, loss):
    prepare, run = SETUPS[setup]
    model = tiny_llama()
    model.model.layers[1].mlp.act_fn = Apply(function)
    model = prepare(model)
    monitor = GradientMonitor(model)
    run(model).backward()
    before = [torch.get_rng_state(), *[p.grad.clone() for p in model.parameters() if p.requires_grad]]
    with pytest.raises(NonFiniteGradientError, match=rf"at step 1, \S*act_fn \(Apply\).* The loss was {loss}") as error:
        monitor.check()
    assert error.value.module.endswith("model.layers.1.mlp.act_fn")
    after = [torch.get_rng_state(), *[p.grad for p in model.parameters() if p.requires_grad]]
    torch.testing.assert_close(after, before, rtol=0, atol=0, equal_nan=True)


def test_the_second_run_has_the_random_numbers_of_the_first_and_any_batch_of_the_step():
    model = nn.Sequential(nn.Linear(1, 1), Apply(lambda x: x / (torch.rand(()) > 0.01)))
    torch.manual_seed(0)
    while model(torch.ones(1)).isfinite():
        state = torch.get_rng_state()
    torch.set_rng_state(state)
    monitor = GradientMonitor(model)
    for _ in range(3):
        model(torch.ones(1)).backward()
    with pytest.raises(NonFiniteGradientError) as error:
        monitor.check()
    assert error.value.module == "1"


def test_weights_that_were_bad_already_are_not_called_intact():
    model = small()
    monitor = GradientMonitor(model)
    model[2].weight.data[0, 0] = math.nan
    model(torch.ones(4)).backward()
    with pytest.raises(NonFiniteGradientError, match=r"2.weight was bad already.* resume from a checkpoint$"):
        monitor.check()


def test_a_loss_outside_the_model_is_searched_only_if_remembered():
    model = small()
    monitor = GradientMonitor(model)

    def compute_loss(batch):
        return bad_backward(model(batch)).sum()

    compute_loss(torch.ones(4)).backward()
    with pytest.raises(NonFiniteGradientError, match=r"outside the model was left out.*monitor\.remember"):
        monitor.check()
    monitor.remember(compute_loss, torch.ones(4))
    compute_loss(torch.ones(4)).backward()
    with pytest.raises(NonFiniteGradientError, match=r"at step 2, .* lies in the loss function"):
        monitor.check()


@pytest.mark.parametrize("clip_first", [True, False])
@pytest.mark.parametrize(
    ("factor", "scaled", "cause"),
    [
        (math.nan, True, "scaler skips every step, .* The loss was already NaN"),
        (0.0, False, "every gradient is zero and the loss is zero.* masked"),
        (1e25, False, "norm overflows float32"),
    ],
)
def test_a_dead_run_gets_one_warning_with_its_cause(factor, scaled, cause, clip_first):
    scaler = torch.amp.GradScaler("cpu") if scaled else None
    factors = [factor] * 4 + [1] + [factor] * 15
    (message,) = warnings_of(small(), factors, scaler=scaler, clip_first=clip_first, patience=5)
    assert message.startswith("at step 10, the model has learnt nothing for 5 steps: ")
    assert re.search(cause, message)


def test_a_spike_names_its_step_and_its_parameters():
    model, factors = small(), iter([1] * 14 + [500] + [1] * 5)
    model[0].bias.register_hook(lambda gradient: gradient * next(factors))
    (message,) = warnings_of(model, [1] * 20)
    assert message.startswith("at step 15, the gradient norm before clipping was")
    assert message.endswith("Most of it is in 0.bias (100%)")


def test_the_threshold_and_no_flood():
    assert warnings_of(small(), [1] * 10 + [9]) == []
    assert len(warnings_of(small(), [1] * 10 + [9], spike=8)) == 1
    steps = [10, 23, 29, 46, 51, 77, 88, 97, 120, 131, 160, 167, 181]
    messages = warnings_of(small(), [50 if step in steps else 1 for step in range(1, 201)])
    assert 2 < len(messages) < 6
    assert any("more spike" in message for message in messages)


@pytest.mark.parametrize(("period", "phase"), [(16, 0), (16, 15), (5, 2), (40, 11)])
def test_a_spike_at_a_fixed_period_is_reported_once_at_most(period, phase):
    assert len(warnings_of(small(), [50 if step % period == phase else 1 for step in range(300)])) <= 1


@pytest.mark.parametrize("seed", range(10))
def test_a_huge_spike_is_reported_wherever_it_falls_among_harmless_ones(seed):
    generator = random.Random(seed)
    norms = [generator.lognormvariate(0, 0.8) * (30 if seed % 2 and step % 16 == 0 else 1) for step in range(100)]
    spikes = Spikes(10)
    for step, norm in enumerate(norms):
        if step >= 8:
            assert copy.deepcopy(spikes).add(1000, tensors=1), step
        spikes.add(norm, tensors=1)


@pytest.mark.parametrize("first", [3, 20, 1000])
def test_a_large_norm_in_the_first_step_excuses_no_spike_of_another_size(first):
    (message,) = warnings_of(small(), [first] + [1] * 30 + [100])
    assert message.startswith("at step 32")


def test_a_growing_loss_scale_is_no_spike():
    scaler = torch.amp.GradScaler("cpu", init_scale=1, growth_factor=64, growth_interval=10)
    assert warnings_of(small(), [1] * 30, scaler=scaler) == []


def test_200_healthy_steps_get_no_warning_and_end_in_the_same_weights():
    def train(watch):
        model = tiny_llama(hidden_size=16, intermediate_size=16, num_hidden_layers=1, attention_dropout=0.1)
        monitor = GradientMonitor(model) if watch else None
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 20))
        for _ in range(200):
            ids = (torch.randint(100, (4, 1)) + torch.arange(8)) % 100
            model(input_ids=ids, labels=ids).loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            if watch:
                monitor.check()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        return model.state_dict()

    torch.testing.assert_close(train(watch=True), train(watch=False), rtol=0, atol=0)


def test_an_optimizer_that_steps_in_the_backward_pass_is_not_a_dead_run():
    model = small()
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda parameter: setattr(parameter, "grad", None))
    assert warnings_of(model, [1] * 3, patience=2) == []


def test_it_follows_parameters_that_are_replaced_and_gradients_of_any_kind():
    model = nn.ModuleDict({"old": nn.Linear(1, 1)})
    monitor = GradientMonitor(model)
    model["old"] = nn.Embedding(4, 2, sparse=True)
    model["complex"] = nn.Linear(1, 1, dtype=torch.complex64)
    model["wide"] = nn.Linear(1, 1, dtype=torch.float64)
    for _ in range(2):
        (model.old(torch.tensor([1, 2])).sum() + model.complex.weight.abs() + model["wide"].bias).sum().backward()
        assert monitor.check() == pytest.approx(gradient_report(model).total_norm, rel=1e-5)
        model.zero_grad()


def test_a_watched_model_can_be_copied_and_pickled():
    model = small()
    monitor = GradientMonitor(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin(torch.full((4,), math.nan)).backward()
    model(torch.ones(4)).backward()
    assert math.isfinite(monitor.check())


def test_it_adds_no_graph_break_or_recompilation():
    model, graphs = tiny_llama(), []
    monitor = GradientMonitor(model)
    compiled = torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
    for _ in range(2):
        loss_of(compiled).backward()
        loss_of(compiled).backward()
        monitor.check()
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"spike": 1}, ValueError),
        ({"patience": 0}, ValueError),
        ({"scaler": 1024.0}, TypeError),
        ({"other_optimizers": [1]}, TypeError),
    ],
)
def test_bad_settings(settings, error):
    with pytest.raises(error, match=next(iter(settings))):
        GradientMonitor(small(), **settings)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_healthy_step_waits_for_the_device_once():
    model, scaler, batch = small().cuda(), torch.amp.GradScaler("cuda"), torch.ones(4, device="cuda")
    monitor = GradientMonitor(model, scaler=scaler)
    with warnings.catch_warnings(record=True, action="always") as seen:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            loss = model(batch).sum()
            scaler.scale(loss).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            monitor.check(loss)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in seen) == 1
