"""Runs that are half dead or stalled get one warning with the cause, and healthy ones none."""

import copy
import itertools
import math
import warnings

import pytest
import torch
from torch import nn

from tests.support.models import loss_of, tiny_llama
from toolkit.errors import NonFiniteGradientError, TrainingWarning
from toolkit.params import GradientMonitor, find_nonfinite


def llama(**sizes):
    return tiny_llama(**{"hidden_size": 16, "intermediate_size": 16} | sizes)


def warnings_of(model, optimizer, *, steps=30, loss=loss_of, after_step=lambda step: None):
    with (
        warnings.catch_warnings(record=True, action="always") as seen,
        GradientMonitor(model, optimizer=optimizer) as monitor,
    ):
        for step in range(steps):
            model.zero_grad()
            loss(model).backward()
            monitor.check()
            optimizer.step()
            after_step(step)
    return [str(warning.message) for warning in seen if warning.category is TrainingWarning]


def test_a_stray_detach():
    model = llama()
    model.model.layers[1].register_forward_pre_hook(lambda _, args: (args[0].detach(), *args[1:]))
    (message,) = warnings_of(model, torch.optim.AdamW(model.parameters()))
    assert message.startswith("at step 20, no gradient reaches 10 of 21 trainable tensors")
    assert "model.embed_tokens.weight" in message


@pytest.mark.parametrize(
    ("dtype", "make_optimizer", "cause"),
    [
        (torch.float32, lambda m: torch.optim.AdamW(m.parameters(), 0), "learning rate has been 0 for 20 steps"),
        (
            torch.float32,
            lambda m: torch.optim.AdamW(copy.deepcopy(m).parameters()),
            "21 tensors that the model does not",
        ),
        (torch.float32, lambda m: torch.optim.AdamW(m.model.parameters()), "lacks 1 of 21 trainable tensors"),
        (torch.bfloat16, lambda m: torch.optim.AdamW(m.parameters(), 1e-6), "bfloat16 weights that have a gradient"),
    ],
)
def test_weights_that_do_not_move(dtype, make_optimizer, cause):
    model = llama().to(dtype)
    (message,) = warnings_of(model, make_optimizer(model))
    assert cause in message


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("by_hand", [False, True])
def test_warm_up_and_the_end_of_a_schedule_are_healthy(dtype, by_hand):
    def factor(step):
        return min(step / 25, 1 - step / 60) ** 3

    model = llama().to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), 0 if by_hand else 1e-2)
    scheduler = None if by_hand else torch.optim.lr_scheduler.LambdaLR(optimizer, factor)

    def after_step(step):
        optimizer.param_groups[0].update(lr=1e-2 * factor(step + 1)) if by_hand else scheduler.step()

    assert warnings_of(model, optimizer, steps=60, after_step=after_step) == []


@pytest.mark.parametrize(("dtype", "rate"), [(torch.bfloat16, 2e-5), (torch.bfloat16, 2e-3), (torch.float32, 2e-5)])
def test_one_half_of_lora_may_be_stuck_while_the_other_moves(dtype, rate):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(llama(intermediate_size=32), peft.LoraConfig(target_modules=["up_proj"])).to(dtype)
    halves = [weight for name, weight in model.named_parameters() if "lora_A" in name]
    before = nn.utils.parameters_to_vector(halves).detach()
    messages = warnings_of(model, torch.optim.AdamW(model.parameters(), rate))
    is_stuck = (nn.utils.parameters_to_vector(halves) == before).float().mean() > 0.9
    assert is_stuck == ((dtype, rate) == (torch.bfloat16, 2e-5))
    assert ["rounded away" in message for message in messages] == [True] * is_stuck


def test_master_weights_and_a_second_optimizer_are_healthy():
    model = llama().bfloat16()
    masters = [nn.Parameter(weight.detach().float()) for weight in model.model.parameters()]
    optimizer, for_head = torch.optim.AdamW(masters), torch.optim.AdamW(model.lm_head.parameters())

    def before_step(*_):
        for master, weight in zip(masters, model.model.parameters(), strict=True):
            master.grad = weight.grad.float()

    def after_step(_):
        for_head.step()
        for master, weight in zip(masters, model.model.parameters(), strict=True):
            weight.data.copy_(master)

    optimizer.register_step_pre_hook(before_step)
    assert warnings_of(model, optimizer, after_step=after_step) == []


