"""Runs as their trainers leave them. The save that is named must be one that the trainer resumes from."""

import json
import os
import shutil

import pytest
import torch

from tests.checkpoints.loop import Loop
from tests.hub.test_saves import ROWS, cut, train
from tests.support.models import tiny_llama
from toolkit._cli import main
from toolkit.checkpoints import latest_checkpoint
from toolkit.errors import CorruptFileError, TrainingWarning


def training_state():
    model = torch.nn.Linear(2, 2)
    return {"model": model.state_dict(), "optimizer": torch.optim.SGD(model.parameters()).state_dict()}


def test_no_save_is_none(tmp_path, capsys):
    assert latest_checkpoint(tmp_path / "absent") is latest_checkpoint(tmp_path) is None
    (tmp_path / "train.log").touch()
    (tmp_path / "runs").mkdir()
    torch.save(torch.ones(3), tmp_path / "class_weights.pt")
    assert (main(["latest", str(tmp_path)]), capsys.readouterr().out.strip()) == (0, "")


def test_trainers_run(tmp_path, capsys):
    train(tmp_path).save_model()
    shutil.copytree(tmp_path / "checkpoint-2", tmp_path / "checkpoint-10")
    os.utime(tmp_path / "checkpoint-10", (0, 0))
    assert latest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-10")
    (tmp_path / "checkpoint-10/trainer_state.json").unlink()
    (tmp_path / "checkpoint-11").mkdir()
    capsys.readouterr()
    assert main(["latest", str(tmp_path)]) == 0
    printed = capsys.readouterr()
    assert printed.out == f"{tmp_path / 'checkpoint-2'}\n"
    assert "checkpoint-11" in printed.err.splitlines()[0]
    assert "checkpoint-10: trainer_state.json is missing" in printed.err.splitlines()[1]
    for name in ("checkpoint-1", "checkpoint-2"):
        cut(tmp_path / name / "optimizer.pt")
    with pytest.raises(CorruptFileError, match=r"checkpoint-1: optimizer\.pt is truncated"):
        latest_checkpoint(tmp_path)
    assert (main(["latest", str(tmp_path)]), capsys.readouterr().out) == (2, "")


def test_accelerates_run(tmp_path):
    import accelerate

    project = accelerate.utils.ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True)
    accelerator = accelerate.Accelerator(cpu=True, project_config=project)
    accelerator.prepare(model := torch.nn.Linear(2, 2), torch.optim.AdamW(model.parameters()))
    first, second = accelerator.save_state(), accelerator.save_state()
    assert latest_checkpoint(tmp_path) == latest_checkpoint(second) == str(second)
    (second / "random_states_0.pkl").unlink()
    with pytest.warns(TrainingWarning, match="random_states_0.pkl is missing"):
        assert latest_checkpoint(tmp_path) == str(first)
    accelerator.load_state(str(first))


@pytest.mark.filterwarnings("ignore")
def test_lightnings_run(tmp_path):
    import pytorch_lightning as lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = tiny_llama(1)

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def fit(epochs, **options):
        saver = lightning.callbacks.ModelCheckpoint(save_top_k=-1)
        settings = {"accelerator": "cpu", "logger": lightning.loggers.CSVLogger(tmp_path), "enable_progress_bar": False}
        trainer = lightning.Trainer(max_epochs=epochs, callbacks=saver, **settings)
        trainer.fit(Task(), torch.utils.data.DataLoader(ROWS, batch_size=2), **options)
        return trainer

    fit(1, ckpt_path=latest_checkpoint(tmp_path))
    trainer = fit(3, ckpt_path=latest_checkpoint(tmp_path))
    folder = tmp_path / "lightning_logs/version_1/checkpoints"
    assert latest_checkpoint(tmp_path) == str(folder / "epoch=2-step=6.ckpt")
    trainer.save_checkpoint(folder / "last.ckpt")
    assert latest_checkpoint(tmp_path) == str(folder / "last.ckpt")
    trainer.save_checkpoint(folder / "last.ckpt", weights_only=True)
    cut(folder / "epoch=2-step=6.ckpt")
    with pytest.warns(TrainingWarning) as caught:
        assert latest_checkpoint(tmp_path) == str(folder / "epoch=1-step=4.ckpt")
    assert {"no optimizer state" in str(warning.message) for warning in caught} == {True, False}


