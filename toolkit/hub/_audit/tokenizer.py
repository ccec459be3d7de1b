"""The tokenizer beside a model: it loads, and the model has a row for each of its ids."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

from toolkit._base.json import parse_object
from toolkit._base.text import abridge
from toolkit.hub._audit.findings import Findings, Use
from toolkit.hub._audit.model import libraries_silenced, one_line

if TYPE_CHECKING:
    from torch.nn import Module

TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
_ANY_CLASS_READS = ("tokenizer.json", "tokenizer.model", "tekken.json", "tiktoken.model")


def check_tokenizer(folder: Path, prefix: str, model: Module | None, findings: Findings) -> None:
    """`prefix` is the folder's name in messages. A trainer is given its tokenizer, so a fault stops only loading."""
    settings_file = folder / "tokenizer_config.json"
    settings = parse_object(settings_file.read_bytes(), settings_file) if settings_file.exists() else {}
    class_name = str(settings.get("tokenizer_class") or "AutoTokenizer")
    with libraries_silenced():
        import transformers

        if not any(hasattr(transformers, name) for name in (class_name, class_name.removesuffix("Fast"))):
            findings.notes.append(f"the tokenizer was not checked: transformers has no {class_name}")
            return
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, local_files_only=True
            )
            vocabulary = tokenizer.get_vocab()
        except Exception as error:  # the tokenizers library raises plain Exceptions
            lacks_a_class = model is None and (class_name == "AutoTokenizer" or "trust_remote_code" in str(error))
            if isinstance(error, ImportError) or "auto_map" in settings or lacks_a_class:
                findings.notes.append(f"the tokenizer was not checked: {one_line(error)}")
            else:
                findings.add_problem(f"the tokenizer in {prefix or './'} does not load: {one_line(error)}", Use.LOADING)
            return
    files = list(tokenizer.vocab_files_names.values())
    if files and not any((folder / name).exists() for name in {*files, *_ANY_CLASS_READS} - {settings_file.name}):
        findings.add_problem(
            f"{prefix}tokenizer.json is missing, so the tokenizer loads with no vocabulary", Use.LOADING
        )
    rows = _rows_of(model) if model is not None else None
    beyond = sorted((index, token) for token, index in vocabulary.items() if rows and index >= rows)
    if beyond:
        tokens = abridge([f"{token!r} ({index})" for index, token in beyond], 3)
        findings.add_problem(
            f"the embedding has {rows:,} rows, and none for the tokenizer's {tokens}. "
            "Call resize_token_embeddings(len(tokenizer)) before saving",
            Use.LOADING,
        )


def _rows_of(model: Module) -> int | None:
    """A model with a vision or an audio encoder may call that encoder's first layer its input embedding."""
    sizes = []
    with contextlib.suppress(AttributeError, NotImplementedError):
        sizes.append(model.get_input_embeddings().num_embeddings)  # type: ignore[operator]
    with contextlib.suppress(AttributeError, ValueError):
        sizes.append(model.config.get_text_config().vocab_size)  # type: ignore[operator, union-attr]
    return max(filter(None, sizes), default=None)
