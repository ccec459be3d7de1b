"""Dotted names for the tensors in nested containers."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def with_unique_names(walk: Callable[[Callable[[object], str]], Iterable[tuple[str, T]]]) -> dict[str, T]:
    """The values that `walk(spell)` yields by name, where it writes each key on the way with `spell`.

    `{"a": {"b": x}, "a.b": y}` gives two values one name, and so does `{0: x, "0": y}`. Such names have their unusual
    keys in quotes, as in `a.b` and `'a.b'`, so that no value is lost, and no name depends on the order of the keys.
    """
    plain = list(walk(str))
    named = dict(plain)
    if len(named) == len(plain):
        return named
    uses = Counter(name for name, _ in plain)
    pairs = zip(plain, walk(_quoted), strict=True)
    named = {name if uses[name] == 1 else quoted: value for (name, value), (quoted, _) in pairs}
    if len(named) < len(plain):
        raise ValueError(f"several tensors have the name {uses.most_common(1)[0][0]!r}; rename one of them")
    return named


def _quoted(key: object) -> str:
    return key if isinstance(key, str) and key.isidentifier() else repr(key)
