"""The monitor takes its norms from the loop's clipping. The truth is the same run without it, read in float64."""

import gc
import math
import random
import threading
import weakref
from unittest import mock

import pytest
import torch
from accelerate import Accelerator
from torch import nn

from tests.support.versions import needs_torch
from toolkit.errors import NonFiniteGradientError, TrainingWarning
from toolkit.params import GradientMonitor
from toolkit.params._health.norms import NormReader

pytestmark = pytest.mark.filterwarnings("ignore::toolkit.errors.TrainingWarning")

TORCH_FUNCTIONS = nn.utils.get_total_norm, nn.utils.clip_grad._get_total_norm


@pytest.fixture(autouse=True, scope="module")
def without_the_monitors_of_other_tests():
    gc.collect()


def is_torch_untouched():
    return (nn.utils.get_total_norm, nn.utils.clip_grad._get_total_norm) == TORCH_FUNCTIONS


def true_norm(parameters):
    return math.hypot(*(each.grad.double().norm().item() for each in parameters if each.grad is not None))


def clip(parameters, max_norm=0.01, **settings):
    return nn.utils.clip_grad_norm_(parameters, max_norm, **settings)


class Run:
    def __init__(self, *, is_watched=True, dtype=torch.float32, scale=None):
        torch.manual_seed(0)
        self.model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(5))).to(dtype)
        self.optimizer = torch.optim.SGD(list(self.model.parameters())[::-1], 0.1)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=scale or 1, enabled=bool(scale))
        self.monitor = GradientMonitor(self.model, scaler=self.scaler, optimizer=self.optimizer) if is_watched else None

    @property
    def parameters(self):
        return list(self.model.parameters())

    def backward(self, layers=None, factor=1):
        outputs = self.model[:layers](torch.randn(3, 6).to(self.parameters[0]))
        self.scaler.scale(outputs.square().sum() * factor).backward()

    def step(self, before=lambda run: None, clipping=lambda run: clip(run.parameters), *, layers=None):
        """The monitor's norm, and the true one."""
        before(self)
        self.backward(layers)
        expected = true_norm(self.parameters) / self.scaler.get_scale()
        self.scaler.unscale_(self.optimizer)
        clipping(self)
        found = self.monitor and self.monitor.check()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return found, expected

    def settle(self):
        for _ in range(3):
            self.step()
        return self


def add_a_layer(run):
    run.model.append(nn.Linear(6, 6).to(run.parameters[0]))


BEFORE = [
    Run.backward,
    add_a_layer,
    lambda run: (run.backward(), clip(run.parameters)),  # each batch is clipped
    lambda run: (run.backward(factor=math.nan), clip(run.parameters), run.model.zero_grad()),  # the loop skips a step
    lambda run: (run.backward(), run.model.zero_grad(set_to_none=False)),
    lambda run: run.model[0].requires_grad_(not run.model[0].weight.requires_grad),
    lambda run: nn.utils.get_total_norm(run.parameters),
]
CLIPPING = [
    lambda run: None,
    lambda run: clip(run.parameters[::-1]),
    lambda run: clip(run.parameters, norm_type="inf"),
    lambda run: clip(run.parameters, foreach=False),
    lambda run: clip(run.parameters, error_if_nonfinite=True),
    lambda run: clip(run.parameters * 2),
    lambda run: (clip(run.parameters), clip(run.parameters, math.inf)),
    lambda run: (clip(run.parameters[:4]), clip(run.parameters[4:])),
    lambda run: (clip(run.parameters), nn.utils.clip_grad_value_(run.parameters, 1e-4)),
    lambda run: (nn.utils.get_total_norm([run.model[1].weight.grad]), clip(run.parameters)),
    lambda run: Accelerator(cpu=True).clip_grad_norm_(run.parameters, 0.01),
]


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, None), (torch.float32, 64.0), (torch.bfloat16, None)])
@pytest.mark.parametrize("seed", range(30))
def test_any_loop_gets_the_true_norms_and_trains_to_the_same_bits(seed, dtype, scale):
    def train(is_watched):
        run, choices, norms = Run(is_watched=is_watched, dtype=dtype, scale=scale), random.Random(seed), []
        for _ in range(20):
            before = [choices.choice(BEFORE)] if choices.random() < 0.3 else []
            clipping = {"clipping": choices.choice(CLIPPING)} if choices.random() < 0.15 else {}
            norms.append(run.step(*before, **clipping, layers=choices.choice([3, None, None, None])))
        if is_watched:
            run.monitor.close()
        return run.model.state_dict(), *zip(*norms, strict=True)

    (weights, found, expected), (unwatched, _, _) = train(True), train(False)
    assert found == pytest.approx(expected, rel=1e-5 if dtype is torch.float32 else 4e-3)
    torch.testing.assert_close(weights, unwatched, rtol=0, atol=0)
    assert is_torch_untouched()


@pytest.mark.parametrize("scale", [None, 64.0])
@pytest.mark.parametrize(
    "clipping",
    [
        lambda run: clip(run.parameters),
        CLIPPING[-1],
        lambda run: Accelerator().clip_grad_norm_(run.parameters, math.inf),
    ],
)
def test_a_usual_loop_needs_no_hooks_and_no_read_but_the_sample(clipping, scale):
    run = Run(scale=scale)
    with run.monitor, mock.patch.object(NormReader, "read", autospec=True, side_effect=NormReader.read) as read:
        for _ in range(3):
            read.reset_mock()
            run.step(clipping=clipping)
        assert [len(call.args[0]._indices) for call in read.call_args_list] == [4]
        assert not any(parameter._post_accumulate_grad_hooks for parameter in run.parameters)
        groups = [norm for name, norm in run.monitor.to_log().items() if name.startswith("grad_norm/")]
        assert math.hypot(*groups) == pytest.approx(run.monitor.to_log()["grad_norm_before_clipping"])


