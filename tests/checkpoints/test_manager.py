import argparse
import collections
import errno
import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from tests.checkpoints.loop import Loop, network
from tests.hub.test_pickled import Calls
from toolkit import hub
from toolkit._backends.torch.distributed_checkpoint import load_sharded
from toolkit._cli import main
from toolkit.checkpoints import CheckpointManager
from toolkit.errors import CorruptFileError, TrainingWarning

SAMPLE = Path(__file__).with_name("released_v1")


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def saves(folder):
    return sorted(path.name for path in folder.glob("*-*"))


@pytest.mark.parametrize("stop", [0, 1, 5, 6, 7])  # a pass has 6 batches
def test_a_resumed_run_ends_as_the_whole_one(tmp_path, stop):
    whole = Loop(tmp_path).run(0, 14, save=False).digest()
    Loop(tmp_path).run(0, stop, save=False).manager.save(stop)
    loop = Loop(tmp_path, seed=1)
    assert loop.run(loop.manager.resume(), 14).digest() == whole


def test_nothing_is_made_until_the_first_save(tmp_path):
    manager = Loop(tmp_path / "new").manager
    assert (manager.resume(), manager.extra, list(tmp_path.iterdir())) == (0, None, [])


def test_states_of_every_kind_come_back(tmp_path):
    shared = torch.randn(3)
    dtypes = [torch.bool, torch.bfloat16, torch.int16, torch.float64, torch.complex64, torch.uint8]
    state = {
        "dtypes": [torch.arange(5).to(dtype) for dtype in dtypes],
        "views": (torch.randn(4, 6).t(), torch.arange(9.0)[2::3], torch.ones(1).expand(3), torch.zeros(0, 2)),
        "keys": {0: torch.tensor(1), "0": torch.tensor(2), "a.b": shared, "a": {"b": torch.ones(1)}},
        "again": shared,
    }
    plain = {
        "loss": np.float64(0.5),
        "seen": {1},
        "args": argparse.Namespace(out=Path("a")),
        "n": collections.Counter("ab"),
    }
    saved = CheckpointManager(tmp_path, thing=Holder(state)).save(3, extra=plain)
    manager = CheckpointManager(tmp_path, thing=(holder := Holder({})))
    assert (manager.resume(), manager.extra) == (3, plain)
    torch.testing.assert_close(holder.state, state, rtol=0, atol=0)
    assert holder.state["again"] is holder.state["keys"]["a.b"]
    report = hub.verify_checkpoint(saved)
    assert (report.ok, report.loadable, report.resumable) == (True, False, True)


def test_a_sparse_tensor_comes_back(tmp_path):
    CheckpointManager(tmp_path, thing=Holder(torch.eye(2).to_sparse())).save(1)
    CheckpointManager(tmp_path, thing=(holder := Holder())).resume()
    torch.testing.assert_close(holder.state, torch.eye(2).to_sparse())


