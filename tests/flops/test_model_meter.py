"""`ThroughputMeter.for_model` in plain loops. Each step takes one second of a clock that the tests control."""

import contextlib
import copy
import functools
import gc
import io
import random
import weakref
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.flops.counting import counted_by_torch, expected, flops, is_torch_untouched, text, training
from tests.flops.random_configs import draw
from tests.flops.reference import TINY_LLAMA, build
from tests.support.models import tiny_llama
from toolkit.errors import TrainingWarning
from toolkit.flops import ThroughputMeter, estimate_flops, peak_flops, trace_flops
from toolkit.flops._watching.peak import peak_of
from toolkit.flops._watching.step import Account

pytestmark = pytest.mark.filterwarnings("error::toolkit.errors.TrainingWarning")


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_text_of_any_shape(run, attention):
    model = build(TINY_LLAMA, attention=attention)
    shapes = [(2, 7), (1, 1), (3, 40)]
    rates = run(model, *(training(model, text(*shape)) for shape in shapes))
    assert [flops(rate) for rate in rates] == [expected([length] * rows) for rows, length in shapes]
    assert [rate.tokens_per_second for rate in rates] == [14, 1, 120]


def test_real_and_trained_tokens(run):
    model, ids = build(TINY_LLAMA), text(2, 10)
    mask = torch.arange(10) < torch.tensor([[10], [6]])
    labels = ids.masked_fill(~mask | (torch.arange(10) < 4), -100)
    rates = run(model, training(model, input_ids=ids, attention_mask=mask, labels=labels), training(model, ids))
    assert str(rates[0]).startswith("20 tokens/s, 16 real, 8 trained, ")
    assert (rates[1].real_tokens_per_second, rates[1].trained_tokens_per_second) == (20, None)


def positions_of(lengths):
    return torch.cat([torch.arange(length) for length in lengths])[None]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_packed_rows_of_one_length_with_accumulation(run, attention):
    model = build(TINY_LLAMA, attention=attention)

    def step():
        for lengths in ([20, 1, 6], [27], [13, 14]):
            training(model, input_ids=text(1, 27), position_ids=positions_of(lengths), use_cache=False)()

    # These kernels work on every pair of positions, and mask those of different documents afterwards.
    assert flops(run(model, step)) == (expected([20, 1, 6, 27, 13, 14])[0], expected([27] * 3)[1])


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_counts_for_hfu_alone(run, reentrant):
    model = build(TINY_LLAMA, attention="sdpa").train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    step = training(model, text(1, 23))
    model_flops, every = flops(run(model, step))
    assert model_flops == expected(23)[0]
    assert model_flops < every == pytest.approx(counted_by_torch(step), rel=1e-3)


def test_generation_and_another_model_count_for_hfu_alone(run):
    model, reference, ids = build(TINY_LLAMA), build(TINY_LLAMA), text(2, 9)

    def step():
        model.generate(ids, max_new_tokens=5, min_new_tokens=5, pad_token_id=0)
        with torch.inference_mode():
            reference(ids)
        training(model, ids)()

    rates = run(model, step)
    assert flops(rates) == (expected([9, 9])[0], pytest.approx(counted_by_torch(step), rel=1e-3))
    assert rates.tokens_per_second == 18


class RecomputingHead(torch.autograd.Function):
    """Keeps no logits, as chunked losses do."""

    @staticmethod
    def forward(ctx, hidden, weight):
        ctx.save_for_backward(hidden, weight)
        return (hidden @ weight.T).logsumexp(-1)

    @staticmethod
    def backward(ctx, gradient):
        hidden, weight = ctx.saved_tensors
        logits_gradient = (hidden @ weight.T).softmax(-1) * gradient[:, None]
        return logits_gradient @ weight, logits_gradient.T @ hidden if ctx.needs_input_grad[1] else None


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_loss_outside_the_model_that_recomputes_square_logits(run, is_frozen):
    model, weight = nn.Linear(8, 8), nn.Parameter(torch.ones(8, 8), requires_grad=not is_frozen)

    def step():
        with torch.no_grad():
            RecomputingHead.apply(model(torch.ones(8, 8)), weight)
        RecomputingHead.apply(model(torch.ones(8, 8)), weight).sum().backward()

    product, needed = 2 * 8**3, 4 if is_frozen else 5
    assert flops(run(model, step)) == (needed * product, (needed + 3) * product)


def test_a_gradient_penalty_is_no_recomputation(run):
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))

    def step():
        points = torch.ones(3, 4, requires_grad=True)
        (slope,) = torch.autograd.grad(model(points).sum(), points, create_graph=True)
        slope.square().sum().backward()

    assert flops(run(model, step)) == (counted_by_torch(step),) * 2


