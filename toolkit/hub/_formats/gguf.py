"""GGUF, llama.cpp's format, through its makers' `gguf` package."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from toolkit._base.dtype_names import dtype_name
from toolkit._base.text import printable
from toolkit.errors import CorruptFileError, MissingDependencyError
from toolkit.hub._formats.base import Target, UnreadableFileError, Values, WeightsFile, read_flat
from toolkit.hub._header import TensorHeader

if TYPE_CHECKING:
    import numpy as np
    from gguf import ReaderTensor

GGUF_MAGIC = b"GGUF"
_UNQUANTISED = {"F16", "BF16", "F32", "F64", "I8", "I16", "I32", "I64"}


class GgufFile(WeightsFile):
    """A quantised tensor's dtype is the name of its quantisation, such as `Q4_K`, and it is read as float32."""

    def __init__(self, path: Path, name: str) -> None:
        super().__init__(path, name)
        try:
            import gguf
        except ImportError as error:
            raise MissingDependencyError(f"{name} is GGUF, and reading it needs: pip install gguf") from error
        try:
            reader = gguf.GGUFReader(path)
        except (IndexError, KeyError, OverflowError, ValueError) as error:
            raise _reading_error(error, name) from error
        self._is_little_endian = reader.endianess == gguf.GGUFEndian.LITTLE
        if split_count := reader.get_field("split.count"):
            self.split_count = int(split_count.contents())
        # Only numbers are kept, and not the reader's arrays, which map the file.
        self._offsets = {tensor.name: int(tensor.data_offset) for tensor in reader.tensors}
        self.headers = {tensor.name: _header(tensor, name) for tensor in reader.tensors}

    def read(self, keys: Iterable[str], target: Target) -> Iterator[tuple[str, Values]]:
        if not self._is_little_endian:
            raise UnreadableFileError(f"{self.name} is big-endian, so only its headers can be read")
        with self.open() as file:
            for key in keys:
                header = self.headers[key]
                file.seek(self._offsets[key])
                is_quantised = not header.dtype.islower()  # GGUF's own names have capitals, and torch's have none
                if is_quantised:
                    blocks = read_flat(file, header.nbytes, "uint8", self.name, as_array=True)
                    values: Values = self._dequantise(blocks, header)
                else:
                    values = read_flat(file, header.nbytes, header.dtype, self.name, as_array=target is None)
                values = values.reshape(header.shape)
                if target is not None:
                    import torch

                    values = torch.as_tensor(values, device=target)
                yield key, values

    def _dequantise(self, blocks: np.ndarray, header: TensorHeader) -> np.ndarray:
        import gguf

        rows = blocks.reshape(math.prod(header.shape[:-1]), -1)
        try:
            return gguf.dequantize(rows, gguf.GGMLQuantizationType[header.dtype])
        except NotImplementedError:
            raise UnreadableFileError(f"{self.name} holds {header.dtype}, which gguf cannot dequantise") from None


def _header(tensor: ReaderTensor, name: str) -> TensorHeader:
    kind = tensor.tensor_type.name
    shape = tuple(reversed(tensor.shape.tolist()))  # GGUF lists the fastest dimension first, and torch last
    return TensorHeader(shape, dtype_name(kind) if kind in _UNQUANTISED else kind, int(tensor.n_bytes), name)


def _reading_error(error: Exception, name: str) -> CorruptFileError:
    cause = printable(str(error)[:200])
    if "is not a valid GGMLQuantizationType" in cause or "appears to be version" in cause:
        return UnreadableFileError(f"{name} is a GGUF that this gguf package does not know ({cause}); try a newer one")
    return CorruptFileError(f"{name} is truncated or damaged: it does not hold what its GGUF header describes")
