"""Ranks, logging from one of them, and file names for shards. Nothing here is a collective.

>>> get_rank()
0
"""

from __future__ import annotations

import functools
import logging
import os
import sys
from typing import TYPE_CHECKING, Any, cast

from toolkit._backends.torch.device_mesh import active_mesh
from toolkit._base.imports import is_instance

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    class _RankLogger(logging.Logger):
        def info_rank0(self, msg: object, *args: object, **kwargs: Any) -> None: ...
        def warning_rank0(self, msg: object, *args: object, **kwargs: Any) -> None: ...


__all__ = ["get_logger", "get_rank", "optimizer_name_suffix", "use_hybrid_parallel", "weight_name_suffix"]


def get_rank() -> int:
    """This process's global rank now.

    >>> is_main_process = get_rank() == 0

    Returns:
        The rank in the process group, else the value of `RANK`, else 0.

    Raises:
        ValueError: `RANK` is set to something other than an integer.
    """
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return int(dist.get_rank())
    rank = os.environ.get("RANK", "").strip() or "0"
    try:
        return max(0, int(rank))  # some launchers write -1 for "not distributed"
    except ValueError:
        raise ValueError(f"the RANK environment variable is {rank!r}; expected an integer") from None


def get_logger(name: str) -> _RankLogger:
    """`logging.getLogger(name)`, with `info_rank0` and `warning_rank0`. It sets no level and adds no handler.

    >>> get_logger("train").info_rank0("step %d", 10)

    Args:
        name: The logger's name, usually `__name__`.

    Returns:
        The logger. Its two new methods look the rank up at each call, so it may be made before the process group.
    """
    logger = logging.getLogger(name)
    # On this logger alone: `setLoggerClass` would change the loggers of every other library.
    vars(logger).update(
        info_rank0=functools.partial(_log_on_rank0, logger, logging.INFO),
        warning_rank0=functools.partial(_log_on_rank0, logger, logging.WARNING),
    )
    return cast("_RankLogger", logger)


def _log_on_rank0(
    logger: logging.Logger, level: int, msg: object, *args: object, stacklevel: int = 1, **kwargs: Any
) -> None:
    if get_rank() == 0:
        logger.log(level, msg, *args, stacklevel=stacklevel + 1, **kwargs)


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
    """This rank's place on the mesh's `tp` and `pp` dimensions, for naming its shard of the weights.

    >>> file_name = f"model_{weight_name_suffix() or 'full'}.pt"

    Args:
        mesh: By default, the one whose `with` block is active.

    Returns:
        The like of `"tp01_pp00"`, without the dimensions of size 1; `None` without a mesh.

    Raises:
        ValueError: The mesh's dimensions have no names, or this rank is not in it.
    """
    return _suffix(mesh, {"tp": "tp", "pp": "pp"})


def optimizer_name_suffix(mesh: DeviceMesh | None = None) -> str | None:
    """As `weight_name_suffix`, with the `dp_shard` or `fsdp` dimension too.

    >>> file_name = f"optimizer_{optimizer_name_suffix() or 'full'}.pt"

    Args:
        mesh: By default, the one whose `with` block is active.

    Returns:
        The like of `"tp01_pp00_shard03"`; `None` without a mesh.

    Raises:
        ValueError: The mesh's dimensions have no names, or this rank is not in it.
    """
    return _suffix(mesh, {"tp": "tp", "pp": "pp", "dp_shard": "shard", "fsdp": "shard"})


def _suffix(mesh: DeviceMesh | None, labels: dict[str, str]) -> str | None:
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
    return "_".join(f"{label}{places[name]:02d}" for name, label in labels.items() if name in places)
