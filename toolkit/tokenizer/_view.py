"""The tokens of a sample or a batch, with those that the loss is computed on told apart."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, NamedTuple

from toolkit._base.results import Result
from toolkit._base.text import encodable, escape_html, printable, wants_colour
from toolkit.distributed import get_rank
from toolkit.tokenizer._decoders import AnyTokenizer, decoder_of
from toolkit.tokenizer._ids import IdsLike
from toolkit.tokenizer._samples import read_samples
from toolkit.tokenizer._token_texts import TokenTexts

_WIDTH = 100
_SHORTEST_FOLDED_RUN = 4
# By a token's state, which is "" in a sample without labels.
_ANSI = {"masked": "2", "trained": "32", "padding": "2;3", "": "0"}
_CSS = {
    "masked": "background:#8882;opacity:.65",
    "trained": "background:#2ea04355",
    "padding": "opacity:.4;font-style:italic",
    "": "background:#8882",
}
_BORDERS_IGNORED = (
    "attention crosses the borders between documents: with an attention_mask, eager and SDPA attention do not take "
    "them from position_ids. Leave the mask out"
)
_SPECIAL_CSS = "font-weight:bold;outline:1px solid #a371f7"


class _Cell(NamedTuple):
    """One position of a sample, or a run of equal ones."""

    position: int
    token_id: int
    token: str
    special: bool
    state: str
    other_label: str  # "→" and the label's token where that differs, as in masked language modelling; else empty
    times: str = ""  # "×" and the length of a run

    def text(self) -> str:
        token = f"«{self.token}»" if self.special else self.token
        return printable(token + self.other_label + self.times)

    def coloured(self) -> str:
        bold = ";1" if self.special else ""
        return f"\x1b[{_ANSI[self.state]}{bold}m{self.text()}\x1b[0m"

    def html(self) -> str:
        emphasis = _SPECIAL_CSS if self.special else ""
        title = f"position {self.position}, id {self.token_id} {self.state}".strip()
        separator = "<br>" if self.token.endswith("\n") else " "
        return _span(self.token + self.other_label + self.times, f"{_CSS[self.state]};{emphasis}", title) + separator


@dataclass(frozen=True, repr=False)
class TokenView(Result):
    """What `show_tokens` returns. `str()` is plain text for logs; `show()` adds colour on a terminal.

    The rows of a batch follow one another in each field.
    """

    ids: tuple[int, ...]
    tokens: tuple[str, ...]
    """The text of each. A character that takes several tokens is that of the last, and the others are empty."""
    special: tuple[bool, ...]
    targets: tuple[str | None, ...] | None
    """The token of each label, `None` where it is masked; or `None` without labels."""
    padding: tuple[int, ...] = ()
    """The positions that the attention mask leaves out."""
    row_starts: tuple[int, ...] = (0,)
    document_starts: tuple[int, ...] = ()
    """Where a packed document starts, other than at the start of its row."""
    borders_ignored: bool = False
    """Whether the batch also has an attention mask of 0 and 1, which a model follows instead of those borders."""

    @property
    def trained(self) -> int | None:
        """How many positions have a label."""
        return None if self.targets is None else sum(target is not None for target in self.targets)

    def show(self, file: IO[str] | None = None) -> None:
        """Print the view on rank 0, to stdout by default."""
        file = sys.stdout if file is None else file
        if get_rank() == 0:
            print(encodable(self._text(wants_colour(file)), file), file=file)

    def __repr__(self) -> str:
        return encodable(self._text(colour=False))

    def _repr_html_(self) -> str:
        states = ["masked", "trained"] if self.targets is not None else []
        legend = [_span(state, _CSS[state]) for state in states + ["padding"] * bool(self.padding)]
        legend.append(_span("special", _SPECIAL_CSS))
        lines = [*map(escape_html, self._headlines()), " ".join(legend)]
        for title, cells in self._sections():
            lines += [f"<b>{title}</b>"] if title else []
            lines.append("".join(cell.html() for cell in cells))
        body = "".join(f"<div>{line}</div>" for line in lines)
        return f'<div style="font-family:monospace;line-height:1.8">{body}</div>'

    def _text(self, colour: bool) -> str:
        lines = self._headlines()
        longest_row = max(end - start for start, end in itertools.pairwise([*self.row_starts, len(self.ids)]))
        digits = len(str(longest_row))
        for title, section in self._sections():
            lines += [f"── {title}"] if title else []
            for state, run in itertools.groupby(section, lambda cell: cell.state):
                margin = f"{state:8}" if state or self.padding else ""
                for cells in _wrapped(run):
                    texts = [cell.coloured() if colour else cell.text() for cell in cells]
                    lines.append(f"{margin}{cells[0].position:>{digits}}  │{'│'.join(texts)}│")
        return "\n".join(lines)

    def _headlines(self) -> list[str]:
        return [self._headline(), *[_BORDERS_IGNORED] * self.borders_ignored]

    def _headline(self) -> str:
        count = len(self.ids)
        padding = f"; {len(self.padding):,} are padding" if self.padding else ""
        if not self.targets:
            return f"{count:,} tokens{padding}"
        if not self.trained:
            return f"none of the {count:,} tokens is trained: every label is masked, so this sample gives no loss"
        headline = f"{self.trained:,} of {count:,} tokens are trained"
        if self.targets[0] == self.tokens[0]:
            headline += " (a causal model skips the first: nothing predicts it)"
        trained_padding = sum(self.targets[position] is not None for position in self.padding)
        return headline + padding + (f", and the loss is on {trained_padding:,} of those" if trained_padding else "")

    def _sections(self) -> Iterator[tuple[str, list[_Cell]]]:
        """The title and cells of each document of each row. A lone one has no title."""
        padding = set(self.padding)
        rows = list(itertools.pairwise([*self.row_starts, len(self.ids)]))
        for row, (row_start, row_end) in enumerate(rows):
            borders = [row_start, *(start for start in self.document_starts if row_start < start < row_end), row_end]
            documents = list(itertools.pairwise(borders))
            for document, (start, end) in enumerate(documents):
                titles = [f"row {row}"] if len(rows) > 1 else []
                titles += [f"document {document}"] if len(documents) > 1 else []
                cells = [self._cell(position, row_start, position in padding) for position in range(start, end)]
                yield ", ".join(titles), list(_folded(_whole_characters(cells)))

    def _cell(self, position: int, row_start: int, is_padding: bool) -> _Cell:
        token = self.tokens[position]
        target = None if self.targets is None else self.targets[position]
        if target is not None:
            state = "trained"
        elif is_padding:
            state = "padding"
        else:
            state = "" if self.targets is None else "masked"
        other_label = "" if target in (None, token) else f"→{target}"
        return _Cell(position - row_start, self.ids[position], token, self.special[position], state, other_label)


def show_tokens(
    tokenizer: AnyTokenizer, ids: IdsLike | Mapping[str, object], labels: IdsLike | None = None
) -> TokenView:
    """What the loss of a sample or a batch is computed on.

    >>> from transformers import AutoTokenizer
    >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    >>> show_tokens(tokenizer, [15496, 995, 50256], [-100, 995, 50256])
    2 of 3 tokens are trained
    masked  0  │Hello│
    trained 1  │ world│«<|endoftext|>»│

    Args:
        tokenizer: A transformers tokenizer or processor, a `tokenizers.Tokenizer` or a tiktoken encoding.
        ids: One sample's input ids. Or a dict from `encode_chat` or a collator, whose `labels`, `attention_mask` and
            `position_ids` show what is trained, what is padding, and where packed documents start.
        labels: A label for each id, not shifted, where a negative one is masked; or a mask of 0 and 1.

    Returns:
        A view that prints as text, and is drawn in colour in a notebook.

    Raises:
        TypeError: `tokenizer` is not one, or the ids or labels are not integers.
        ValueError: Bare ids are of several samples, an id is negative, or the labels differ in length.
    """
    decoder = decoder_of(tokenizer)
    samples = read_samples(ids, labels)
    token_texts = TokenTexts(decoder)
    all_ids: list[int] = []
    tokens: list[str] = []
    targets: list[str | None] = []
    padding: list[int] = []
    row_starts: list[int] = []
    document_starts: list[int] = []
    for sample in samples:
        start = len(all_ids)
        row_starts.append(start)
        padding += [start + position for position in sample.padding]
        document_starts += [start + position for position in sample.document_starts]
        texts = token_texts.in_context(sample.ids)
        for token_id, text, label in zip(sample.ids, texts, sample.labels or sample.ids, strict=True):
            if label < 0:
                targets.append(None)
            else:
                targets.append(text if label == token_id else token_texts.alone(label))
        all_ids += sample.ids
        tokens += texts
    return TokenView(
        ids=tuple(all_ids),
        tokens=tuple(tokens),
        special=tuple(token_id in decoder.special for token_id in all_ids),
        targets=None if samples[0].labels is None else tuple(targets),
        padding=tuple(padding),
        row_starts=tuple(row_starts),
        document_starts=tuple(document_starts),
        borders_ignored=any(sample.document_starts and sample.has_plain_mask for sample in samples),
    )


def _whole_characters(cells: list[_Cell]) -> Iterator[_Cell]:
    """Join the tokens of one character. If the loss starts or ends inside it, its first part shows as an ellipsis."""
    joined_from = None
    for cell, following in itertools.zip_longest(cells, cells[1:]):
        position = cell.position if joined_from is None else joined_from
        is_only_a_start = not cell.token and not cell.other_label
        if is_only_a_start and following is not None and following.state == cell.state:
            joined_from = position
            continue
        joined_from = None
        yield cell._replace(position=position, token=cell.token or "…")


def _folded(cells: Iterable[_Cell]) -> Iterator[_Cell]:
    """A run of one token, such as an image's or the padding, as one cell."""
    for _, equal_cells in itertools.groupby(cells, lambda cell: cell._replace(position=0)):
        run = list(equal_cells)
        if len(run) < _SHORTEST_FOLDED_RUN:
            yield from run
        else:
            yield run[0]._replace(times=f"×{len(run):,}")


def _wrapped(cells: Iterable[_Cell]) -> Iterator[list[_Cell]]:
    """The cells in lines that fit `_WIDTH`."""
    line: list[_Cell] = []
    width = 0
    for cell in cells:
        length = len(cell.text())
        if line and width + length > _WIDTH:
            yield line
            line = []
            width = 0
        line.append(cell)
        width += length + 1  # with the bar after it
    yield line


def _span(text: str, style: str, title: str = "") -> str:
    return f'<span title="{title}" style="white-space:pre;padding:0 1px;{style}">{escape_html(text)}</span>'
