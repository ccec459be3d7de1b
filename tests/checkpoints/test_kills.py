"""Runs that are killed again and again, against the run that was never stopped; and other things that take ranks."""

import errno
import os
import resource
import signal
import warnings

import pytest
import torch
import torch.distributed as dist

from tests.checkpoints.loop import Loop, fork_ranks, in_a_warm_process, network, run_scenarios
from tests.support import backends
from toolkit import hub
from toolkit.checkpoints import CheckpointManager, latest_checkpoint, load_weights

HAS_FSDP2 = backends.is_available("fsdp2")
KILLS = {None: 150, "ddp": 30} | ({"fsdp2": 30} if HAS_FSDP2 else {})
needs_fsdp2 = pytest.mark.skipif(not HAS_FSDP2, reason=backends.UNAVAILABLE)


def outcome(call, *args):
    try:
        return call(*args)
    except Exception as error:
        return error


def resharding(folder):
    def resumed(backend):
        loop = Loop(folder, backend, seed=5, scaled=False)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            step = loop.manager.resume()
        state = loop.tensors()
        loop.step()
        return step, state, [str(warning.message) for warning in caught]

    saved = fork_ranks(2, lambda: Loop(folder, "fsdp2").run(0, 2).tensors())[0]
    results = [fork_ranks(size, lambda size=size: resumed("fsdp2" if size else None))[0] for size in (3, 0)]
    folder = folder / "from one process"
    unsharded = fork_ranks(0, lambda: Loop(folder, scaled=False).run(0, 2).tensors())[0]
    return [(saved, result) for result in results] + [(unsharded, fork_ranks(2, lambda: resumed("fsdp2"))[0])]


def filling_a_sharded_model(folder):
    from torch.distributed.fsdp import fully_shard

    def fill():
        torch.manual_seed(0)
        reference, results = network().eval(), []
        torch.save({"model": reference.state_dict()}, path := folder / f"{dist.get_rank()}.pt")
        for device in ("cpu", "meta"):
            with torch.device(device):
                model = network().eval()
            fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
            load_weights(model, path)
            results.append(torch.equal(model(inputs := torch.ones(2, 6)), reference(inputs)))
        return results

    folder.mkdir()
    return fork_ranks(2, fill)


def state_of_each_rank(folder):
    def objects(seed):
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0)
        model(torch.full((2,), seed + dist.get_rank() + 1.0)).sum().backward()
        optimizer.step()
        return CheckpointManager(folder, model=model, optimizer=optimizer), optimizer.state[model.weight], optimizer

    def save_and_resume():
        manager, state, _ = objects(0)
        manager.save(1, extra=dist.get_rank())
        manager, _, optimizer = objects(10)
        manager.resume()
        return manager.extra, torch.equal(optimizer.state_dict()["state"][0]["exp_avg"], state["exp_avg"])

    return fork_ranks(2, save_and_resume), fork_ranks(1, lambda: outcome(objects(0)[0].resume))[0]


def trouble_on_one_rank(folder):
    def fail(backend):
        loop = Loop(folder / backend, backend).run(0, 1)
        errors = [outcome(loop.manager.save, 2, {"bad": print if dist.get_rank() else 0})]
        errors.append(outcome(loop.manager.save, 2 + dist.get_rank()))
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]) if dist.get_rank() else limits)
        errors.append(outcome(loop.manager.save, 2))
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        dist.barrier()
        return errors, sorted(path.name for path in (folder / backend).glob("*-*")), loop.manager.resume()

    return fork_ranks(2, lambda: [fail(backend) for backend in KILLS if backend])


def pipeline_stages(folder):
    from torch.distributed.fsdp import fully_shard

    def save():
        stage = torch.nn.ModuleDict({f"layer{dist.get_rank()}": torch.nn.Linear(2, 2)})
        mesh = dist.device_mesh.init_device_mesh("cpu", (2, 1), mesh_dim_names=("pp", "dp"))
        fully_shard(stage[f"layer{dist.get_rank()}"], mesh=mesh["dp"])
        return outcome(CheckpointManager(folder, model=stage).save, 1)

    return fork_ranks(2, save)


def two_jobs(folder):
    def job():
        seed = dist.get_rank()
        dist.destroy_process_group()  # the group only served to start them together
        Loop(folder, seed=seed).run(0, 8)
        dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=seed, world_size=2)

    fork_ranks(2, job)


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kills")
    scenarios = [state_of_each_rank, trouble_on_one_rank, two_jobs]
    scenarios += [resharding, filling_a_sharded_model, pipeline_stages] if HAS_FSDP2 else []
    return folder, in_a_warm_process(run_scenarios, folder, KILLS, scenarios)


@pytest.mark.parametrize("backend", [None, "ddp", pytest.param("fsdp2", marks=needs_fsdp2)])
def test_a_run_that_is_killed_at_random_ends_equal_to_the_bit(launch, backend):
    folder, result = launch[0] / str(backend) / "run", launch[1][backend]
    last = result["finished"][-1]
    assert result["resumed"] == [(last, digest) for digest in result["whole"]]
    assert result["finished"] == sorted(result["finished"])
    assert last > 0
    assert result["leftovers"] > 0  # so some kills came in the middle of a save
    assert sorted(path.name for path in folder.glob("*-*")) == [f"step-{last + 3:08}", f"step-{last + 4:08}"]
    newest = latest_checkpoint(folder)
    assert (newest, hub.verify_checkpoint(newest).ok) == (str(folder / f"step-{last + 4:08}"), True)
    assert load_weights(network(), newest).notes == ()


@needs_fsdp2
def test_a_save_resumes_on_another_number_of_ranks(launch):
    for saved, (step, resumed, warned) in launch[1]["resharding"]:
        assert step == 2
        torch.testing.assert_close(resumed, saved, rtol=0, atol=0)
        assert any("and resumes on" in warning for warning in warned)


@needs_fsdp2
def test_load_weights_fills_a_sharded_model(launch):
    assert launch[1]["filling_a_sharded_model"] == [[True, True]] * 2


@needs_fsdp2
def test_pipeline_stages_of_dtensors_are_refused(launch):
    assert ["pipeline parallelism" in str(error) for error in launch[1]["pipeline_stages"]] == [True, True]


def test_state_that_differs_among_ranks_is_kept_for_each(launch):
    results, on_one_rank = launch[1]["state_of_each_rank"]
    assert results == [(0, True), (1, True)]
    assert "Resume on 2 ranks" in str(on_one_rank)


def test_trouble_on_one_rank_is_an_error_on_all_and_loses_nothing(launch):
    for rank in launch[1]["trouble_on_one_rank"]:
        for errors, saves, step in rank:
            assert [type(error) for error in errors] == [TypeError, ValueError, OSError]
            assert (errors[2].errno, saves, step) == (errno.EFBIG, ["step-00000001"], 1)


def test_two_jobs_on_one_folder_each_keep_their_own_saves(launch):
    folder = launch[0] / "two_jobs"
    saves = sorted(name for name in os.listdir(folder) if name.startswith("step"))  # noqa: PTH208
    assert saves == ["step-00000007", "step-00000007.1", "step-00000008", "step-00000008.1"]
    assert all(hub.verify_checkpoint(folder / name).resumable for name in saves)
