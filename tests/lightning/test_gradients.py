"""`GradientCallback` in real Lightning runs."""

import copy
import importlib
import os

import pytest
import torch
from torch import nn

from tests.params.test_nonfinite import Apply, bad_backward
from tests.support.models import tiny_llama
from tests.support.ranks import run_ranks
from toolkit.errors import NonFiniteGradientError, TrainingWarning
from toolkit.params import optimizer_report

pytest.importorskip("pytorch_lightning")

from toolkit.lightning import GradientCallback

pytestmark = pytest.mark.filterwarnings("error::toolkit.errors.TrainingWarning")


def fit(network, step, batches, *, package="pytorch_lightning", manual=False, patience=20, hooks=(), **settings):
    lightning = importlib.import_module(package)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network
            self.automatic_optimization = not manual

        def training_step(self, batch):
            loss = step(self, batch)
            self.log("loss", loss, batch_size=1)
            return loss

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters(), lr=1e-6) for part in (network if manual else [network])]

    for name, hook in dict(hooks).items():
        setattr(Module, name, hook)
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": False,
    }
    callbacks = [GradientCallback(patience=patience)]
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", callbacks=callbacks, **quiet, **settings)
    trainer.fit(Module(), torch.utils.data.DataLoader(batches, batch_size=None))
    return trainer


def scaled_sum(module, factor):
    return module.network(torch.ones(2)).sum() * factor


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_it_names_the_module_and_leaves_the_weights_intact(package):
    pytest.importorskip(package)
    model = tiny_llama()
    model.model.layers[1].mlp.act_fn = Apply(lambda x: bad_backward(x) if x.shape[1] == 5 else x)
    before = copy.deepcopy(model.state_dict())
    batches = [torch.ones(1, length, dtype=torch.long) for length in (4, 5, 6)]
    settings = {"accumulate_grad_batches": 3, "gradient_clip_val": 1, "precision": "bf16-mixed", "package": package}
    with pytest.raises(NonFiniteGradientError, match=r"at step 1, .* backward pass, in bfloat16.* was finite") as error:
        fit(model, lambda module, ids: module.network(input_ids=ids, labels=ids).loss, batches, **settings)
    assert error.value.module == "network.model.layers.1.mlp.act_fn"
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not any(parameter._post_accumulate_grad_hooks for parameter in model.parameters())


def test_a_spike():
    with pytest.warns(TrainingWarning, match="at step 11, .* 50 times"):
        fit(nn.Linear(2, 1), scaled_sum, [1] * 10 + [50, 1], gradient_clip_val=0.1)


def test_skipped_steps_are_no_fault_until_patience_ends():
    from pytorch_lightning.plugins import MixedPrecision

    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4))
    with pytest.warns(TrainingWarning, match="at step 5, .* scaler skips every step.* loss was already NaN"):
        fit(nn.Linear(2, 1), scaled_sum, [torch.nan, 1] + [torch.nan] * 4, plugins=[plugin], patience=3)


def test_two_optimizers_whose_norms_differ_are_judged_apart():
    def step(module, batch):
        assert optimizer_report(module, module.optimizers()).ok
        for number in [0, 0, 0, 1]:
            optimizer = module.optimizers()[number]
            loss = module.network[number](batch).sum() * 100**number
            module.manual_backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        return loss

    parts = nn.ModuleList([nn.Linear(2, 1), nn.Linear(2, 1)])
    assert fit(parts, step, [torch.ones(2)] * 10, manual=True).global_step == 40


def test_an_optimizer_whose_part_is_detached_is_named():
    def step(module, batch):
        for optimizer in module.optimizers():
            module.zero_grad()
            module.manual_backward(loss := module.network[1](module.network[0](batch).detach()).sum())
            optimizer.step()
        return loss

    parts = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 1)])
    with pytest.warns(TrainingWarning, match=r"one optimizer's part .* no gradient reaches network.0.bias"):
        fit(parts, step, [torch.ones(2)] * 5, manual=True, patience=5)


def test_an_optimizer_that_starts_late_gets_no_warning_and_each_logs_its_own_norm():
    def step(module, number):
        module.zero_grad()
        loss = module.network(torch.ones(2)).sum() * 1000
        module.manual_backward(loss)
        norms[number] = nn.utils.get_total_norm([each.grad for each in module.network[number].parameters()]).item()
        module.optimizers()[number].step()
        return loss

    torch.manual_seed(0)
    norms, parts = {}, nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    logged = fit(parts, step, [0] * 25 + [1, 0] * 3, manual=True, log_every_n_steps=1).callback_metrics
    assert {n: logged[f"optimizer_{n}/grad_norm_before_clipping"].item() for n in (0, 1)} == pytest.approx(norms)
    assert "optimizer_0/grad_norm/network.N.weight" in logged


