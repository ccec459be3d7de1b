"""One description for the layers of every model, and the arithmetic that counts it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

PARTS = ("projections", "attention", "mlp", "experts", "router", "head")

Pairs: TypeAlias = Literal["dense", "windowed", "causal"]
"""Which query-key pairs attention pays for: all, a whole window for each query, or those that the mask allows."""


class Linear(NamedTuple):
    """A matrix that multiplies every token. A tied one is stored by another piece."""

    part: str
    inputs: int
    outputs: int
    bias: bool = False
    tied: bool = False


class Weights(NamedTuple):
    """Parameters that take part in no matmul: embeddings, norms, depthwise convolutions."""

    size: int


class Mask(NamedTuple):
    """How far behind and ahead of itself a query sees. None is all the way."""

    behind: int | None = None
    ahead: int | None = None

    @property
    def window(self) -> int | None:
        return None if self.behind is None or self.ahead is None else self.behind + 1 + self.ahead

    def pairs(self, length: int) -> int:
        """The query-key pairs allowed: the main diagonal, and the diagonals within reach on each side."""
        pairs = length
        for reach in (self.behind, self.ahead):
            diagonals = length - 1 if reach is None else min(reach, length - 1)
            pairs += diagonals * length - diagonals * (diagonals + 1) // 2  # each is one shorter than the last
        return pairs


BIDIRECTIONAL = Mask()
CAUSAL = Mask(ahead=0)


class ChunkMask(NamedTuple):
    """A query sees the earlier tokens of its own chunk, and no others."""

    window: int  # the length of a chunk

    def pairs(self, length: int) -> int:
        whole_chunks, rest = divmod(length, self.window)
        return whole_chunks * CAUSAL.pairs(self.window) + CAUSAL.pairs(rest)


class Attention(NamedTuple):
    """Queries against keys, and the resulting weights against values."""

    heads: int
    key_size: int
    value_size: int
    mask: Mask | ChunkMask

    def multiply_adds(self, length: int, pairs: Pairs) -> int:
        keys = min(length, self.mask.window or length) if pairs == "windowed" else length
        count = self.mask.pairs(length) if pairs == "causal" else length * keys
        return count * self.heads * (self.key_size + self.value_size)


class DeltaRule(NamedTuple):
    """Gated linear attention, in the chunks of transformers' reference kernel."""

    heads: int
    key_size: int
    value_size: int
    chunk: int = 64

    def multiply_adds(self, length: int, pairs: Pairs) -> int:
        within_chunk = self.chunk * (2 * self.key_size + self.value_size)
        through_state = 3 * self.key_size * self.value_size
        return round_up(length, self.chunk) * self.heads * (within_chunk + through_state)


class StateSpace(NamedTuple):
    """Mamba-2's scan, in the chunks of transformers' reference kernel."""

    heads: int
    head_size: int
    state_size: int
    chunk: int

    def multiply_adds(self, length: int, pairs: Pairs) -> int:
        padded = round_up(length, self.chunk)
        state = self.head_size * self.state_size
        within_chunks = padded * self.chunk * (self.state_size + self.head_size)
        through_state = padded * 2 * state
        between_chunks = (padded // self.chunk + 1) ** 2 * state
        return self.heads * (within_chunks + through_state + between_chunks)


class Repeat(NamedTuple):
    """Copies of some layers. A token passes through all of them, or, if they are experts, through `chosen`."""

    copies: int
    layers: Layers
    chosen: int | None = None
    trained: bool = True  # False for layers that run without gradients, and so have no backward pass


Piece: TypeAlias = Linear | Weights | Attention | DeltaRule | StateSpace
Layers: TypeAlias = Sequence[Piece | Repeat]


class Tally(NamedTuple):
    parameters: int
    active_parameters: int
    forward_by_part: dict[str, int]
    backward: int


def tally(layers: Layers, documents: Mapping[int, int], *, pairs: Pairs) -> Tally:
    """Count a description. `documents` maps each length to the number of documents that have it."""
    tokens = sum(length * number for length, number in documents.items())
    parameters = active = backward = 0
    forward = dict.fromkeys(PARTS, 0)
    for piece, stored, visited, trained in _pieces(layers):
        size = multiply_adds = 0
        part = "attention"
        if isinstance(piece, Weights):
            size = piece.size
        elif isinstance(piece, Linear):
            matrix = piece.inputs * piece.outputs
            size += 0 if piece.tied else matrix
            size += piece.outputs if piece.bias else 0
            part = piece.part
            multiply_adds = tokens * matrix
        else:
            multiply_adds = sum(number * piece.multiply_adds(length, pairs) for length, number in documents.items())
        parameters += stored * size
        active += visited * size
        flops = 2 * visited * multiply_adds
        forward[part] += flops
        backward += 2 * flops if trained else 0
    return Tally(parameters, active, forward, backward)


def _pieces(
    layers: Layers, stored: int = 1, visited: int = 1, trained: bool = True
) -> Iterator[tuple[Piece, int, int, bool]]:
    """Each piece, with how many copies the model stores, how many a token passes through, and whether they train."""
    for piece in layers:
        if not isinstance(piece, Repeat):
            yield piece, stored, visited, trained
        elif piece.copies:
            chosen = piece.chosen or piece.copies
            yield from _pieces(piece.layers, stored * piece.copies, visited * chosen, trained and piece.trained)


def attention_by_window(layers: Layers) -> Counter[int | None]:
    """The cost of one query-key pair, summed over the layers that have each window. None is no window."""
    costs: Counter[int | None] = Counter()
    for piece, _, visited, _ in _pieces(layers):
        if isinstance(piece, Attention):
            costs[piece.mask.window] += visited * piece.multiply_adds(1, "dense")
    return costs


def never_run(layers: Layers) -> Weights:
    """Layers that a model holds, but that text does not pass through."""
    return Weights(tally(layers, {}, pairs="dense").parameters)


def round_up(number: int, multiple: int) -> int:
    return number + -number % multiple