@pytest.mark.parametrize("layers", [2, 12])
def test_the_figures_to_chart(layers):
    model = llama(num_hidden_layers=layers)
    optimizer, weights = (
        torch.optim.AdamW(model.parameters()),
        [layer.mlp.up_proj.weight for layer in model.model.layers],
    )
    with GradientMonitor(model, optimizer=optimizer) as monitor:
        assert monitor.to_log() == {}
        history = []
        for _ in range(3):
            history.append(torch.stack(weights).detach())
            optimizer.zero_grad()
            loss_of(model).backward()
            own_norm = torch.stack([weight.grad for weight in weights]).norm()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
            monitor.check()
            optimizer.step()
    log, group = monitor.to_log(), "model.layers.N.mlp.up_proj.weight"
    assert len(log) == 1 + 2 * 12
    assert (log["grad_norm_before_clipping"], log[f"grad_norm/{group}"]) == pytest.approx(
        (norm.item(), own_norm.item()), rel=1e-4
    )
    assert log[f"update_ratio/{group}"] == pytest.approx(
        float((history[2] - history[1]).norm() / history[1].norm()), rel=0.15
    )


def test_there_are_few_keys_whatever_the_names():
    model = nn.Sequential()
    for index in range(40):
        model.add_module(f"part{chr(65 + index)}", nn.Linear(2, 2))
    with GradientMonitor(model) as monitor:
        model(torch.ones(2)).sum().backward()
        monitor.check()
    assert len(monitor.to_log()) == 17


@pytest.mark.parametrize("clips", [False, True])
def test_one_element_that_turns_to_nan_after_the_backward_pass_stops_the_run(clips):
    model = llama(num_hidden_layers=6)
    with GradientMonitor(model) as monitor:
        loss_of(model).backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        model.lm_head.weight.grad[-1, -1] = math.nan
        with pytest.raises(NonFiniteGradientError, match=r"lm_head\.weight"):
            monitor.check()


def test_a_monitor_that_was_never_asked_says_so():
    model = nn.Linear(2, 1)
    with pytest.warns(TrainingWarning, match="20 backward passes and no step"), GradientMonitor(model):  # noqa: PT031
        for _ in range(20):
            model(torch.ones(2)).backward()


def test_a_bad_weight_that_the_parent_uses_itself_is_named():
    class FusedHead(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(2, 2), nn.Linear(2, 2)

        def forward(self, x):
            return self.body(x) @ self.head.weight

    model = FusedHead()
    model.head.weight.data[0, 0] = math.nan
    with (
        pytest.raises(FloatingPointError, match=r"the weight head\.weight was bad already") as error,
        find_nonfinite(model),
    ):
        model(torch.ones(2))
    assert error.value.module == "head"


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))


def regression(model):
    x = torch.randn(8, 16)
    return (model(x) - x[:, :4]).square().mean()


@pytest.mark.parametrize("when", [3, 15, 70])
@pytest.mark.parametrize("is_added", [False, True])
def test_a_layer_that_is_unfrozen_later(when, is_added):
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = torch.optim.AdamW(model[2].parameters())

    def after_step(step):
        model[0].requires_grad_(step >= when)
        if step == when and is_added:
            optimizer.add_param_group({"params": model[0].parameters()})

    messages = warnings_of(model, optimizer, steps=150, loss=regression, after_step=after_step)
    assert ["lacks 2 of 4 trainable tensors" in message for message in messages] == [True] * (not is_added)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda model, optimizer: optimizer.param_groups[0].update(lr=0), "rate is 0 for 2 of 4 trainable tensors"),
        (lambda model, optimizer: setattr(optimizer, "step", lambda: None), "Call optimizer.step()"),
        (lambda model, optimizer: optimizer.register_step_pre_hook(lambda *_: model.zero_grad()), "zero_grad() only"),
        (lambda model, optimizer: optimizer.register_step_pre_hook(lambda *_: model.zero_grad(False)), "zero_grad()"),
        (lambda model, optimizer: [group.update(lr=1e-13) for group in optimizer.param_groups], "Raise the rate"),
        (lambda model, optimizer: nn.init.constant_(model[0].bias, -100), "dead ReLUs"),
    ],
)
def test_each_stall_is_given_its_own_cause(fault, cause):
    model = mlp()
    optimizer = torch.optim.AdamW([{"params": model[0].parameters()}, {"params": model[2].parameters()}])
    fault(model, optimizer)
    (message,) = warnings_of(model, optimizer, steps=60, loss=regression)
    assert cause in message


