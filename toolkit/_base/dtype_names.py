"""One name for each dtype, however it was spelt: by torch, numpy, a training config or a safetensors header."""

import functools
import re
from typing import Any

# As strings, "float" and "int" mean what they mean to torch.
_ALIASES = {
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "short": "int16",
    "int": "int32",
    "long": "int64",
    "chalf": "complex32",
    "cfloat": "complex64",
    "cdouble": "complex128",
    "float8_e4m3": "float8_e4m3fn",
    "float8_e8m0": "float8_e8m0fnu",
}
# The short spellings of training configs ("fp16", "tf32") and of safetensors headers ("F16", "U8").
_PREFIXES = {"fp": "float", "f": "float", "bf": "bfloat", "tf": "tfloat", "i": "int", "u": "uint", "c": "complex"}
_LETTERS_BEFORE_BITS = re.compile(r"^[a-z]+(?=\d)")


def dtype_name(dtype: Any) -> str:
    """The dtype as torch spells it, without `torch.`. A name that is not known comes back in lower case.

    >>> dtype_name("F16"), dtype_name("bf16"), dtype_name("torch.long")
    ('float16', 'bfloat16', 'int64')
    """
    is_numpy_dtype = isinstance(dtype, type) or hasattr(dtype, "byteorder")
    if is_numpy_dtype:
        import numpy as np

        return str(np.dtype(dtype).name)
    return _respelt(str(dtype))


@functools.lru_cache(maxsize=256)  # a walk over a model asks once for each of its tensors
def _respelt(spelling: str) -> str:
    name = spelling.strip().lower().rpartition(".")[2]
    name = _LETTERS_BEFORE_BITS.sub(lambda letters: _PREFIXES.get(letters[0], letters[0]), name)
    return _ALIASES.get(name, name)