def test_it_shares_though_most_gradients_start_at_zero():
    run = Run()
    run.model[-1].weight.data.zero_()  # as in an adapter
    with run.settle().monitor:
        assert not any(parameter._post_accumulate_grad_hooks for parameter in run.parameters)


def test_a_loop_that_edits_before_it_clips_keeps_the_norm_before_the_edit():
    run = Run()
    for _ in range(4):
        found, expected = run.step(
            clipping=lambda run: (nn.utils.clip_grad_value_(run.parameters, 9), clip(run.parameters))
        )
        assert found == pytest.approx(expected, rel=1e-5)
    assert is_torch_untouched()


def test_a_guard_that_first_acts_late_hides_only_that_step():
    def guard_and_clip(run):
        for parameter in run.parameters:
            if parameter.grad.norm() > 100:
                parameter.grad.mul_(1e-4)
        clip(run.parameters)

    run = Run().settle()
    with run.monitor:
        for _ in range(2):
            found, expected = run.step(lambda run: (run.model[0].bias * 1e3).sum().backward(), guard_and_clip)
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("parts", [1, 2])
def test_gradients_that_the_loop_assigns_itself(parts):
    run = Run()
    with run.monitor:
        for _ in range(4):
            gradients = torch.autograd.grad(run.model(torch.randn(3, 6)).square().sum(), run.parameters)
            for parameter, gradient in zip(run.parameters, gradients, strict=True):
                parameter.grad = gradient.clone()
            expected = true_norm(run.parameters)
            for part in range(parts):
                clip(run.parameters[part::parts])
            assert run.monitor.check() == pytest.approx(expected, rel=1e-5)


def test_one_step_whose_norm_overflows_is_a_spike():
    run = Run()
    with run.monitor:
        for _ in range(9):
            run.step()
        with pytest.warns(TrainingWarning, match=r"at step 10, .*overflows float32.*0\.bias"):
            run.step(lambda run: (run.model[0].bias * 1e22).sum().backward())


def test_a_nan_is_traced_to_its_parameter_though_clipping_has_spread_it():
    run = Run().settle()
    with run.monitor, pytest.raises(NonFiniteGradientError, match=r"1 parameter .* before clipping: 2\.bias"):
        run.step(lambda run: (run.model[2].bias * math.nan).sum().backward())


def test_a_new_parameter_that_the_loop_does_not_clip_counts():
    run = Run().settle()
    clipped = run.parameters
    add_a_layer(run)
    run.optimizer.add_param_group({"params": run.model[-1].parameters()})
    with run.monitor:
        found, expected = run.step(clipping=lambda run: clip(clipped))
    assert found == pytest.approx(expected, rel=1e-5)


def test_monitors_may_overlap_and_be_dropped():
    first, second = Run().settle(), Run().settle()
    for run in first, second, first:
        found, expected = run.step()
        assert found == pytest.approx(expected, rel=1e-5)
    first.monitor.close()
    found, expected = second.step()
    assert found == pytest.approx(expected, rel=1e-5)
    second.monitor = None
    gc.collect()
    assert is_torch_untouched()


def test_a_monitor_that_is_never_closed_keeps_no_model_alive():
    run = Run()
    run.backward()
    weight, run = weakref.ref(run.parameters[0]), None
    gc.collect()
    assert weight() is None
    assert is_torch_untouched()


def test_a_loop_that_moves_to_another_thread():
    run, norms = Run().settle(), []
    with run.monitor:
        thread = threading.Thread(target=lambda: norms.extend(run.step()))
        thread.start()
        thread.join()
    assert norms[0] == pytest.approx(norms[1], rel=1e-5)


@needs_torch("2.7", "clipping in one compiled graph")
@pytest.mark.parametrize("from_step", [0, 4])
def test_compiled_clipping_stays_one_graph(from_step):
    """If it starts late, the gradients are read too late in that one step."""
    torch.compiler.reset()
    run, graphs = Run(), []
    compiled = torch.compile(clip, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with run.monitor:
        for _ in range(from_step):
            run.step()
        steps = [run.step(clipping=lambda run: compiled(run.parameters)) for _ in range(4)]
    found, expected = zip(*steps[bool(from_step) :], strict=True)
    assert found == pytest.approx(expected, rel=1e-5)
    assert len(graphs) == 1 + bool(from_step)


@pytest.mark.parametrize("dead_steps", range(4))
@pytest.mark.parametrize("assigns_gradients", [False, True])
def test_clipping_after_the_check_is_not_taken_for_the_next_steps(dead_steps, assigns_gradients):
    run = Run()
    for step in range(10):
        factor = (step >= dead_steps) * 0.7**step
        if assigns_gradients:
            for parameter in run.parameters:
                parameter.grad = torch.ones_like(parameter) * factor
        else:
            run.backward(factor=factor)
        assert run.monitor.check() == pytest.approx(true_norm(run.parameters), rel=1e-5)
        clip(run.parameters)
        run.optimizer.zero_grad()
    run.monitor.close()