def test_a_list_of_images_is_one_example_each(run):
    class Detector(nn.Conv2d):
        def forward(self, images):
            return sum(nn.Conv2d.forward(self, image).sum() for image in images)

    model = Detector(3, 4, 3)
    rates = run(model, training(model, [torch.ones(3, 5, 5), torch.ones(3, 6, 7)]))
    assert (rates.tokens_per_second, rates.flops_per_second) == (2, 2 * 2 * (3 * 3 + 4 * 5) * 4 * 27)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.LSTM(6, 5, 2, bidirectional=True), (7, 3, 6)),
        (nn.GRU(6, 5), (7, 3, 6)),
        (nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2), (2, 4, 5, 5)),
        (nn.Conv3d(2, 3, 2), (2, 2, 4, 4, 4)),
        (nn.TransformerEncoderLayer(8, 2, 16, dropout=0), (5, 3, 8)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_layers_cost_what_a_trace_says(run, layer, shape):
    inputs = torch.ones(shape, requires_grad=True)
    # A trace leaves out the gradient of a recurrent layer's first state, which a fused kernel computes all the same.
    assert flops(run(layer, training(layer, inputs)))[0] == pytest.approx(trace_flops(layer, inputs=inputs).total, 0.02)


def test_a_lazy_model_is_counted(run):
    model = nn.Sequential(nn.LazyConv1d(4, 1), nn.LazyBatchNorm1d(), nn.LazyLinear(5))
    step = training(model, torch.ones(3, 2, 6))
    assert flops(run(model, step)) == (counted_by_torch(step),) * 2


def test_a_scripted_model_is_counted_as_it_was_before_scripting(run):
    model = torch.jit.script(nn.Linear(4, 4))
    rates = run(model, training(model, torch.ones(3, 4)))
    assert (rates.tokens_per_second, flops(rates)) == (3, (2 * 2 * 3 * 4 * 4,) * 2)


def test_mambas_gradients_are_outer_products_that_count(run):
    model = transformers.MambaForCausalLM(transformers.MambaConfig(vocab_size=100, hidden_size=8, num_hidden_layers=1))
    step = training(model.train(), text(2, 6))
    # torch's own counter ignores the groups of a convolution in the gradient of its weight, which a trace does not.
    assert flops(run(model, step))[0] == trace_flops(model, inputs=text(2, 6)).total


def test_a_4_bit_model_costs_what_its_frozen_original_does(run):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    model = nn.Sequential(nn.Linear(8, 64), bitsandbytes.nn.Linear4bit(64, 64, bias=False, quant_type="nf4")).to("cpu")
    assert flops(run(model, training(model, torch.ones(5, 8)))) == (5 * 2 * 2 * (8 * 64 + 64 * 64),) * 2


class FlashLikeAttention(torch.autograd.Function):
    """Does its work where torch cannot see it, as a kernel from another package does."""

    @staticmethod
    def forward(ctx, query, key, value):
        ctx.shapes = query.shape, key.shape, value.shape
        return torch.from_numpy(query.detach().numpy() * 2)

    @staticmethod
    def backward(ctx, gradient):
        return tuple(map(torch.ones, ctx.shapes))


@pytest.mark.parametrize("tells_edges", [False, True])
@pytest.mark.parametrize("recompute", [None, "full"])
def test_attention_from_another_package_is_counted_by_its_shapes(run, tells_edges, recompute):
    def foreign(module, query, key, value, *args, **kwargs):
        return FlashLikeAttention.apply(query, key, value).transpose(1, 2), None

    functions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    transformers.AttentionInterface.register("foreign", foreign)
    model = build(TINY_LLAMA, attention="foreign").train()
    if recompute:
        model.gradient_checkpointing_enable({"use_reentrant": True})
    edges = {"cu_seq_lens_q": torch.tensor([0, 20, 27], dtype=torch.int32)} if tells_edges else {}
    step = training(model, input_ids=text(1, 27), position_ids=positions_of([20, 7]), **edges)
    assert flops(run(model, step)) == expected([20, 7], recompute=recompute)
    assert functions["foreign"] is foreign


def test_a_kernel_that_cannot_be_counted_leaves_only_the_tokens(run):
    model = nn.Linear(4, 4)
    model.register_forward_hook(lambda module, inputs, output: FlashLikeAttention.apply(output, output, output))
    with pytest.warns(TrainingWarning, match="left out.*FlashLikeAttention.*estimate_flops") as caught:
        rates = run(model, training(model, torch.ones(3, 4)))
    assert rates.to_log() == {"tokens_per_second": 3}
    assert [warning.filename for warning in caught] == [run.__code__.co_filename]


@pytest.mark.parametrize(
    ("part", "left"),
    [
        ("_costs.counter.MatmulCounter.on_operator", {"tokens_per_second": 3, "waiting": 0}),
        ("flops._watching.batches.Batches.add_batch", {"waiting": 0}),
        ("flops._watching.step.Step.result", {}),
    ],
)
def test_a_fault_in_counting_ends_no_run(run, part, left):
    model = nn.Linear(4, 4)
    fault = mock.patch(f"toolkit.{part}", side_effect=KeyError("odd"))
    with fault, pytest.warns(TrainingWarning, match="odd"):
        assert run(model, training(model, torch.ones(3, 4))).to_log() == left


def test_the_models_own_errors_pass_unchanged(run):
    model = nn.Linear(4, 4)

    def step():
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"), torch.no_grad():
            model(torch.ones(3, 5))
        training(model, torch.ones(3, 4))()

    assert flops(run(model, step)) == (2 * 2 * 3 * 4 * 4,) * 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_model_has_no_break_and_is_compiled_once(run, dynamic):
    torch.compiler.reset()
    model = nn.Sequential(nn.Embedding(100, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh())
    forward = torch.compile(
        lambda ids: checkpoint(model[1:], model(ids), use_reentrant=False),
        backend="aot_eager",
        fullgraph=True,
        dynamic=dynamic,
    )

    def step():
        for _ in range(10):
            training(forward, text(3, 5))()

    with torch._dynamo.config.patch(error_on_recompile=True):
        rates = run(model, step)
    product = 10 * 2 * 15 * 8 * 8
    assert flops(rates) == (12 * product, 14 * product)
    assert rates.tokens_per_second == 150


def test_the_peak_is_that_of_the_precision_that_ran(run):
    model = nn.Linear(4, 4)

    def step():
        with torch.autocast("cpu", torch.bfloat16):
            training(model, torch.ones(3, 4))()

    rates = run(model, step, peak=None)
    assert rates.mfu == rates.flops_per_second / peak_flops("cpu", "bfloat16")


def test_work_in_a_pause_is_left_out(run):
    model = build(TINY_LLAMA)

    def step(meter):
        training(model, text(1, 5))()
        with meter.pause():
            with meter.pause():
                assert is_torch_untouched()
            training(model, text(1, 50))()

    step.takes_meter = True
    rates = run(model, step)
    assert (rates.tokens_per_second, flops(rates)) == (5, expected(5))


def labelled_steps(model, number):
    """Steps whose cost depends on their shape and on their labels, and those costs."""
    rng = random.Random(0)
    steps, costs = [], []
    for _ in range(number):
        ids = text(rng.randint(1, 4), rng.randint(20, 24))
        labels = ids.masked_fill(torch.rand(ids.shape) < 0.5, -100)
        steps.append(training(model, input_ids=ids, labels=labels))
        costs.append(ids.numel() * 6 * 8 * 8 * len(model.layers) + int((labels != -100).sum()) * 6 * 8 * 100)
    return steps, costs


class ScoresLabelled(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(100, 8), nn.Linear(8, 100)
        self.layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(12)))

    def forward(self, input_ids, labels):
        return self.head(self.layers(self.embedding(input_ids))[labels != -100])


def test_short_steps_are_mostly_forecast_and_exactly(run, forecast):
    model = ScoresLabelled()
    steps, costs = labelled_steps(model, 100)
    untouched = []
    model.register_forward_hook(lambda *_: untouched.append(is_torch_untouched()))
    logged = [rates.flops_per_second for rates in run(model, *steps)]
    assert all(figure in (cost, None) for figure, cost in zip(logged, costs, strict=True))
    assert logged.count(None) <= 1
    assert sum(untouched) > 40


def test_freezing_a_layer_ends_the_forecast(run, forecast):
    model = ScoresLabelled()
    steps, _ = labelled_steps(model, 30)
    freeze = functools.partial(model.layers.requires_grad_, False)
    rates = run(model, *steps, lambda: (freeze(), steps[0]()), steps[1], steps[2])
    assert [rate.flops_per_second for rate in rates[-2:]] == [counted_by_torch(step) for step in steps[1:3]]


def test_no_step_is_logged_at_its_old_cost_once_layers_are_skipped(run, forecast):
    model = ScoresLabelled()
    (step,), (whole,) = labelled_steps(model, 1)

    def shorten():
        del model.layers[3:]
        step()

    logged = [rates.flops_per_second for rates in run(model, *[step] * 22, shorten, *[step] * 8)]
    assert set(logged[:22]) == {whole}
    assert set(logged[22:]) - {None, whole} == {logged[-1]} == {counted_by_torch(step)}
    assert whole not in logged[23:]


def test_an_unrelated_model_that_trains_too_counts_for_hfu_alone(run):
    model, other = nn.Linear(8, 8), nn.Linear(8, 80)
    own, others = training(model, torch.ones(4, 8)), training(other, torch.ones(4, 8))
    assert flops(run(model, lambda: (own(), others()))) == (counted_by_torch(own), 11 * counted_by_torch(own))


@pytest.mark.parametrize(
    "transform", [torch.vmap, lambda f: torch.vmap(torch.func.grad(lambda x: f(x).square().sum()))]
)
def test_function_transforms_count_once(run, transform):
    model = nn.Linear(8, 8)

    def step():
        transform(model)(torch.ones(3, 4, 8)).sum().backward()

    assert flops(run(model, step))[1] == counted_by_torch(step)


def test_higher_order_operators_run_under_a_meter():
    class Doubling(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: 2 * x)
        setup_context = staticmethod(lambda *_: None)

    model, x = nn.Linear(8, 8), torch.ones(3, 8)
    with ThroughputMeter.for_model(model, peak=1e15):
        model(x).sum().backward()
        assert torch.vmap(Doubling.apply)(x).equal(2 * x)
        assert torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)).equal(x.sin())