def test_wrappers_extra_state_and_a_second_model(tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    class Counting(nn.Linear):
        calls = None

        def get_extra_state(self):
            return {"calls": self.calls}

        def set_extra_state(self, state):
            self.calls = state["calls"]

    model, fresh = (nn.Sequential(nn.Linear(2, 2), Counting(2, 2)) for _ in range(2))
    model[1].calls = torch.arange(3)
    ema, fresh_ema = (torch.optim.swa_utils.AveragedModel(nn.Linear(2, 2)) for _ in range(2))
    wrapped = nn.DataParallel(checkpoint_wrapper(nn.Sequential(torch.compile(model[0]), model[1])))
    CheckpointManager(tmp_path, ema=ema, model=wrapped).save(1)
    CheckpointManager(tmp_path, model=fresh, ema=fresh_ema).resume()
    torch.testing.assert_close((fresh.state_dict(), fresh_ema.state_dict()), (model.state_dict(), ema.state_dict()))


def test_a_quantised_layer_comes_back(tmp_path):
    bitsandbytes = pytest.importorskip("bitsandbytes")

    def quantised(seed):
        torch.manual_seed(seed)
        return bitsandbytes.nn.Linear4bit(64, 64).to("cpu")

    saved, fresh = quantised(0), quantised(0)
    saved.bias.data += 1
    CheckpointManager(tmp_path, model=saved).save(1)
    with pytest.raises(ValueError, match="of other 4-bit weights"):
        CheckpointManager(tmp_path, model=quantised(1)).resume()
    CheckpointManager(tmp_path, model=fresh).resume()
    assert torch.equal(fresh(torch.eye(64)), saved(torch.eye(64)))


def test_the_weights_open_without_us_and_the_commands_take_the_folder(tmp_path, capsys):
    loop = Loop(tmp_path).run(0, 2)
    first, second = (str(tmp_path / name) for name in saves(tmp_path))
    safetensors.torch.load_model(model := network(), f"{second}/model.safetensors")
    torch.testing.assert_close(model.state_dict(), loop.model.state_dict(), rtol=0, atol=0)
    commands = ["verify", second], ["params", second], ["diff", second, second], ["diff", first, second]
    assert [main(command) for command in commands] == [0, 0, 0, 1]
    assert "good for loading and resuming" in capsys.readouterr().out


@pytest.mark.parametrize("value", [print, lambda: 0, Holder(), collections.deque()], ids=type)
def test_what_could_not_be_loaded_is_refused_when_it_is_saved(tmp_path, value):
    with pytest.raises(TypeError, match=rf"thing\.deep\.1 is a {type(value).__name__}"):
        CheckpointManager(tmp_path, thing=Holder({"deep": [torch.ones(1), value]})).save(1)
    assert saves(tmp_path) == []


def test_loading_runs_no_code(tmp_path):
    payload = Calls(os.mkdir, tmp_path / "ran")
    (tmp_path / ".metadata").write_bytes(pickle.dumps(payload))
    with pytest.raises(CorruptFileError, match="unsafe"):
        load_sharded({"w": torch.ones(1)}, tmp_path)
    manager = CheckpointManager(tmp_path, thing=Holder(1))
    saved = Path(manager.save(1))
    torch.save(payload, saved / "state/rank-0.pt")
    manifest = json.loads((saved / "checkpoint.json").read_text())
    manifest["files"]["state/rank-0.pt"] = (saved / "state/rank-0.pt").stat().st_size
    (saved / "checkpoint.json").write_text(json.dumps(manifest))
    with pytest.raises(CorruptFileError, match="unsafe"):
        manager.resume()
    assert not (tmp_path / "ran").exists()


def test_only_this_runs_saves_are_deleted_and_only_with_keep(tmp_path):
    Loop(tmp_path, keep=None).run(0, 3)
    assert len(saves(tmp_path)) == 3
    (tmp_path / "step-00000000").mkdir()
    shutil.copytree(tmp_path / "step-00000001", tmp_path / "my-best")
    with pytest.warns(TrainingWarning, match="is from another run"):
        Loop(tmp_path, keep=1, seed=1).run(0, 2)
    assert saves(tmp_path) == ["my-best", *(f"step-0000000{name}" for name in (0, 1, 2, 2.1, 3))]
    loop = Loop(tmp_path, keep=1)
    loop.run(loop.manager.resume(), 4)
    assert saves(tmp_path) == ["my-best", *(f"step-0000000{name}" for name in (0, 2.1, 4))]


def test_a_second_save_of_a_step_goes_beside_the_first(tmp_path):
    manager = CheckpointManager(tmp_path, keep=2, thing=Holder(1))
    for number, step in enumerate([1, 2, 2, 2]):
        manager.save(step, extra=number)
    assert saves(tmp_path) == [f"step-0000000{name}" for name in (1, 2, 2.1, 2.2)]
    assert (manager.resume(), manager.extra) == (2, 3)


def test_all_is_synced_before_the_rename_and_a_full_disk_loses_nothing(tmp_path, monkeypatch):
    loop = Loop(tmp_path, keep=1).run(0, 1)
    synced, fsync = [], os.fsync

    def sync(descriptor):
        if len(synced) == room:
            raise OSError(errno.ENOSPC, "No space left on device")
        synced.append((os.fstat(descriptor).st_ino, (tmp_path / "step-00000002").exists()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", sync)
    for room in range(6):  # noqa: B007 (`sync` reads it)
        synced.clear()
        with pytest.raises(OSError, match="No space"):
            loop.manager.save(2)
        assert saves(tmp_path) == ["step-00000001"]
    room, synced[:] = None, []
    saved = Path(loop.manager.save(2))
    assert set(synced[:-1]) == {(path.stat().st_ino, False) for path in [saved, *saved.rglob("*")]}
    assert synced[-1] == (tmp_path.stat().st_ino, True)


@pytest.mark.parametrize(
    "name", ["model.safetensors", "state/shared.safetensors", "state/rank-0.pt", "checkpoint.json"]
)
@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 100)])
def test_a_damaged_save_is_passed_over_but_never_the_last_one(tmp_path, name, damage):
    loop = Loop(tmp_path).run(0, 2)
    damage(tmp_path / "step-00000002" / name)
    assert not hub.verify_checkpoint(tmp_path / "step-00000002").resumable
    with pytest.warns(TrainingWarning, match=f"passed over .*step-00000002: {name}"):
        assert loop.manager.resume() == 1
    damage(tmp_path / "step-00000001" / name)
    with pytest.raises(CorruptFileError, match="No save in"):
        loop.manager.resume()


