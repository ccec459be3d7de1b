"""Naming a process so that another can tell, from the name alone, whether it is still running."""

import hashlib
import os
import socket
from pathlib import Path


def this_process() -> str:
    """A name of the form NODE-PID-START. The start time tells a process from a later one that got the same id."""
    pid = os.getpid()
    return f"{_this_node()}-{pid}-{_start_time(pid)}"


def is_running(process: str) -> bool | None:
    """Whether the process of that name is running; None if this one cannot see it, as on another node."""
    node, _, rest = process.partition("-")
    pid, _, start_time = rest.partition("-")
    if node != _this_node() or not pid.isdecimal():
        return None
    return _start_time(int(pid)) == start_time


def _this_node() -> str:
    """Equal for processes that can see each other: of one boot of one host, in one container, and of one user."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text(encoding="ascii")
        container = Path("/proc/self/ns/pid").readlink()
    except OSError:  # not Linux: a name that never comes again means that no process can be checked
        return os.urandom(4).hex()
    identity = f"{socket.gethostname()} {boot} {container} {os.getuid()}"
    return hashlib.sha256(identity.encode()).hexdigest()[:8]


def _start_time(pid: int) -> str | None:
    """When the process started, in clock ticks since boot; None if it has ended. The fields are in proc_pid_stat(5)."""
    try:
        status = Path(f"/proc/{pid}/stat").read_bytes()
    except OSError:
        return None
    state, *later_fields = status.rpartition(b")")[2].decode().split()  # the command before it may hold anything
    is_zombie = state == "Z"
    return None if is_zombie else later_fields[18]