def test_no_micro_batch_is_held():
    model = nn.Conv2d(3, 2, 3)
    with ThroughputMeter.for_model(model, peak=1e15):
        batch = torch.ones(1, 3, 8, 8)
        model(batch).sum().backward()
        reference = weakref.ref(batch)
        del batch
        assert reference() is None


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_windowed_layer_is_billed_for_its_window(run, attention):
    config = TINY_LLAMA | {"model_type": "mistral", "architectures": None, "sliding_window": 8}
    dense, windowed = (estimate_flops(config, 64, attention=kind).total for kind in ("dense", "windowed"))
    layers, width = config["num_hidden_layers"], config["hidden_size"]
    assert dense - windowed == 3 * layers * 4 * width * 64 * (64 - 8)
    model = build(config, "MistralForCausalLM", attention=attention)
    assert flops(run(model, training(model, input_ids=text(1, 64)))) == (windowed, dense)


@pytest.mark.parametrize("seed", range(12))
def test_the_meter_and_a_trace_agree_on_random_models(run, seed):
    rng = random.Random(seed)
    family = ["llama", "mixtral", "gpt2", "qwen3_moe", "llama4_text", "deepseek_v3"][seed % 6]
    torch.manual_seed(seed)
    values = draw(family, seed)
    head = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family]
    model = build(values, head, attention=rng.choice(["eager", "sdpa"]))
    for parameter in rng.sample(list(model.parameters())[:-1], 5):
        parameter.requires_grad_(False)
    if rng.random() < 0.5:
        model.gradient_checkpointing_enable({"use_reentrant": rng.random() < 0.5})
        model.enable_input_require_grads()
    batch = {"input_ids": torch.randint(3, 20, (rng.randint(1, 3), rng.randint(2, 9))), "use_cache": False}
    count = trace_flops(model, inputs=batch)
    model_flops, all_flops = flops(run(model, training(model, **batch)))
    assert all_flops == count.total
    assert model_flops == count.forward + count.backward or getattr(model.config, "sliding_window", None)


