import logging
import os
from unittest import mock

import pytest

from tests.support.ranks import run_ranks
from toolkit.distributed import get_logger, get_rank, optimizer_name_suffix, use_hybrid_parallel, weight_name_suffix


@pytest.mark.parametrize(("value", "rank"), [("3", 3), (" 2 ", 2), ("", 0), ("-1", 0)])
def test_the_rank_from_the_environment(monkeypatch, value, rank):
    monkeypatch.setenv("RANK", value)
    assert get_rank() == rank


def test_a_malformed_rank(monkeypatch):
    monkeypatch.setenv("RANK", "two")
    with pytest.raises(ValueError, match="RANK environment variable is 'two'"):
        get_rank()


def test_logging_from_rank_0(monkeypatch, caplog):
    root = logging.getLogger()
    before = list(root.handlers), root.level
    logger = get_logger("a.trainer")
    assert (list(root.handlers), root.level) == before
    assert logger is logging.getLogger("a.trainer")
    assert not hasattr(logging.getLogger("another"), "info_rank0")
    caplog.set_level(logging.INFO, "a.trainer")
    for rank in ("0", "1"):
        monkeypatch.setenv("RANK", rank)
        logger.info_rank0("step %s", rank)
        logger.warning_rank0("careful")
    assert [(record.levelname, record.message) for record in caplog.records] == [
        ("INFO", "step 0"),
        ("WARNING", "careful"),
    ]
    assert {record.funcName for record in caplog.records} == {"test_logging_from_rank_0"}


@pytest.fixture
def log(request, monkeypatch):
    """A new logger. Call `unconfigured` in the test itself, since pytest adds its handlers after the fixtures."""
    monkeypatch.setenv("RANK", "0")
    level = logging.root.level
    logging.root.setLevel(logging.WARNING)
    yield get_logger(f"{request.node.name}.child")
    logging.root.setLevel(level)


def unconfigured():
    return mock.patch.object(logging.root, "handlers", [])


@pytest.mark.parametrize(("level", "shown"), [(None, "iw"), ("INFO", "iw"), ("DEBUG", "diw"), ("ERROR", "")])
def test_info_shows_once_before_and_after_logging_is_configured(log, capsys, level, shown):
    get_logger(log.name.partition(".")[0])

    def say():
        log.debug_rank0("d"), log.info_rank0("i"), log.warning_rank0("w")
        logging.getLogger("another").info("not ours")
        return tuple(text.replace("\n", "") for text in capsys.readouterr())

    with unconfigured():
        assert say() == ("i", "w")
        assert (logging.root.handlers, logging.root.level, log.handlers, log.level) == ([], logging.WARNING, [], 0)
        logging.basicConfig(level=level, format="%(message)s")
        out, err = say()
        assert (out, err.removesuffix("not ours")) == ("", shown)
        log.parent.setLevel("WARNING")
        assert say()[1].removesuffix("not ours") == "w"


def test_a_message_is_logged_once_for_its_text(log, caplog, monkeypatch):
    log.debug_once("hidden at first")
    log.setLevel("DEBUG")
    for shape in ([1], [1], [2]):
        get_logger(log.name).warning_once("shape %s", shape)
        log.warning_rank0_once("shape %s", shape)
        log.info_once("hello")
        log.debug_once("hidden at first")
    monkeypatch.setenv("RANK", "1")
    log.warning_once("on another rank")
    assert caplog.messages == ["shape [1]", "hello", "hidden at first", "shape [2]"]
    assert {record.pathname for record in caplog.records} == {__file__}


def test_the_default_name_is_the_callers_package():
    assert eval("get_logger()", {"get_logger": get_logger, "__name__": "project.train"}).name == "project"


def test_without_a_mesh():
    assert use_hybrid_parallel() is weight_name_suffix() is optimizer_name_suffix() is None
    with pytest.raises(TypeError, match="expected a DeviceMesh"):
        weight_name_suffix({"tp": 2})


