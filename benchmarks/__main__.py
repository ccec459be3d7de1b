"""Run the benchmarks, each in a process of its own: `python -m benchmarks [NAME ...]`."""

import os
import platform
import subprocess
import sys
from importlib.metadata import version

NAMES = [
    "startup",
    "params",
    "tokenizer",
    "vision",
    "hub",
    "checkpoints",
    "flops",
    "memory",
    "planning",
    "checks",
    "compare",
    "throughput",
    "testing",
]


def main() -> int:
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "huggingface_hub"))
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, {libraries}")
    failed = False
    for name in sys.argv[1:] or NAMES:
        print(f"\n══ {name} ".ljust(100, "═"), end="\n\n", flush=True)
        failed |= subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