def test_two_shapes_prove_nothing_of_a_third(run, forecast):
    model = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True) for _ in range(2)))
    short, long, other = (training(model, torch.ones(1, length, 8)) for length in (10, 40, 25))
    costs = {counted_by_torch(step) for step in (short, long, other)}
    rates = run(model, *[short, long] * 10, *[other] * 4)
    assert {rate.flops_per_second for rate in rates} - {None} == costs
    assert rates[-1].flops_per_second == counted_by_torch(other)


def test_a_cost_that_follows_from_no_batch_is_always_counted(run, forecast):
    model, rng = ScoresLabelled(), random.Random(0)
    model.layers.register_forward_hook(lambda layers, _, out: layers[0](out) if rng.random() < 0.5 else out)
    steps, _ = labelled_steps(model, 60)
    rates = run(model, *steps)
    rng.seed(0)
    assert [rate.flops_per_second for rate in rates] == [counted_by_torch(step) for step in (steps[0], *steps)][1:]


def test_a_model_that_drops_layers_is_counted_even_after_a_run_of_whole_steps(run, forecast):
    model, calls = ScoresLabelled(), iter(range(100))
    model.layerdrop = 0.02
    (step,), (cost,) = labelled_steps(model, 1)
    model.layers.register_forward_hook(lambda layers, _, out: layers[0](out) if next(calls) != 20 else out)
    logged = [rates.flops_per_second for rates in run(model, *[step] * 25)]
    assert logged[19] == cost < logged[18]


