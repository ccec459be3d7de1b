"""Unlike recipes run for 200 steps under both watchers, and get no warning. Then some that are not healthy."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

from tests.trainer import real_runs
from tests.trainer.runs import loss_logs, make_trainer, sequences
from toolkit.errors import TrainingWarning
from toolkit.flops import ThroughputMeter
from toolkit.params import GradientMonitor
from toolkit.trainer import GradientCallback, ThroughputCallback

pytestmark = pytest.mark.filterwarnings("error::toolkit.errors.TrainingWarning")

STEPS = 200
TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SCHEDULE = {"warmup_steps": 30, "lr_scheduler_type": "cosine", "learning_rate": 1e-3, "logging_steps": 50}


def of_transformers(model, data=None, **settings):
    def trainer(folder):
        rows = data() if data else sequences([12] * 400)
        return make_trainer(
            folder, model(), rows, max_steps=STEPS, per_device_train_batch_size=2, **SCHEDULE | settings
        )

    return trainer


def of_trl(make, **settings):
    def trainer(folder):
        pytest.importorskip("trl")
        return make(folder, STEPS, **SCHEDULE | {"per_device_train_batch_size": 2} | settings)

    return trainer


def labelled(name, make, classes=2):
    return lambda: [{name: make(), "labels": torch.randint(classes, (1,))} for _ in range(400)]


def mixture():
    experts = {"num_local_experts": 64, "num_experts_per_tok": 1, "num_key_value_heads": 2}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=100, **TINY, **experts))


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=100, **sizes))


TRAINERS = {
    "SFT with LoRA": of_trl(real_runs.sft, lora=True),
    "DPO": of_trl(real_runs.dpo, learning_rate=1e-5),
    "a mixture with idle experts": of_transformers(mixture),
    "T5 with Adafactor": of_transformers(t5, optim="adafactor"),
    "BERT's classifier in bfloat16": of_transformers(
        lambda: transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=100, **TINY)),
        labelled("input_ids", lambda: torch.randint(1, 100, (8,))),
        bf16=True,
    ),
    "a ViT": of_transformers(
        lambda: transformers.ViTForImageClassification(
            transformers.ViTConfig(image_size=8, patch_size=4, num_labels=10, **TINY)
        ),
        labelled("pixel_values", lambda: torch.randn(3, 8, 8), classes=10),
    ),
}


@pytest.mark.parametrize("make", TRAINERS.values(), ids=TRAINERS)
def test_a_trainer(make, tmp_path):
    transformers.set_seed(0)
    trainer = make(tmp_path)
    GradientCallback().attach(trainer)
    ThroughputCallback(peak=1e15).attach(trainer)
    trainer.train()
    log = loss_logs(trainer)[0]
    assert log["grad_norm_before_clipping"] == pytest.approx(log["grad_norm"], rel=1e-3)
    assert any(name.startswith("update_ratio/") for name in log)


def mlp(*widths):
    return nn.Sequential(nn.Linear(widths[0], 32), nn.SiLU(), nn.Linear(32, widths[1]))


def gan():
    maker, critic = mlp(4, 2), mlp(2, 1)

    def critics_loss(step):
        real = (torch.randn(32, 2) + 2).requires_grad_()
        loss = (
            functional.softplus(-critic(real)).mean()
            + functional.softplus(critic(maker(torch.randn(32, 4)).detach())).mean()
        )
        if step % 16 == 0:  # a lazy R1 penalty
            loss = (
                loss + 80 * torch.autograd.grad(critic(real).sum(), real, create_graph=True)[0].square().sum(1).mean()
            )
        return loss

    return [(critic, critics_loss), (maker, lambda _: functional.softplus(-critic(maker(torch.randn(32, 4)))).mean())]


def diffusion():
    model = mlp(3, 2)
    nn.init.zeros_(model[-1].weight)

    def loss(_):
        time, noise = torch.rand(32, 1), torch.randn(32, 2)
        return functional.mse_loss(model(torch.cat([time * noise + (1 - time), time], 1)), noise)

    return [(model, loss)]


def contrastive():
    model = nn.Sequential(mlp(8, 8), nn.BatchNorm1d(8))

    def loss(_):
        views = [functional.normalize(model(x)) for x in torch.randn(16, 8) + 0.5 * torch.randn(2, 16, 8)]
        return functional.cross_entropy(5 * views[0] @ views[1].T, torch.arange(16))

    return [(model, loss)]


def sparse_embeddings():
    model = nn.Sequential(nn.Embedding(5000, 4, sparse=True), nn.Linear(4, 1))
    return [(model, lambda _: functional.mse_loss(model(torch.randint(5000, (16,))), torch.randn(16, 1)))]


@pytest.mark.parametrize("make", [gan, diffusion, contrastive, sparse_embeddings])
def test_a_loop(make):
    torch.manual_seed(0)
    parts = make()
    kind = torch.optim.SGD if make is sparse_embeddings else torch.optim.Adam
    optimizers = [kind(model.parameters(), 2e-4) for model, _ in parts]
    monitors = [GradientMonitor(model, optimizer=its) for (model, _), its in zip(parts, optimizers, strict=True)]
    with ThroughputMeter.for_model(parts[0][0], peak=1e15) as meter:
        for step in range(STEPS):
            for (_, loss), optimizer, monitor in zip(parts, optimizers, monitors, strict=True):
                optimizer.zero_grad()
                loss(step).backward()
                assert monitor.check() > 0
                optimizer.step()
            meter.step()


@pytest.mark.parametrize("method", ["GRPO", "RLOO"])
def test_a_reward_that_comes_seldom_is_no_spike(method, tmp_path):
    def reward(completions, trainer_state, **_):
        return [float(index * (trainer_state.global_step in (10, 13, 14, 19))) for index in range(len(completions))]

    pytest.importorskip("trl")
    trainer = real_runs.grpo(tmp_path, 20, method=method, learning_rate=1e-5, logging_steps=1)
    trainer.reward_funcs = [reward]
    with torch.no_grad():  # so that the KL term has a gradient from the start
        next(trainer.model.parameters()).mul_(1.001)
    GradientCallback().attach(trainer)
    trainer.train()
    norms = sorted(entry["grad_norm"] for entry in loss_logs(trainer))
    assert norms[-4] > 10 * norms[10] > 0


@pytest.mark.parametrize(("method", "beta"), [("GRPO", 0.0), ("GRPO", 0.1), ("RLOO", 0.1)])
def test_equal_rewards_get_one_warning(method, beta, tmp_path):
    def reward(completions, trainer_state, **_):
        return [float(index * (trainer_state.global_step < 2)) for index in range(len(completions))]

    pytest.importorskip("trl")
    trainer = real_runs.grpo(tmp_path, 10, method=method, learning_rate=1e-3, logging_steps=3)
    trainer.reward_funcs, trainer.beta = [reward], beta
    GradientCallback(patience=5).attach(trainer)
    with pytest.warns(TrainingWarning, match="the same reward") as seen:
        trainer.train()
    assert sum(warning.category is TrainingWarning for warning in seen) == 1
