"""Starting a thread without waiting for it, which `threading` cannot do. The wait is as long as reading a few MiB.

Run on Python 3.11.
"""

import _thread
from collections.abc import Callable


def start_thread(function: Callable[[], object]) -> None:
    _thread.start_new_thread(function, ())