def test_a_schedule_of_epochs_that_is_stepped_for_each_batch():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    (message,) = warnings_of(model, optimizer, steps=60, loss=regression, after_step=lambda _: scheduler.step())
    assert "next to 0 for 20 steps" in message


@pytest.mark.parametrize("rate", [0, 1e-3])
def test_a_layer_that_starts_at_zero_is_not_taken_for_dead(rate):
    model = mlp()
    nn.init.zeros_(model[2].weight)
    messages = warnings_of(model, torch.optim.AdamW(model.parameters(), rate), loss=regression)
    assert ["learning rate has been 0" in message for message in messages] == [True] * (not rate)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
@pytest.mark.parametrize("seed", range(4))
def test_the_update_ratio_of_a_large_vocabulary(kind, seed):
    torch.manual_seed(seed)
    model = nn.ModuleDict({"embed": nn.Embedding(20_000, 16), "head": nn.Linear(16, 20_000, bias=False)})
    optimizer, history = kind(model.parameters(), 0.01), []
    frequencies = (1 / torch.arange(1.0, 20_001) ** (seed % 2))[torch.randperm(20_000)]  # even, or by Zipf's law
    with GradientMonitor(model, optimizer=optimizer) as monitor:
        for _ in range(3):
            history.append(copy.deepcopy(model.state_dict()))
            ids = torch.multinomial(frequencies, 65, replacement=True)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model.head(model.embed(ids[:-1])), ids[1:]).backward()
            monitor.check()
            optimizer.step()
    for name, before in history[1].items():
        ratio = float((history[2][name] - before).norm() / before.norm())
        assert 1 / 1.5 < monitor.to_log()[f"update_ratio/{name}"] / ratio < 1.5


@pytest.mark.parametrize(("fault", "cause"), [("new head", "lacks 2 of 4"), ("no step", "Call optimizer.step()")])
def test_a_long_warm_up_hides_no_fault_that_is_not_the_rate(fault, cause):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 1000)
    if fault == "new head":
        model[2] = nn.Linear(64, 4)
    else:
        optimizer.step = lambda: None
    (message,) = warnings_of(model, optimizer, loss=regression, after_step=lambda _: scheduler.step())
    assert cause in message


def test_unfreezing_is_no_spike():
    model = nn.Sequential(nn.Linear(16, 4), nn.LayerNorm(4))
    model[0].weight.data /= 100
    model[0].bias.data /= 100
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    model[0].requires_grad_(False)
    assert (
        warnings_of(model, optimizer, loss=regression, after_step=lambda step: model[0].requires_grad_(step > 12)) == []
    )


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_the_update_ratio_of_a_group_of_norms_and_matrices(kind):
    torch.manual_seed(0)
    widths = itertools.pairwise([16, 32, 64, 128, 256, 256, 4])
    model = nn.Sequential(*(layer for sizes in widths for layer in (nn.LayerNorm(sizes[0]), nn.Linear(*sizes))))
    optimizer, history = kind(model.parameters(), 1e-3), []
    with GradientMonitor(model, optimizer=optimizer) as monitor:
        for _ in range(3):
            history.append(torch.cat([layer.weight.detach().flatten() for layer in model]))
            optimizer.zero_grad()
            regression(model).backward()
            monitor.check()
            optimizer.step()
    ratio = float((history[2] - history[1]).norm() / history[1].norm())
    assert 1 / 2 < monitor.to_log()["update_ratio/N.weight"] / ratio < 2