def stopped_under_ddp():
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": "0"}
    batches = [torch.ones(2), torch.ones(2) / (1 - torch.distributed.get_rank())]
    settings = {"strategy": "ddp", "devices": 2, "use_distributed_sampler": False}
    with pytest.raises(NonFiniteGradientError) as error:
        fit(nn.Linear(2, 1), lambda module, batch: module.network(batch).sum(), batches, **settings)
    return str(error.value)


def test_a_bad_batch_on_one_rank_stops_both():
    first, second = run_ranks(stopped_under_ddp)
    assert first == second
    assert first.startswith("at step 2, on rank 1, the batch was bad already")


@pytest.mark.parametrize("use_pl_optimizer", [True, False])
def test_manual_optimization_is_watched_with_either_optimizer(use_pl_optimizer):
    import pytorch_lightning as lightning

    from toolkit.lightning import ThroughputCallback

    class Manual(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.automatic_optimization = torch.nn.Linear(2, 2), False

        def training_step(self, batch):
            optimizer = self.optimizers(use_pl_optimizer=use_pl_optimizer)
            optimizer.zero_grad()
            self.manual_backward(self.layer(batch).square().mean())
            optimizer.step()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    data, module = torch.rand(24, 2), Manual()
    data[20] = torch.nan
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "log_every_n_steps": 1}
    trainer = lightning.Trainer(
        callbacks=[ThroughputCallback(peak=1e15), GradientCallback()], accelerator="cpu", **quiet
    )
    with pytest.raises(NonFiniteGradientError, match="at step 6"):
        trainer.fit(module, torch.utils.data.DataLoader(data, batch_size=4))
    assert module.layer.weight.isfinite().all()
    assert {"mfu", "grad_norm/layer.weight", "update_ratio/layer.weight"} <= trainer.callback_metrics.keys()


def test_it_shares_lightnings_clipping_and_still_stops_before_the_step():
    network, hooked = nn.Linear(2, 1, bias=False), []

    def step(module, factor):
        hooked.append(bool(network.weight._post_accumulate_grad_hooks))
        return scaled_sum(module, factor)

    trainer = fit(network, step, [1, 2, 3, 4], gradient_clip_val=0.1, log_every_n_steps=1)
    assert trainer.callback_metrics["grad_norm_before_clipping"].item() == pytest.approx(4 * 2**0.5)
    assert hooked == [True, False, False, False]
    assert "_clip_gradients" not in vars(trainer.precision_plugin)
    with pytest.raises(NonFiniteGradientError, match=r"at step 4.*before clipping"):
        fit(network, step, [1, 1, 1, float("nan")], gradient_clip_val=0.1)
    assert network.weight.isfinite().all()


@pytest.mark.parametrize("hook", ["on_before_optimizer_step", "configure_gradient_clipping"])
def test_it_judges_the_gradients_that_the_modules_hooks_leave(hook):
    def editing(edit):
        return {hook: lambda module, *_, **__: [edit(each.grad) for each in module.parameters()]}

    network = nn.Linear(2, 1)
    for repair in torch.Tensor.nan_to_num_, torch.Tensor.zero_:
        assert fit(network, scaled_sum, [1, float("nan"), 1], hooks=editing(repair)).global_step == 3
    with pytest.raises(NonFiniteGradientError, match="at step 1"):
        fit(network, scaled_sum, [1], hooks=editing(lambda gradient: gradient.div_(0)))
    assert network.weight.isfinite().all()


def test_lbfgs_is_not_said_to_lose_its_updates():
    hooks = {"configure_optimizers": lambda module: torch.optim.LBFGS(module.parameters(), 0.01, max_iter=2)}
    batches = list(torch.randn(12, 8, 16))
    trainer = fit(nn.Linear(16, 4), lambda module, x: (module.network(x) - 1).square().mean(), batches, hooks=hooks)
    assert trainer.global_step == 12


def test_the_callback_can_be_copied_during_a_run():
    copies = []

    def step(module, factor):
        copies.append(copy.deepcopy(module.trainer.callbacks[0], {id(module): module}))
        return scaled_sum(module, factor)

    fit(nn.Linear(2, 1), step, [1, 1])
    assert [type(each) for each in copies] == [GradientCallback] * 2