@pytest.mark.parametrize("fault", ["model", "optimizer", "names", ValueError, KeyboardInterrupt])
def test_a_resume_that_fails_changes_nothing(tmp_path, fault):
    class Refusing(Holder):
        def load_state_dict(self, state):
            if state == "saved":
                raise fault

    CheckpointManager(tmp_path, **Loop(tmp_path).run(0, 7, save=False).objects, last=Holder("saved")).save(7)
    twin = Loop(tmp_path, seed=1).run(0, 8, save=False).digest()
    other_model = nn.Linear(1, 1)
    loop = Loop(tmp_path, seed=1).run(0, 2, save=False)
    changes = {"model": other_model, "optimizer": torch.optim.AdamW(other_model.parameters()), "names": Holder()}
    objects = loop.objects | {"last": Refusing()} | ({fault: changes[fault]} if fault in changes else {})
    with pytest.raises(ValueError if fault in changes else fault):
        CheckpointManager(tmp_path, **objects).resume()
    assert loop.run(2, 8, save=False).digest() == twin


def test_bad_arguments(tmp_path):
    with pytest.raises(TypeError, match=r"runtime\.cycle"):
        CheckpointManager(tmp_path, loader=torch.utils.data.DataLoader([1]))
    with pytest.raises(ValueError, match="keep must be at least 1"):
        CheckpointManager(tmp_path, keep=0, thing=Holder())
    with pytest.raises(TypeError, match="must be an int"):
        CheckpointManager(tmp_path, thing=Holder()).save(1.5)
    with pytest.raises(ValueError, match="meta device"):
        CheckpointManager(tmp_path, model=nn.Linear(1, 1, device="meta")).save(1)


def test_a_save_of_version_1_resumes(tmp_path):
    """The sample is one step of SGD with momentum, from a weight of 1 with a gradient of 2. Never write it again."""
    from toolkit.runtime import cycle

    model, batches = nn.Linear(1, 1, bias=False), cycle(torch.utils.data.DataLoader(range(5)))
    optimizer = torch.optim.SGD(model.parameters(), lr=9, momentum=0.5)
    manager = CheckpointManager(SAMPLE, model=model, optimizer=optimizer, batches=batches)
    assert (manager.resume(), manager.extra) == (1, {"best": 0.25})
    assert (model.weight.item(), optimizer.state[model.weight]["momentum_buffer"].item()) == (0.5, 2)
    assert (optimizer.param_groups[0]["lr"], next(batches).item()) == (0.25, 1)
    assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(7)))
    assert hub.verify_checkpoint(SAMPLE / "step-00000001").resumable

    manifest = shutil.copytree(SAMPLE, tmp_path / "later") / "step-00000001/checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    with pytest.raises(NotImplementedError, match="Upgrade training-toolkit"):
        CheckpointManager(tmp_path / "later", model=model).resume()


def test_a_string_that_looks_like_a_stored_tensor(tmp_path):
    state = {"texts": ["__tensor__:x", '__tensor__:["a", [1], "float32", "cpu", false]', '__tensor__:"x"']}
    CheckpointManager(tmp_path, holder=Holder(state)).save(1, extra=state)
    (manager := CheckpointManager(tmp_path, holder=(holder := Holder()))).resume()
    assert holder.state == manager.extra == state