@pytest.mark.parametrize("name", ["SGD", "Adafactor", "Muon", "RMSprop"])
def test_rounding_is_judged_for_each_of_torchs_optimizers(name):
    if not hasattr(torch.optim, name):
        pytest.skip(f"this torch has no {name}")
    model = nn.Linear(64, 64, bias=False).bfloat16()
    optimizer = getattr(torch.optim, name)(model.parameters(), 1e-6)
    (message,) = warnings_of(model, optimizer, loss=lambda m: m(torch.randn(8, 64).bfloat16()).square().mean())
    assert "rounded away" in message


def test_a_bias_that_cancels_out_of_a_ranking_loss_is_healthy():
    def ranking(model):
        return -nn.functional.logsigmoid(model(torch.randn(32, 8) + 1) - model(torch.randn(32, 8))).mean()

    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 1))
    assert warnings_of(model, torch.optim.AdamW(model.parameters()), loss=ranking) == []
    assert not model[2].bias.grad.any()


@pytest.mark.parametrize("rows", [50, 600, 100_000])
class TestSparseEmbeddings:
    @pytest.fixture
    def model(self, rows):
        torch.manual_seed(rows)
        return nn.Sequential(nn.Embedding(rows, 16, sparse=True), nn.Linear(16, 1))

    def loss(self, model):
        return (model(torch.randint(len(model[0].weight), (64,))) - 1).square().mean()

    def test_a_table_that_the_optimizer_lacks(self, model):
        (message,) = warnings_of(model, torch.optim.Adam(model[1].parameters()), loss=self.loss)
        assert "lacks 1 of 3" in message

    def test_a_table_that_is_never_stepped(self, model):
        optimizer = torch.optim.SGD(model[0].parameters(), 0.1)
        optimizer.step = lambda: None
        model[1].requires_grad_(False)
        (message,) = warnings_of(model, optimizer, loss=self.loss)
        assert "Call optimizer.step()" in message

    @pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.SparseAdam, torch.optim.Adagrad])
    def test_a_table_that_learns(self, model, kind):
        model[1].requires_grad_(False)
        optimizer, history = kind(model[0].parameters(), 0.1), []
        with GradientMonitor(model, optimizer=optimizer) as monitor:
            for _ in range(3):
                history.append(model[0].weight.detach().clone())
                optimizer.zero_grad()
                self.loss(model).backward()
                monitor.check()
                optimizer.step()
        ratio = float((history[2] - history[1]).norm() / history[1].norm())
        assert 1 / 1.5 < monitor.to_log()["update_ratio/N.weight"] / ratio < 1.5
        assert warnings_of(model, optimizer, loss=self.loss) == []


@pytest.mark.parametrize("start", [5, 9, 50])
def test_a_backbone_that_is_unfrozen_at_a_rate_that_bfloat16_rounds_away(start):
    torch.manual_seed(0)
    body, head = nn.Linear(32, 64).bfloat16().requires_grad_(False), nn.Linear(64, 2)
    optimizer = torch.optim.AdamW([{"params": body.parameters(), "lr": 1e-6}, {"params": head.parameters()}])
    (message,) = warnings_of(
        nn.ModuleList([body, head]),
        optimizer,
        steps=120,
        loss=lambda _: (head(body(torch.randn(8, 32).bfloat16()).float()) - torch.randn(8, 2)).square().mean(),
        after_step=lambda step: body.requires_grad_(step >= start),
    )
    assert "bfloat16 weights that have a gradient" in message


@pytest.mark.parametrize("last", [5, 50])
def test_an_optimizer_that_is_no_longer_stepped(last):
    model = llama()
    optimizer = torch.optim.AdamW(model.parameters())

    def stop(step):
        if step == last:
            optimizer.step = lambda: None

    (message,) = warnings_of(model, optimizer, steps=120, after_step=stop)
    assert "Call optimizer.step()" in message
