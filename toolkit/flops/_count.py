"""The result of counting FLOPs."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from toolkit._base.results import TabularResult
from toolkit._base.text import Table, abridge, counted


@dataclass(frozen=True)
class FlopCount(TabularResult):
    """The FLOPs of one pass over `tokens` tokens.

    >>> from toolkit.flops import estimate_flops
    >>> count = estimate_flops({"model_type": "gpt2"}, 1024)
    >>> count.parameters, count.per_token
    (124439808, 854438400.0)
    """

    forward: int
    backward: int
    recompute: int
    """Forward work that activation checkpointing does again during the backward pass."""
    tokens: int
    parameters: int
    active_parameters: int
    """All the parameters but those of the experts that a token skips."""
    by_part: Mapping[str, int] = field(hash=False)
    """`forward`, split by where it is spent."""
    convention: str
    """What was counted, in words."""
    surplus: int = 0
    """What a mixture spends, in both passes, on running experts for tokens that were not routed to them."""
    by_module: Mapping[str, int] = field(default_factory=dict, compare=False, repr=False)
    """In a trace, the forward FLOPs at and below each module that has any, by dotted name. The model's own is ""."""
    uncounted: tuple[str, ...] = ()
    """In a trace, the modules that have a weight matrix and ran, but whose work could not be seen."""
    language_model_only: bool = False
    """Whether the model also takes images or sound, whose towers are not in the FLOPs."""

    @property
    def total(self) -> int:
        """All that the hardware runs."""
        return self.forward + self.backward + self.recompute + self.surplus

    @property
    def per_token(self) -> float:
        """Forward and backward FLOPs per token. Recomputation and surplus are left out, as MFU requires."""
        return (self.forward + self.backward) / self.tokens

    @property
    def macs(self) -> int:
        """The forward pass's multiply-adds, which papers on vision often call FLOPs."""
        return self.forward // 2

    def _table(self) -> Table:
        def row(name: str, flops: int, share: str = "") -> list[str]:
            return [name, f"{flops:,}", f"{flops / self.tokens:,.0f}", share]

        rows = [row("forward", self.forward)]
        for part, flops in self.by_part.items():
            if flops:
                rows.append(row(f"  {part}", flops, f"{flops / self.forward:.1%}"))
        rows.append(row("backward", self.backward))
        if self.recompute:
            rows.append(row("recompute", self.recompute))
        if self.surplus:
            rows.append(row("surplus", self.surplus))
        rows.append(row("total", self.total))
        active = f" ({self.active_parameters:,} active)" if self.active_parameters != self.parameters else ""
        tokens = counted(self.tokens, "token")
        above = f"{self.parameters:,} parameters{active}, {tokens}, {self.per_token:,.0f} model FLOPs per token"
        if self.forward and not self.backward:
            above += f", {self.macs:,} MACs"
        return Table(["", "FLOPs", "per token", "of forward"], rows, "<>>>", [above], self._notes())

    def _notes(self) -> list[str]:
        notes = [self.convention]
        if self.surplus:
            notes.append("The surplus is experts run on tokens that were not routed to them; it is no model FLOPs.")
        if self.language_model_only:
            notes.append("This covers the language model only: no image or sound goes through its tower.")
        if self.uncounted:
            names = abridge([name or "the model itself" for name in self.uncounted])
            notes.append(f"Uncounted, since their kernels cannot be seen into: {names}")
        return notes