@pytest.mark.parametrize("damage", [cut, os.remove])
@pytest.mark.parametrize(
    "name", ["model_001000.pt", "optim_001000_rank0.pt", "optim_001000_rank1.pt", "meta_001000.json"]
)
def test_a_flat_folder(tmp_path, name, damage):
    for step in ("000600", "001000"):
        torch.save(training_state()["model"], tmp_path / f"model_{step}.pt")
        (tmp_path / f"meta_{step}.json").write_text(json.dumps({"step": step}))
        for rank in range(2):
            torch.save(training_state()["optimizer"], tmp_path / f"optim_{step}_rank{rank}.pt")
    assert latest_checkpoint(tmp_path) == str(tmp_path / "model_001000.pt")
    damage(tmp_path / name)
    with pytest.warns(TrainingWarning, match=f"{name}|has no model"):
        assert latest_checkpoint(tmp_path) == str(tmp_path / "model_000600.pt")


def test_one_file_for_each_save(tmp_path):
    torch.save(training_state(), tmp_path / "ckpt.pt")
    assert latest_checkpoint(tmp_path) == str(tmp_path / "ckpt.pt")
    cut(tmp_path / "ckpt.pt")
    with pytest.raises(CorruptFileError, match=r"ckpt\.pt is truncated"):
        latest_checkpoint(tmp_path)
    for epoch in (10, 9):
        torch.save(training_state(), tmp_path / f"resnet50_{epoch}.pth")
        os.utime(tmp_path / f"resnet50_{epoch}.pth", (2**32 - epoch,) * 2)
    assert latest_checkpoint(tmp_path) == str(tmp_path / "resnet50_10.pth")


def test_our_own_run(tmp_path):
    again = Loop(tmp_path).run(0, 2).manager.save(2)
    (tmp_path / ".saving-0123456789abcdef").mkdir()
    before = sorted(tmp_path.rglob("*"))
    assert latest_checkpoint(tmp_path) == again
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    "names",
    [
        ("c9.bin", "c10.bin"),
        ("ckpt-9", "ckpt-10"),
        ("a9.pkl", "a10.pkl"),
        ("ckpts/9.pt", "ckpts/10.pt"),
        ("epoch1_step900.pt", "epoch2_step100.pt"),
        ("ep2_iter100.pt", "ep2_iter900.pt"),
    ],
)
def test_names_decide_and_not_dates(tmp_path, names):
    (tmp_path / "ckpts").mkdir()
    (tmp_path / "train.bin").write_bytes(bytes(100))
    for age, name in enumerate(names):
        torch.save(training_state(), tmp_path / name)
        os.utime(tmp_path / name, (100 - age,) * 2)
    assert latest_checkpoint(tmp_path) == str(tmp_path / names[1])
    cut(tmp_path / names[1])
    with pytest.warns(TrainingWarning, match="passed over"):
        assert latest_checkpoint(tmp_path) == str(tmp_path / names[0])


def test_saves_in_an_unknown_subfolder_are_pointed_out(tmp_path):
    (tmp_path / "out").mkdir()
    torch.save(training_state(), tmp_path / "out/2.pt")
    with pytest.warns(TrainingWarning, match="out has. To resume"):
        assert latest_checkpoint(tmp_path) is None


@pytest.mark.parametrize("name", ["model.safetensors", "model_1.safetensors", "optimizer.bin", "optimizer_1.bin"])
def test_accelerates_run_of_two_models(tmp_path, name):
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True)
    models = torch.nn.Linear(2, 2), torch.nn.Linear(2, 3)
    accelerator.prepare(*models, *(torch.optim.Adam(model.parameters()) for model in models))
    for step in (9, 10):
        accelerator.save_state(tmp_path / f"step_{step}")
    assert latest_checkpoint(tmp_path) == str(tmp_path / "step_10")
    (tmp_path / "step_10" / name).unlink()
    with pytest.raises(FileNotFoundError):
        accelerator.load_state(tmp_path / "step_10")
    with pytest.warns(TrainingWarning, match=f"{name} is missing"):
        assert latest_checkpoint(tmp_path) == str(tmp_path / "step_9")
    if "_1" not in name:  # a gap shows without the earlier save
        shutil.rmtree(tmp_path / "step_9")
        with pytest.raises(CorruptFileError, match=f"{name} is missing"):
            latest_checkpoint(tmp_path)
