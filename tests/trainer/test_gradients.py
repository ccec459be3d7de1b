"""`GradientCallback` in real Trainer runs."""

import copy
import re
from unittest import mock

import pytest
import torch
import transformers

from tests.trainer.runs import CULPRIT, make_trainer, sequences, spoil, tiny_llama
from toolkit.errors import NonFiniteGradientError, TrainingWarning
from toolkit.params._health.norms import NormReader
from toolkit.trainer import GradientCallback


class Snapshots(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, model, **kwargs):
        self.weights = copy.deepcopy(model.state_dict())


@pytest.mark.parametrize("factor", [float("nan"), float("inf")])
@pytest.mark.parametrize("settings", [{}, {"max_grad_norm": 0}, {"bf16": True}], ids=str)
def test_it_names_the_one_culprit_and_leaves_the_weights_intact(tmp_path, factor, settings):
    model, snapshots = spoil(tiny_llama(), {3}, factor), Snapshots()
    trainer = make_trainer(
        tmp_path, model, sequences([8] * 6), callbacks=[snapshots], gradient_accumulation_steps=2, **settings
    )
    GradientCallback().attach(trainer)
    with pytest.raises(NonFiniteGradientError, match=rf"step 2, .* 1 parameter was .* before clipping: {CULPRIT}\. "):
        trainer.train()
    torch.testing.assert_close(model.state_dict(), snapshots.weights, rtol=0, atol=0)
    assert not any(parameter._post_accumulate_grad_hooks for parameter in model.parameters())

    trainer.train()  # the fault is past
    assert trainer.state.global_step == 3


def test_a_fault_that_no_hook_saw_still_stops_the_step(tmp_path):
    class Meddler(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            model.lm_head.weight.grad[0, 0] = torch.nan

    callbacks = [Meddler(), GradientCallback()]
    trainer = make_trainer(
        tmp_path, tiny_llama(), sequences([8] * 2), callbacks=callbacks, gradient_accumulation_steps=2
    )
    with pytest.raises(NonFiniteGradientError, match=r"1 parameter was .* after reduction and clipping.*: lm_head"):
        trainer.train()


def test_steps_that_loss_scaling_skips_are_not_faults(tmp_path):
    model = spoil(tiny_llama(), {2}, float("inf"))
    trainer = make_trainer(tmp_path, model, sequences([8] * 4), callbacks=[GradientCallback()])
    # What fp16=True sets up on a GPU.
    trainer.accelerator.scaler = scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    trainer.train()
    assert (trainer.state.global_step, scaler.get_scale()) == (4, 512)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("culprit", ["model.layers.0.mlp.down_proj", "model.layers.1.self_attn.q_proj"])
def test_a_fault_of_the_forward_pass_is_named(tmp_path, culprit):
    model = tiny_llama()
    model.set_attn_implementation("eager")  # on some CPUs the fused kernel turns NaN scores into zeros
    model.get_submodule(culprit).register_forward_hook(lambda module, args, output: output * torch.inf)
    trainer = make_trainer(tmp_path, model, sequences([8] * 2), callbacks=[GradientCallback()])
    with pytest.raises(NonFiniteGradientError, match=rf"^at step 1, {culprit} .* The loss was already NaN") as error:
        trainer.train()
    assert error.value.module == culprit


@pytest.mark.parametrize("cause", ["scaler skips every step.*layers.0.mlp ", "label is masked", "norm overflows"])
def test_a_dead_run_gets_one_warning(tmp_path, cause):
    model, data = tiny_llama(), sequences([8] * 8)
    if "masked" in cause:
        data = [example | {"labels": torch.full((8,), -100)} for example in data]
    if "overflows" in cause:
        spoil(model, range(99), 1e25)
    trainer = make_trainer(tmp_path, model, data, callbacks=[GradientCallback(patience=3)])
    if "scaler" in cause:
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
        model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output * torch.inf)
    before = copy.deepcopy(model.state_dict())
    with pytest.warns(TrainingWarning) as seen:
        trainer.train()
    (message,) = [str(warning.message) for warning in seen if warning.category is TrainingWarning]
    assert re.match(f"at step 3, .*{cause}", message)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_spike_is_measured_before_clipping(tmp_path):
    model = spoil(tiny_llama(), {11}, 1e4)
    trainer = make_trainer(tmp_path, model, sequences([8] * 12), callbacks=[GradientCallback()])
    with pytest.warns(TrainingWarning, match=rf"at step 11, .* in {CULPRIT} \(100%\)") as seen:
        trainer.train()
    (norm,) = re.findall(r"before clipping was (\S+),", " ".join(str(warning.message) for warning in seen))
    assert float(norm) == pytest.approx(trainer.state.log_history[10]["grad_norm"], rel=1e-3)


def test_accumulated_gradients_are_read_only_at_the_end_of_the_step(tmp_path):
    data, callbacks = sequences([8] * 5), [GradientCallback()]
    trainer = make_trainer(tmp_path, tiny_llama(), data, callbacks=callbacks, gradient_accumulation_steps=3)
    with mock.patch.object(NormReader, "read", autospec=True, side_effect=NormReader.read) as read:
        trainer.train()
    assert read.call_count == 1 + 2  # all of them in the first step, and a sample in each
    for log in trainer.state.log_history[:2]:
        assert log["grad_norm_before_clipping"] == pytest.approx(log["grad_norm"], rel=1e-5)


@pytest.mark.parametrize("console", [transformers.PrinterCallback, transformers.ProgressCallback])
def test_reporters_get_the_figures_of_each_group_and_the_console_does_not(tmp_path, capsys, console):
    class Reporter(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            reported.update(logs)

    reported, printer = {}, console()
    trainer = make_trainer(tmp_path, tiny_llama(), sequences([8] * 3), callbacks=[printer, Reporter()])
    GradientCallback().attach(trainer)
    trainer.train()
    printed = capsys.readouterr().out
    assert "grad_norm_before_clipping" in printed
    assert "lm_head" not in printed
    assert {"grad_norm/lm_head.weight", "update_ratio/lm_head.weight"} <= reported.keys()
    assert "on_log" not in vars(printer)


def test_settings_are_checked_at_once():
    with pytest.raises(ValueError, match="patience"):
        GradientCallback(patience=0)
