"""Telling the user about keys that the model ignores, such as misspelt sizes or another library's names for them.

transformers accepts any key and gives an absent size its default, so such a config describes another model than the
user meant. Published configs are full of keys that no model reads, so a key is reported only if it could be a size or
is nearly the name of an option that is absent.
"""

import functools
import re
from collections.abc import Mapping

from toolkit._architecture.families import FAMILIES
from toolkit._architecture.multimodal import language_model, text_section
from toolkit._architecture.renamed import is_harmless, read_keys
from toolkit._architecture.values import Values, is_number
from toolkit._base.text import abridge, printable
from toolkit._base.warnings import warn_at_caller

SIZE_NAME = re.compile(r"layer|head|dim|size|expert|kv|rank|width|depth|vocab|hidden|embd|ffn|d_ff|d_model|top_?k")
# What published configs carry beside their sizes: towers, training and generation settings, and repeats of a size.
_CLUTTER = re.compile(
    r"vision|visual|image|img|video|audio|^mm_|patch|projector|slice_config|token(s|_ids|_index)$|_ids$|batch_size"
    r"|length$|_len$|^n_(ctx|positions)$|task_specific|\.js_config$|^pooler_|ngram|^chunk_size_feed|max_window_layers"
    r"|dropout|^mtp_|^layernorm_|^time_step_|scalar$|^dim_model_base$|logits_to_keep"
)
_MOST_KEYS_EXAMINED = 1000


def warn_of_unread_keys(values: Values) -> None:
    """Warn if a config that has a formula, or whose language model has one, sets keys that its model ignores."""
    try:
        text = language_model(values) or values
    except ValueError:  # whoever counts this config says why it has no formula
        return
    model_type = text["model_type"]
    if model_type not in FAMILIES:
        return
    given = text_section(values)
    config, is_complete = read_keys(text, model_type)
    if not is_complete:
        return
    absent = {key: config.sizes_read.get(key) for key in sorted(config.keys_read) if config.spelling(key) not in given}
    known = config.keys_read | FAMILIES[model_type].defaults.keys()
    unread = {key: value for key, value in given.items() if key not in known}
    # A multimodal model reads its text's sizes from the nested config alone, even if there is none.
    unread |= {key: value for key, value in values.items() if key in absent or not given}
    unread.pop("tie_word_embeddings", None)
    has_defaults = any(size and config.values.get(key) is not None for key, size in absent.items())
    keys = suspects(unread, absent, has_defaults)
    if not all(_repeats_a_size(key, unread[key], config.sizes_read) for key in keys):
        report(model_type, keys, absent)


def suspects(unread: Values, absent: Mapping[str, object], has_defaults: bool) -> list[str]:
    """The unread keys that may have been meant to shape the model.

    Args:
        unread: The keys that the model ignores, with their values.
        absent: The keys that it reads and the config lacks.
        has_defaults: Whether a size is the family's default, as opposed to one that follows from the given sizes.
    """
    found = []
    for key, value in list(unread.items())[:_MOST_KEYS_EXAMINED]:
        name = str(key)[:100].lower()
        is_clutter = is_harmless(name) or _CLUTTER.search(name)
        if value is None or (is_clutter and not has_defaults):
            continue
        is_size = not is_clutter and _could_be_sizes(value) and (has_defaults or SIZE_NAME.search(name))
        if is_size or _is_misspelling(name, tuple(absent)):
            found.append(key)
    return found


def report(model_type: str, keys: list[str], absent: Mapping[str, object]) -> None:
    """Warn of `keys`, if there are any. `absent` has the size that was taken for each key that is a size."""
    if not keys:
        return
    defaults = [f"{key}={size}" for key, size in absent.items() if size]
    outcome = f"These sizes are not in it, and took their defaults: {abridge(defaults, 16)}. " if defaults else ""
    warn_at_caller(
        f"{printable(model_type)} ignores these keys of the config: {abridge(keys)}. "
        f"{outcome}Rename the keys as transformers spells them, or remove them"
    )


def _repeats_a_size(key: str, value: object, sizes: Mapping[str, int]) -> bool:
    """Whether the model has this size anyway, under a name such as `num_experts_per_tok` for `experts_per_token`."""
    words = set(str(key).split("_")) - {"num", "n", "size", "dim"}
    shared = {name: len(words.intersection(name.split("_"))) for name in sizes}
    most = max(1, *shared.values())
    return any(sizes[name] == value for name in sizes if shared[name] == most)


def _could_be_sizes(value: object) -> bool:
    if isinstance(value, list | tuple | Mapping):
        return any(map(is_number, value.values() if isinstance(value, Mapping) else value))
    return value >= 1 if is_number(value) else isinstance(value, str) and value.isdecimal()


@functools.lru_cache(maxsize=1024)
def _is_misspelling(name: str, keys: tuple[str, ...]) -> bool:
    import difflib

    words = name.split("_")
    for full in (key.split("_") for key in keys):  # a word is left out, as in `tie_embeddings`
        if any(words == full[:gap] + full[gap + 1 :] for gap in range(1, len(full) - 1)):
            return True
    return bool(difflib.get_close_matches(name, keys, n=1, cutoff=0.87))
