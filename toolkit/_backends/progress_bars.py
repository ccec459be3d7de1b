"""The progress bars that tqdm has open.

Run on tqdm 4.66 and 4.70.
"""

import sys
from typing import TextIO


def streams_of_open_bars() -> list[TextIO]:
    module = sys.modules.get("tqdm.std")
    bars = list(getattr(getattr(module, "tqdm", None), "_instances", ()))
    return [bar.fp for bar in bars if hasattr(bar, "fp")]  # a disabled bar has no stream
