"""`ThroughputCallback` in real Lightning runs. Each training batch takes one second of a clock that the tests own."""

import csv
import importlib
import os
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from tests.flops.reference import TINY_LLAMA
from tests.support.ranks import run_ranks
from tests.trainer.runs import PEAK, pad, sequences, tiny_llama
from toolkit.flops import estimate_flops

pytest.importorskip("pytorch_lightning")

from toolkit.lightning import ThroughputCallback

LENGTHS = [9, 31, 4, 17, 20, 3, 12, 50]


def fit(package, folder, network, loss_of, batches, weights_only=False, loading=0, **settings):
    """The rows with an MFU that reached a CSV logger, and the trainer."""
    lightning = importlib.import_module(package)
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network

        def training_step(self, batch):
            clock.now += 1
            return loss_of(self.network, batch)

        def validation_step(self, batch):
            clock.now += 100
            loss_of(self.network, batch)

        def on_save_checkpoint(self, checkpoint):
            clock.now += 100

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    settings = {"max_epochs": 1, "log_every_n_steps": 1, "accelerator": "cpu", "enable_progress_bar": False} | settings
    logger = lightning.loggers.CSVLogger(folder, version=0)
    callbacks = [
        ThroughputCallback(peak=PEAK, window=1),
        lightning.callbacks.ModelCheckpoint(every_n_train_steps=2, save_weights_only=weights_only),
    ]
    trainer = lightning.Trainer(logger=logger, callbacks=callbacks, enable_model_summary=False, **settings)

    def load(batch):
        clock.now += loading
        return batch

    loader = torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=load)
    with mock.patch("toolkit.flops._window.time", clock):
        trainer.fit(Module(), loader, loader)
    if not trainer.is_global_zero:
        return [], trainer
    with Path(logger.log_dir, "metrics.csv").open() as file:
        return [row for row in csv.DictReader(file) if row["mfu"]], trainer


def column(rows, key):
    return pytest.approx([float(row[key]) for row in rows])


def text_loss(network, batch):
    return network(**batch).loss


def text_batches():
    return [pad([example]) for example in sequences(LENGTHS)]


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_figures_reach_the_logger_with_accumulation_validation_and_saving(package, tmp_path):
    pytest.importorskip(package)
    model = tiny_llama()
    rows, _ = fit(package, tmp_path, model, text_loss, text_batches(), accumulate_grad_batches=2, val_check_interval=3)
    counts = [estimate_flops(TINY_LLAMA, LENGTHS[i : i + 2]) for i in (2, 4, 6)]
    assert [count.tokens / 2 for count in counts] == column(rows, "trained_tokens_per_second")
    assert [count.total / 2 for count in counts] == column(rows, "flops_per_second")
    assert column(rows, "hfu") == [count.total / 2 / PEAK for count in counts]
    assert not model._forward_pre_hooks


def test_a_step_that_calls_only_the_parts_of_its_module(tmp_path):
    def loss_of(parts, batch):
        with torch.no_grad():
            target = parts["teacher"](batch[0])
        return (parts["second"](parts["first"](batch[0])) - target).square().sum()

    parts = nn.ModuleDict({"first": nn.Linear(6, 5), "second": nn.Linear(5, 4), "teacher": nn.Linear(6, 4)})
    batches = [(torch.ones(3, 6), torch.ones(3))] * 2
    rows, _ = fit("pytorch_lightning", tmp_path, parts, loss_of, batches)
    model = 3 * (2 * 2 * 6 * 5 + 3 * 2 * 5 * 4)
    assert column(rows, "tokens_per_second") == [3]
    assert column(rows, "flops_per_second") == [model]
    assert column(rows, "hfu") == [(model + 3 * 2 * 6 * 4) / PEAK]


def test_an_exception_removes_the_hooks(tmp_path):
    model = nn.Linear(2, 2)
    with pytest.raises(ZeroDivisionError):
        fit("pytorch_lightning", tmp_path, model, lambda *_: 1 / 0, [torch.ones(2)], num_sanity_val_steps=0)
    assert not model._forward_pre_hooks


def last_figures_under_ddp(folder):
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": "0"}
    settings = {"strategy": "ddp", "devices": 2, "use_distributed_sampler": False, "limit_val_batches": 0}
    batches = text_batches()[torch.distributed.get_rank() :: 2]
    _, trainer = fit("pytorch_lightning", folder, tiny_llama(), text_loss, batches, **settings)
    return {name: float(value) for name, value in trainer.callback_metrics.items()}


def test_each_of_two_ranks_reports_its_own_device(tmp_path):
    for figures, length in zip(run_ranks(last_figures_under_ddp, tmp_path), LENGTHS[-2:], strict=True):
        assert figures["tokens_per_second"] == length
        assert figures["flops_per_second"] == pytest.approx(estimate_flops(TINY_LLAMA, length).total)


@pytest.mark.parametrize("interval", [1, 2, 1.0])
def test_loading_counts_after_validation_and_saving_too(interval, tmp_path):
    batches, settings = [torch.ones(4, 2)] * 3, {"loading": 3, "val_check_interval": interval, "max_epochs": 3}
    rows, _ = fit("pytorch_lightning", tmp_path, nn.Linear(2, 1), lambda net, x: net(x).sum(), batches, **settings)
    assert column(rows, "tokens_per_second") == [4 / (3 + 1)] * 8


def test_a_save_of_the_weights_alone_is_no_training_time(tmp_path):
    batches = [torch.ones(4, 2)] * 6
    rows, trainer = fit("pytorch_lightning", tmp_path, nn.Linear(2, 1), lambda net, x: net(x).sum(), batches, True)
    assert {float(row["tokens_per_second"]) for row in rows} == {4}
    assert "save_checkpoint" not in vars(trainer)


@pytest.mark.filterwarnings("error::toolkit.errors.TrainingWarning", "ignore:.*returned `None`")
def test_a_batch_that_is_skipped_is_left_out(tmp_path):
    def skipping_loss(network, batch):
        return None if batch["input_ids"].shape[1] == 4 else text_loss(network, batch)

    rows, _ = fit("pytorch_lightning", tmp_path, tiny_llama(), skipping_loss, text_batches())
    assert column(rows, "tokens_per_second") == [31, 31, 17, 20, 3, 12, 50]