def test_images_of_any_size_are_forecast_though_each_stage_rounds_them(run, forecast):
    config = transformers.ResNetConfig(embedding_size=2, hidden_sizes=[32, 48, 64, 4], depths=[1] * 4)
    model = transformers.ResNetModel(config)
    steps = [training(model, torch.ones(2, 3, *(2 * torch.randint(30, 50, (2,))).tolist())) for _ in range(50)]
    costs, untouched = [counted_by_torch(step) for step in steps], []
    model.register_forward_hook(lambda *_: untouched.append(is_torch_untouched()))
    for rates, cost in zip(run(model, *steps), costs, strict=True):
        assert rates.flops_per_second in (pytest.approx(cost, rel=0.01), None)
    assert sum(untouched) > 10


def test_no_loss_or_random_state_changes():
    def outcome(watched):
        torch.manual_seed(0)
        model = build(TINY_LLAMA | {"attention_dropout": 0.5}).train()
        optimizer = torch.optim.AdamW(model.parameters())
        with ThroughputMeter.for_model(model) if watched else contextlib.nullcontext() as meter:
            for _ in range(3):
                training(model, text(2, 9))()
                optimizer.step()
                meter and meter.step()
        return model.state_dict(), torch.get_rng_state()

    torch.testing.assert_close(outcome(True), outcome(False), rtol=0, atol=0)


def test_closing_or_dropping_a_meter_leaves_nothing_behind():
    model = nn.Sequential(nn.Linear(2, 2))
    first, second = ThroughputMeter.for_model(model), ThroughputMeter.for_model(model)
    first.close()
    assert not is_torch_untouched()
    with pytest.raises(ValueError, match="closed"):
        first.step()
    del second
    gc.collect()
    assert is_torch_untouched()
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in model.modules())


def test_a_watched_model_can_be_copied_and_saved(run):
    model = nn.Sequential(nn.Linear(4, 4))

    def step():
        torch.save(model, io.BytesIO())
        with torch.no_grad():
            copy.deepcopy(model)(torch.ones(1, 4))
        training(model, torch.ones(3, 4))()

    assert run(model, step).tokens_per_second == 3


def test_bad_arguments():
    with pytest.raises(TypeError, match="model is a dict"):
        ThroughputMeter.for_model({})
    with pytest.raises(ValueError, match="shared_by is 0"):
        ThroughputMeter.for_model(nn.Linear(2, 2), shared_by=0)
    with ThroughputMeter.for_model(nn.Linear(2, 2)) as meter, pytest.raises(TypeError, match="without them"):
        meter.step(100)
    with pytest.raises(TypeError, match="tokens is None"):
        ThroughputMeter(1, peak=1).step()
    assert is_torch_untouched()


@pytest.mark.parametrize(
    ("name", "is_convolution", "precision", "teraflops"),
    [
        ("A100", False, "highest", 19.5),
        ("A100", False, "high", 156),
        ("A100", True, "highest", 156),
        ("T4", True, "high", 8.1),
    ],
)
def test_float32_on_cuda_is_measured_against_tf32_where_torch_uses_that(name, is_convolution, precision, teraflops):
    account = Account(True, torch.device("cuda", 0), torch.float32, is_convolution, 0)
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        with mock.patch.multiple(
            torch.cuda, is_available=lambda: True, device_count=lambda: 1, get_device_name=lambda _: name
        ):
            assert peak_of({account: 1}) == pytest.approx(teraflops * 1e12)
    finally:
        torch.set_float32_matmul_precision(before)


def test_a_mask_that_is_passed_by_position():
    model, ids = tiny_llama(), torch.ones(4, 16, dtype=torch.long)
    with ThroughputMeter.for_model(model, peak=1e15) as meter:
        for _ in range(3):
            model(ids, (torch.arange(16) < 4).long().expand(4, 16)).logits.sum().backward()
            rates = meter.step()
    assert rates.real_tokens_per_second == pytest.approx(rates.tokens_per_second / 4)
