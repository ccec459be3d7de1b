"""Which part of a transformer a module, and an operator in it, belongs to."""

import contextlib
import re

from torch.nn import Module

from toolkit._backends.torch.dispatch import FLOAT8_MATMUL, INT8_MATMUL

# torch has no types for a transformer's parts, so this goes by module names and classes. The first match wins.
_PART_PATTERNS = {
    "router": r"router|\bshared_expert_gate\b|(moe|mlp)\w*\.gate\b",
    "experts": r"expert",
    "attention": r"attn|attention|\b(mixer|mamba|\w*shortconv)\b",
    "mlp": r"mlp|ffn|feed_?forward|densereludense|\b(fc[12]|linear[12]|intermediate|output\.dense)\b",
    "head": r"head\b|\b(cls|classifier|score|embed_out|vocab_\w+|project_in|project_out)\b",
}
# An attention module holds more than attention proper, and its operators tell the parts apart.
_PARTS_IN_ATTENTION = {
    **dict.fromkeys(["aten.mm", "aten.addmm", FLOAT8_MATMUL, INT8_MATMUL, "toolkit.quantised_linear"], "projections"),
    "aten.convolution": "other",
}


def part_of_operator(operator: str, part_of_module: str) -> str:
    if operator == "toolkit.chunked_loss":  # it runs after the model has returned
        return "head"
    return _PARTS_IN_ATTENTION.get(operator, part_of_module) if part_of_module == "attention" else part_of_module


def parts_of_modules(model: Module) -> dict[Module, str]:
    """The part to which each module's own operators belong."""
    parts: dict[Module, str] = {}

    def visit(module: Module, path: str, classes: str) -> None:
        """`path` has the names on the way down to `module`, and `classes` has the names of their classes."""
        parts[module] = _part_named_in(path) or _part_named_in(classes) or "other"
        for name, child in module.named_children():
            if child not in parts:
                visit(child, f"{path}.{name.lower()}", f"{classes} {type(child).__name__.lower()}")

    visit(model, "", "")
    for module in list(parts):
        # A transformers model knows its own head, whatever that is called. Other modules have no such method.
        with contextlib.suppress(AttributeError, NotImplementedError):
            parts |= dict.fromkeys(module.get_output_embeddings().modules(), "head")  # type: ignore[operator]
    return parts


def _part_named_in(text: str) -> str | None:
    return next((part for part, pattern in _PART_PATTERNS.items() if re.search(pattern, text)), None)
