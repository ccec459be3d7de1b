"""What is known of a tensor without loading it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from toolkit._base.results import Result


@dataclass(frozen=True)
class TensorHeader(Result):
    """A stored tensor.

    >>> TensorHeader((2, 3), "bfloat16", 12, "model.safetensors").shape
    (2, 3)

    Attributes:
        shape: Its size along each dimension.
        dtype: torch's name for its dtype.
        nbytes: The bytes that its values take.
        file: The name of the file that holds it.
        tied_to: The name of an earlier tensor whose stored values it shares, as a tied head does in a PyTorch file.
    """

    shape: tuple[int, ...]
    dtype: str
    nbytes: int
    file: str
    tied_to: str | None = field(default=None, repr=False)


def as_torch_stores_it(header: TensorHeader) -> TensorHeader:
    """torch keeps two 4-bit floats in each element of the last dimension, where safetensors counts each."""
    if header.dtype != "float4_e2m1fn":
        return header
    *leading, last = header.shape
    return replace(header, dtype="float4_e2m1fn_x2", shape=(*leading, last // 2))


def total_bytes(headers: Mapping[str, TensorHeader]) -> int:
    """The size of these tensors, with tied ones counted once."""
    return sum(header.nbytes for header in headers.values() if not header.tied_to)
