"""Ranks, logging from one of them, and file names for shards. Nothing here is a collective.

>>> get_rank()
0
"""

from __future__ import annotations

import functools
import inspect
import logging
import os
import re
import sys
from typing import TYPE_CHECKING, Any, cast

from toolkit._backends.torch.device_mesh import active_mesh
from toolkit._base.imports import default_group, is_instance
from toolkit._base.warnings import warn_at_caller

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    class _RankLogger(logging.Logger):
        debug_rank0 = info_rank0 = warning_rank0 = logging.Logger.info
        debug_once = info_once = warning_once = warning_rank0_once = logging.Logger.info


__all__ = ["get_logger", "get_rank", "optimizer_name_suffix", "use_hybrid_parallel", "weight_name_suffix"]

# The variables in which each launcher gives the rank and the number of processes. SLURM's come last, since an mpirun
# inside a SLURM job passes them on unchanged.
_LAUNCHERS = {
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_RANK": "MV2_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "JSM_NAMESPACE_RANK": "JSM_NAMESPACE_SIZE",
    "SLURM_PROCID": "SLURM_NTASKS",
}
# The label of each known mesh dimension, in the order of a suffix. Any other dimension is labelled with its name.
_LABELS = {
    **dict.fromkeys(["tp", "tensor_parallel"], "tp"),
    **dict.fromkeys(["pp", "pipeline_parallel"], "pp"),
    **dict.fromkeys(["dp_shard", "fsdp", "efsdp"], "shard"),
}
_REPLICATED = re.compile(r".*replica.*|ddp")
# Ranks along these split the batch or the sequence. FSDP and ZeRO shard over them too, which a mesh does not show.
_DATA_PARALLEL = re.compile(r"dp(_.*)?|e?fsdp|shard|cp|sp|(data|context|sequence)(_parallel)?")


def get_rank() -> int:
    """This process's global rank now.

    >>> is_main_process = get_rank() == 0

    Returns:
        The rank in the process group. Until there is one, the rank that the launcher gave (torchrun, Accelerate,
        DeepSpeed, Lightning, srun or mpirun), and 0 without a launcher.

    Raises:
        ValueError: One of the launcher's environment variables is not an integer.
    """
    group = default_group()
    if group is not None:
        return group.rank()
    rank = _variable("RANK")
    return _rank_from_launcher() if rank is None else rank


def _rank_from_launcher() -> int:
    """The rank under a launcher that sets no `RANK`. srun and mpirun may start another launcher on each node."""
    local_rank = _variable("LOCAL_RANK")
    world_size = _variable("WORLD_SIZE")
    node, nodes = _variable("NODE_RANK"), _variable("NNODES")
    for rank_name, size_name in _LAUNCHERS.items():
        rank, size = _variable(rank_name), _variable(size_name)
        if rank is None:
            continue
        started_every_rank = local_rank is None or (local_rank <= rank and world_size in (None, size or world_size))
        if started_every_rank:
            return rank
        node, nodes = node or rank, nodes or size
        break
    local_rank = local_rank or 0
    if not node:
        return local_rank
    return node * _ranks_per_node(node, nodes, local_rank, world_size) + local_rank