def on_each_rank():
    from torch.distributed.device_mesh import init_device_mesh

    def suffixes(**sizes):
        mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        with mesh:
            assert use_hybrid_parallel() is mesh
            assert optimizer_name_suffix() == optimizer_name_suffix(mesh)
        assert use_hybrid_parallel() is None
        return weight_name_suffix(mesh), optimizer_name_suffix(mesh)

    with pytest.raises(ValueError, match="have no names"):
        weight_name_suffix(init_device_mesh("cpu", (4,)))
    os.environ["RANK"] = "9"  # the process group wins
    meshes = [suffixes(pp=2, dp_shard=1, tp=2), suffixes(fsdp=2, tp=2), suffixes(dp_replicate=2, dp_shard=2)]
    return get_rank(), meshes


def test_real_meshes():
    ranks = run_ranks(on_each_rank, world_size=4)
    assert [rank for rank, _ in ranks] == [0, 1, 2, 3]
    assert ranks[1][1] == [("tp01_pp00", "tp01_pp00"), ("tp01", "tp01_shard00"), ("", "shard01")]
    assert ranks[2][1] == [("tp00_pp01", "tp00_pp01"), ("tp00", "tp00_shard01"), ("", "shard00")]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("variables", "rank"),
    [
        ("SLURM_PROCID=5 SLURM_NTASKS=8", 5),
        ("SLURM_PROCID=5 SLURM_NTASKS=8 LOCAL_RANK=1 WORLD_SIZE=8 NODE_RANK=1", 5),
        ("SLURM_PROCID=1 SLURM_NTASKS=2 RANK=6 LOCAL_RANK=2", 6),  # torchrun under srun
        ("SLURM_PROCID=0 OMPI_COMM_WORLD_RANK=3", 3),  # mpirun in a batch job
        ("PMI_RANK=2 RANK=-1 LOCAL_RANK=-1", 2),
        ("LOCAL_RANK=3 NODE_RANK=0 WORLD_SIZE=4", 3),  # from here on, Lightning's launchers
        ("LOCAL_RANK=3", 3),
        ("LOCAL_RANK=3 SLURM_PROCID=0 SLURM_NTASKS=1", 3),
        ("LOCAL_RANK=2 NODE_RANK=1 WORLD_SIZE=8", 6),
        ("LOCAL_RANK=0 NODE_RANK=1 WORLD_SIZE=8 SLURM_PROCID=1 SLURM_NTASKS=4", 2),
        ("LOCAL_RANK=1 NODE_RANK=1 WORLD_SIZE=8 LOCAL_WORLD_SIZE=2", 3),
    ],
)
def test_the_rank_under_each_launcher(monkeypatch, variables, rank):
    monkeypatch.setattr(os, "environ", dict(variable.split("=") for variable in variables.split()))
    assert get_rank() == rank


def test_a_rank_that_the_launcher_leaves_open_is_not_0(monkeypatch):
    monkeypatch.setattr(os, "environ", {"LOCAL_RANK": "0", "NODE_RANK": "1", "WORLD_SIZE": "8"})
    with pytest.warns(UserWarning, match="Set LOCAL_WORLD_SIZE"):
        assert get_rank() == 4


@pytest.mark.parametrize(
    ("names", "weight_files", "optimizer_files"),
    [
        (("dp_shard", "cp"), 1, 4),
        (("data_parallel", "tensor_parallel"), 2, 4),
        (("efsdp", "ep"), 2, 4),
        (("dp_replicate", "my/model"), 2, 2),
        (("replicate", "shard"), 1, 2),
        (("x", "y"), 4, 4),
    ],
    ids=str,
)
def test_only_replicas_share_a_suffix(names, weight_files, optimizer_files):
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    weights, optimizers = set(), set()
    for rank in range(4):
        dist.init_process_group("fake", rank=rank, world_size=4, store=FakeStore())
        try:
            mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
            weights.add(weight_name_suffix(mesh))
            optimizers.add(optimizer_name_suffix(mesh))
        finally:
            dist.destroy_process_group()
    assert (len(weights), len(optimizers)) == (weight_files, optimizer_files)
    assert "/" not in "".join(optimizers)
