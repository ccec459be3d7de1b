"""The device mesh whose `with` block is active, which torch offers no public way to ask for.

Run on torch 2.6, 2.13 and 2.14.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def active_mesh() -> DeviceMesh | None:
    module = sys.modules.get("torch.distributed.device_mesh")
    stack = [] if module is None else module._mesh_resources.mesh_stack
    return stack[-1] if stack else None