def _ranks_per_node(node: int, nodes: int | None, local_rank: int, world_size: int | None) -> int:
    """Lightning's launcher does not pass this number on, but the others often leave only one possibility."""
    given = _variable("LOCAL_WORLD_SIZE")
    if given:
        return given
    total = world_size or 0
    possible = [size for size in range(local_rank + 1, total // (node + 1) + 1) if total % size == 0]
    if nodes and total // nodes in possible:
        return total // nodes
    if len(possible) != 1:
        warn_at_caller(
            "this process is not rank 0, but its exact rank is a guess until the process group exists. "
            "Set LOCAL_WORLD_SIZE to the number of processes on each node"
        )
    return max(possible, default=local_rank + 1)


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    try:
        return int(text) if text and int(text) >= 0 else None  # some launchers write -1 for "not distributed"
    except ValueError:
        raise ValueError(f"the {name} environment variable is {text!r}; expected an integer") from None


def get_logger(name: str | None = None) -> _RankLogger:
    """`logging.getLogger(name)`, with methods that log on rank 0 only, and with INFO shown by default.

    >>> log = get_logger("train")
    >>> log.setLevel("WARNING")
    >>> log.info_rank0("step %d", 10)

    It gains `debug_rank0`, `info_rank0` and `warning_rank0`, and `debug_once`, `info_once` and `warning_once` (or
    `warning_rank0_once`), which also skip a repeated message. No other logger changes, and no handler is added.

    Args:
        name: The logger's name, usually `__name__`. By default, the name of the caller's top-level package.

    Returns:
        The logger. It looks the rank up at each call, so it may be made before the process group.
    """
    caller = getattr(inspect.currentframe(), "f_back", None)
    module = caller.f_globals.get("__name__", "__main__") if caller else "__main__"
    logger = logging.getLogger(name or module.partition(".")[0])
    if "info_rank0" in vars(logger):
        return cast("_RankLogger", logger)
    # These go on the one object: `setLoggerClass` would change the loggers of every other library.
    methods = vars(logger)
    for word, level in {"debug": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING}.items():
        methods[f"{word}_rank0"] = functools.partial(_log_on_rank0, logger, level, None)
        seen: set[tuple[str, ...]] = set()
        once = methods[f"{word}_once"] = functools.partial(_log_on_rank0, logger, level, seen)
        vars(once)["cache_clear"] = seen.clear  # as transformers' has, which tests call
    methods["warning_rank0_once"] = methods["warning_once"]
    if logger is not logging.root:
        # A level and a handler of our own would outrank and double those that the user sets up later.
        methods["getEffectiveLevel"] = functools.partial(_effective_level, logger)
        methods["callHandlers"] = functools.partial(_call_handlers, logger)
        logger.setLevel(logger.level)  # clears the cache of enabled levels
    return cast("_RankLogger", logger)


def _log_on_rank0(
    logger: logging.Logger,
    level: int,
    seen: set[tuple[str, ...]] | None,
    msg: object,
    *args: object,
    stacklevel: int = 1,
    **kwargs: Any,
) -> None:
    if not logger.isEnabledFor(level) or get_rank() != 0:
        return
    if seen is not None:
        text = tuple(map(str, (msg, *args)))  # the arguments may be unhashable, or tensors that must not be kept
        if text in seen:
            return
        seen.add(text)
    logger.log(level, msg, *args, stacklevel=stacklevel + 1, **kwargs)


def _effective_level(logger: logging.Logger) -> int:
    """As in `logging`, but the root logger's default of WARNING counts as INFO."""
    while logger.parent and not logger.level:
        logger = logger.parent
    return logging.INFO if logger is logging.root and logger.level == logging.WARNING else logger.level


def _call_handlers(logger: logging.Logger, record: logging.LogRecord) -> None:
    """Without any handler, `logging` prints warnings on stderr and drops the rest. Print the rest on stdout."""
    if logger.hasHandlers() or record.levelno >= logging.WARNING:
        type(logger).callHandlers(logger, record)
    else:
        logging.StreamHandler(sys.stdout).handle(record)


def use_hybrid_parallel(mesh: DeviceMesh | None = None) -> DeviceMesh | None:
    """Find the device mesh in use.

    >>> is_parallel = use_hybrid_parallel() is not None

    Args:
        mesh: A mesh to use in place of the active one.

    Returns:
        The mesh given, else the one whose `with` block is active, else `None`.

    Raises:
        TypeError: `mesh` is not a `DeviceMesh`.
    """
    if mesh is None:
        return active_mesh()
    if not is_instance(mesh, "torch.distributed.device_mesh", "DeviceMesh"):
        raise TypeError(f"expected a DeviceMesh or None, got {type(mesh).__name__}")
    return mesh


def weight_name_suffix(mesh: DeviceMesh | None = None) -> str | None:
    """This rank's place on the mesh's model-parallel dimensions, for naming its part of the weights.

    >>> file_name = f"model_{weight_name_suffix() or 'full'}.pt"

    Args:
        mesh: By default, the one whose `with` block is active.

    Returns:
        The like of `"tp01_pp00"`, with every dimension above size 1 that is not data-parallel; `None` without a mesh.

    Raises:
        ValueError: The mesh's dimensions have no names, or this rank is not in it.
    """
    return _suffix(mesh, with_data_parallel=False)


def optimizer_name_suffix(mesh: DeviceMesh | None = None) -> str | None:
    """As `weight_name_suffix`, with the data-parallel dimensions that FSDP and ZeRO shard over too.

    >>> file_name = f"optimizer_{optimizer_name_suffix() or 'full'}.pt"

    Args:
        mesh: By default, the one whose `with` block is active.

    Returns:
        The like of `"tp01_pp00_shard03"`; `None` without a mesh.

    Raises:
        ValueError: The mesh's dimensions have no names, or this rank is not in it.
    """
    return _suffix(mesh, with_data_parallel=True)


def _suffix(mesh: DeviceMesh | None, *, with_data_parallel: bool) -> str | None:
    mesh = use_hybrid_parallel(mesh)
    if mesh is None:
        return None
    if mesh.mesh_dim_names is None:
        raise ValueError("the mesh's dimensions have no names; pass mesh_dim_names, such as ('dp_shard', 'tp')")
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise ValueError(f"rank {get_rank()} is not part of {mesh}")
    dimensions = zip(mesh.mesh_dim_names, coordinate, mesh.shape, strict=True)
    places = {name: place for name, place, size in dimensions if size > 1}
    parts = []
    for name in [name for name in _LABELS if name in places] + [name for name in places if name not in _LABELS]:
        label = _LABELS.get(name) or re.sub(r"\W", "-", name)
        is_data_parallel = _DATA_PARALLEL.fullmatch(name.lower())
        if not _REPLICATED.fullmatch(name.lower()) and (with_data_parallel or not is_data_parallel):
            parts.append(f"{label}{places[name]:02d}")
    return "_".join(parts)
