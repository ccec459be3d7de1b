"""Loops of the user's own, beside the peak that torch's profiler sees when they really run."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.flops.counting import counted_by_torch
from tests.memory import real
from toolkit.flops import trace_flops
from toolkit.memory import estimate_memory, largest_batch

ON_CPU = {"device": "cpu", "precision": "32-true"}


class Gpt(nn.Module):
    """As nanoGPT: without targets, only the last position goes through the head."""

    def __init__(self):
        super().__init__()
        self.tokens, self.body, self.head = nn.Embedding(900, 16), nn.Linear(16, 16), nn.Linear(16, 900)

    def forward(self, ids, targets=None):
        states = self.body(self.tokens(ids))
        if targets is None:
            return self.head(states[:, -1]), None
        logits = self.head(states)
        return logits, functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def language_loss(model, ids):
    return model(ids, ids)[1]


def mlp(width=256):
    return nn.Sequential(nn.Linear(32, width), nn.GELU(), nn.Linear(width, 32))


def ids(rows=4):
    return torch.randint(900, (rows, 32))


def logged(model, batch):
    loss = model(batch).square().mean()
    history = [loss.item(), model[0].weight.norm().tolist()]
    return loss if not torch.isnan(loss) and history else None


def with_a_teacher():
    teacher = mlp(2048).requires_grad_(False)
    return mlp(), torch.ones(64, 32), lambda model, batch: functional.mse_loss(model(batch), teacher(batch))


def adversarial(models, batch):
    models["critic"](models["maker"](batch).detach()).mean().backward()
    return models["critic"](models["maker"](batch)).mean()


CASES = {
    "a loss inside the model": lambda: (Gpt(), ids(), language_loss),
    "values that are logged": lambda: (mlp(), torch.ones(512, 32), logged),
    "a teacher in a closure": with_a_teacher,
    "two backward passes": lambda: (nn.ModuleDict({"maker": mlp(), "critic": mlp()}), torch.ones(512, 32), adversarial),
}


def real_peak(make, make_optimizers=lambda weights: [torch.optim.AdamW(weights, fused=True)]):
    def work():
        model, batch, step = make()
        optimizers = make_optimizers(list(model.parameters()))
        for _ in range(2):
            step(model, batch).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    return real.profiled_peak(work)


@pytest.mark.parametrize("make", CASES.values(), ids=CASES)
def test_memory_and_flops_are_those_of_the_real_step(make):
    model, batch, step = make()
    estimate = estimate_memory(model, inputs=batch, step=step, **ON_CPU)
    assert estimate.peak == pytest.approx(real_peak(make), rel=0.01)
    assert trace_flops(model, inputs=batch, step=step).total == counted_by_torch(lambda: step(model, batch).backward())


@pytest.mark.parametrize("name", ["mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy_with_logits"])
def test_a_loss_kernels_scratch_memory(name):
    def make():
        return nn.Linear(1, 900), torch.rand(900, 900), lambda model, y: getattr(functional, name)(model(y[:, :1]), y)

    model, batch, step = make()
    assert estimate_memory(model, inputs=batch, step=step, **ON_CPU).peak == pytest.approx(real_peak(make), rel=0.01)


@pytest.mark.parametrize(
    "family", [{}, {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 40}]
)
def test_generation_inside_a_step(family):
    def make():
        config = real.SMALL_LLAMA | {
            "vocab_size": 50,
            "hidden_size": 32,
            "intermediate_size": 8,
            "num_hidden_layers": 8,
        }
        return real.make_model(config | family), torch.ones(64, 4).long().triu(-62), step

    def step(model, prompts):
        lengths = {"min_new_tokens": 60, "max_new_tokens": 60}
        answers = model.generate(prompts, attention_mask=prompts, use_cache=True, **lengths)[:1]
        return model(answers, labels=answers).loss

    model, batch, _ = make()
    estimate = estimate_memory(model, inputs=batch, step=step, **ON_CPU)
    assert (estimate.phase, estimate.peak) == ("generation", pytest.approx(real_peak(make), rel=0.1))


def test_a_list_of_optimizers():
    def optimizers(weights):
        return [torch.optim.Adamax(weights[::2]), torch.optim.SGD(weights[1::2], momentum=0.9)]

    def make():
        return mlp(4096), torch.ones(1, 32), logged

    model, batch, step = make()
    estimate = estimate_memory(model, inputs=batch, step=step, optimizer=optimizers, **ON_CPU)
    assert estimate.peak == pytest.approx(real_peak(make, optimizers), rel=0.01)


def test_a_step_may_run_its_own_backward_pass():
    def step(model, batch):
        loss = model(batch).mean()
        loss.backward()
        return loss

    model, batch = mlp(), torch.ones(64, 32)
    assert trace_flops(model, inputs=batch, step=step).total == counted_by_torch(lambda: step(model, batch))


def test_code_for_a_gpu_is_planned_without_one():
    def step(model, batch):
        with torch.autocast("cuda", torch.bfloat16):
            return model(batch.to("cuda") + torch.zeros(1, device="cuda:0").cuda()).mean()

    batch = torch.ones(4096, 32)
    own = estimate_memory(mlp(), inputs=batch, step=step, precision="32-true")
    assert own.peak == pytest.approx(estimate_memory(mlp(), inputs=batch, step=lambda m, x: m(x).mean()).peak, rel=0.1)


def test_a_model_that_takes_targets_is_given_them():
    by_length, by_step = (
        estimate_memory(Gpt(), 32, batch_size=4),
        estimate_memory(Gpt(), inputs=ids(), step=language_loss),
    )
    assert by_length.peak == pytest.approx(by_step.peak, rel=0.01)
    assert trace_flops(Gpt(), 32).per_token == 6 * (16 * 16 + 16 * 900)


def test_a_step_without_a_loss_is_never_planned_in_silence():
    assert "returned no loss" in str(estimate_memory(Gpt(), inputs=ids()))
    with pytest.warns(UserWarning, match="returned no loss"):
        largest_batch(Gpt(), inputs=ids(), device="cpu", capacity="1MiB")


@pytest.mark.parametrize("inputs", [ids, ids(2)], ids=["a function", "an example"])
def test_the_largest_batch_of_a_step(inputs):
    setup = {"step": language_loss, "capacity": "20MiB", **ON_CPU}
    size = largest_batch(Gpt(), inputs=inputs, **setup)
    assert [estimate_memory(Gpt(), inputs=ids(size + more), **setup).fits for more in (0, 1)] == [True, False]


@pytest.mark.parametrize("is_dear", [lambda: random.random() < 0.5, lambda: torch.rand(()) > 0.5])
def test_the_dearer_of_two_random_branches_is_planned(is_dear):
    def twice(model, batch):
        return model(model(batch)).mean()

    def step(model, batch):
        return twice(model, batch) if is_dear() else model(batch).mean()

    batch = torch.ones(512, 32)
    estimate = estimate_memory(mlp(), inputs=batch, step=step, **ON_CPU)
    assert estimate.peak == estimate_memory(mlp(), inputs=batch, step=twice, **ON_CPU).peak
    assert "random branches" in str(estimate)


def test_checkpointing_by_timms_and_diffusers_own_switches():
    timm, diffusers = pytest.importorskip("timm"), pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
    image = torch.ones(8, 3, 32, 32)
    for model, inputs, switch in [
        (timm.create_model("vit_tiny_patch16_224", img_size=32, depth=4), image, "set_grad_checkpointing"),
        (diffusers.UNet2DModel(**blocks), (image, torch.ones(8).long()), "enable_gradient_checkpointing"),
    ]:
        plain, planned = (estimate_memory(model, inputs=inputs, recompute=how, **ON_CPU) for how in (None, "full"))
        getattr(model, switch)()
        assert planned.activations == estimate_memory(model, inputs=inputs, **ON_CPU).activations < plain.activations


def test_a_timm_model_says_the_size_of_its_image():
    resnet = pytest.importorskip("timm").create_model("resnet18")
    assert round(trace_flops(resnet, training=False).macs / 1e9, 2) == 1.81


@pytest.mark.parametrize("length", [96, 101])
def test_mambas_scan_is_shortened_and_costs_the_same(length):
    mamba = {"model_type": "mamba", "architectures": ["MambaForCausalLM"], "vocab_size": 100, "hidden_size": 32}
    mamba |= {"num_hidden_layers": 2}
    truth = real.cpu_peak(mamba, seq_len=length, precision="32-true")
    assert estimate_memory(mamba, length, **ON_CPU).peak == pytest.approx(truth, rel=0.15)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"seq_len": 4, "step": language_loss}, ValueError, "pass it as inputs="),
        ({"inputs": ids(), "step": "loss"}, TypeError, "expected a function"),
        ({"inputs": ids(), "step": lambda model, batch: model(batch)[1]}, ValueError, "no parameter got a gradient"),
        ({"inputs": {"x": ids()}}, ValueError, r"wrap it: inputs=\(batch,\)"),
    ],
)
def test_bad_steps(arguments, error, message):
    with pytest.raises(error, match=message):
        estimate_memory(Gpt(), **arguments)


def squares(model, x):
    return model(x).square().mean()


def test_the_largest_batch_of_a_model_that_needs_two_examples():
    model, setup = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)), {"device": "cpu", "capacity": 2**24}
    setup |= {"inputs": lambda size: torch.empty(size, 64), "step": squares}
    size = largest_batch(model, **setup)
    assert [estimate_memory(model, batch_size=size + more, **setup).fits for more in (0, 1)] == [True, False]


def test_a_batch_that_stops_growing_ends_the_search():
    rows = torch.ones(100, 64)
    with pytest.raises(ValueError, match="stops growing"):
        largest_batch(nn.Linear(64, 64), inputs=lambda size: rows[:size], step=squares, device="cpu", capacity=2**24)


def test_mixup_is_traced_and_draws_no_random_number_of_the_users():
    def step(model, x):
        share = torch.distributions.Beta(1.0, 1.0).sample()
        return squares(model, share * x) * share.item()

    model, x = nn.Linear(64, 64), torch.ones(32, 64)
    state = torch.get_rng_state()
    assert estimate_memory(model, inputs=x, step=step, device="cpu").gradients == 4 * 65 * 64
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("as_lengths", [list, torch.tensor])
@pytest.mark.parametrize("shape", [(8, 30), (240,)])
def test_a_ctc_loss_keeps_its_alignments(as_lengths, shape):
    def step(model, x):
        targets, lengths = torch.ones(shape, dtype=torch.long), (as_lengths([128] * 8), as_lengths([30] * 8))
        return functional.ctc_loss(model(x).log_softmax(-1), targets, *lengths)

    estimate = estimate_memory(nn.Linear(4, 4), inputs=torch.ones(128, 8, 4), step=step, device="cpu")
    assert estimate.activations == pytest.approx(4 * 8 * 128 * 61, rel=0.3)
