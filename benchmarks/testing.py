"""Capturing one line, and 100 MB, beside the machinery of pytest's `capfd` fixture."""

import functools
import os
from collections.abc import Callable

from _pytest.capture import FDCapture, MultiCapture

from benchmarks.harness import growth, race
from toolkit.testing import CaptureStd

MB = 1_000_000


def printing(size: int, line: int) -> None:
    text = "x" * (line - 1)
    for _ in range(size // line):
        print(text)


def writing(size: int) -> None:
    block = b"x" * (MB - 1) + b"\n"
    for _ in range(size // MB):
        os.write(1, block)


def ours(work: Callable[[], None]) -> int:
    with CaptureStd(replay=False) as captured:
        work()
    return len(captured.out)


def capfd(work: Callable[[], None]) -> int:
    """What the fixture does, without a test session around it."""
    capture = MultiCapture(in_=None, out=FDCapture(1), err=FDCapture(2))
    capture.start_capturing()
    try:
        work()
        return len(capture.readouterr().out)
    finally:
        capture.stop_capturing()


def main() -> None:
    line = functools.partial(print, "one line")
    race("A block that prints one line", {"CaptureStd": lambda: ours(line), "capfd": lambda: capfd(line)}, repeat=21)
    loads = {
        "printed in lines of 1,000 bytes": functools.partial(printing, 100 * MB, 1000),
        "written to the descriptor a megabyte at a time": functools.partial(writing, 100 * MB),
    }
    for title, work in loads.items():
        contenders = {"CaptureStd": functools.partial(ours, work), "capfd": functools.partial(capfd, work)}
        race(f"100 MB {title}", contenders, goal=1)
    growth("Bytes captured", lambda size: lambda: ours(functools.partial(printing, size, 1000)), 10 * MB, repeat=3)


if __name__ == "__main__":
    main()
