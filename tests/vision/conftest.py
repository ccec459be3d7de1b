import os
import warnings

import numpy as np
import pytest

from toolkit.vision._text import fonts as _fonts


@pytest.fixture(autouse=True)
def _unexpected_warnings_fail():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module=r"(tests|toolkit)\.vision")
        yield


@pytest.fixture
def cjk_font():
    """CI installs the font, so there a font that is not found is a failure."""
    if os.environ.get("CI") != "true" and not any("CJK" in path for path in _fonts._installed()):
        pytest.skip("needs a CJK font (Debian: fonts-noto-cjk)")


@pytest.fixture
def rgb():
    """Noise that reaches black and white, 48 high and 64 wide."""
    pixels = np.random.default_rng(0).integers(0, 256, (48, 64, 3), dtype=np.uint8)
    pixels[0, 0], pixels[0, 1] = 0, 255
    return pixels
