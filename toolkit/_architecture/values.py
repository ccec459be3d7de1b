"""Reading values from a config, with checks."""

import numbers
import reprlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias, TypeGuard

from toolkit.errors import UnsupportedModelError

Values: TypeAlias = Mapping[str, Any]
"""A config as JSON gives it. Its values are unchecked until `Config` reads them."""

MAX_SIZE = 2**63 - 1  # the largest dimension that a tensor can have


class NoFormulaError(UnsupportedModelError):
    """Says what has no formula. The caller adds the way out, since that depends on what the user passed."""


def named_class(values: Values) -> str | None:
    """The model class that a config names."""
    names = values.get("architectures") or [None]
    name = names[0] if isinstance(names, list | tuple) else names
    if name is not None and not isinstance(name, str):
        raise ValueError(f"the config's architectures is {names!r}; expected a list of class names")
    return name


def has_own_output_matrix(values: Values) -> bool:
    """Whether a T5's checkpoint is untied."""
    # transformers 5 sets `tie_word_embeddings` on every T5, and moves the file's value to `scale_decoder_outputs`.
    return values.get("tie_word_embeddings") is False or values.get("scale_decoder_outputs") is False


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def invalid_value(key: str, value: object, expected: str) -> ValueError:
    bits = value.bit_length() if isinstance(value, int) else 0
    shown = f"a number of {bits:,} bits" if bits > MAX_SIZE.bit_length() else reprlib.repr(value)
    return ValueError(f"the config's {key} is {shown}; expected {expected}")


class Config:
    """Checked access to a config's values, with a family's defaults for the absent ones."""

    def __init__(self, values: Values, defaults: Values, aliases: Mapping[str, str]) -> None:
        """`aliases` maps a key to another name for it which, as in transformers, wins where both are given."""
        self.values = {**defaults, **values}
        self.model_type: str = self.values["model_type"]
        self._spelling = {key: alias for key, alias in aliases.items() if values.get(alias) is not None}
        self.keys_read: set[str] = set()
        self.sizes_read: dict[str, int] = {}

    def spelling(self, key: str) -> str:
        """The name under which the config gives `key`."""
        return self._spelling.get(key, key)

    def get(self, key: str) -> Any:
        spelling = self.spelling(key)
        self.keys_read.update((key, spelling))
        return self.values.get(spelling)

    def size(self, key: str, otherwise: int | None = None, *, least: int = 1) -> int:
        """A whole number. `otherwise` is what null means, where it means something."""
        value = self.get(key)
        if value is None:
            if otherwise is None:
                raise UnsupportedModelError(
                    f"this {self.model_type} config leaves {key} unset, and no model runs without it; "
                    "set it, since neither estimate_flops nor trace_flops can know it"
                )
            self.sizes_read[key] = otherwise
            return otherwise
        is_scalar = hasattr(value, "__float__") and not isinstance(value, bool)
        if not is_scalar or value % 1 != 0 or value < least:  # JSON writers may turn 32 into 32.0
            raise self.invalid(key, f"a whole number of at least {least}")
        if value > MAX_SIZE:
            raise self.invalid(key, "a size that fits in 64 bits")
        self.sizes_read[key] = int(value)
        return int(value)

    def factor(self, key: str) -> float:
        """A positive number that a size is multiplied by."""
        value = self.get(key)
        if not isinstance(value, int | float) or not 0 < value < MAX_SIZE:
            raise self.invalid(key, "a positive number")
        return value

    def flag(self, key: str) -> bool:
        value = self.get(key)
        if value not in (None, False, True):
            raise self.invalid(key, "true or false")
        return bool(value)

    def indices(self, key: str) -> list[int]:
        value = self.get(key) or []
        if not isinstance(value, list | tuple) or not all(isinstance(item, int) for item in value):
            raise self.invalid(key, "a list of whole numbers")
        return list(value)

    def quotient(self, dividend: str, divisor: str) -> int:
        result, remainder = divmod(self.size(dividend), self.size(divisor))
        if remainder:
            raise self.invalid(divisor, f"a divisor of {dividend}, which is {self.size(dividend)}")
        return result

    def count_layers(
        self, kind: str, others: Collection[str], rule: Callable[[int], object], key: str = "layer_types"
    ) -> int:
        """How many layers are of `kind`: as listed under `key`, or without that list, as `rule(index)` says."""
        listed = self.get(key)
        if listed is None:
            return sum(1 for index in range(self.layers) if rule(index))
        if not isinstance(listed, list | tuple) or len(listed) != self.layers:
            raise self.invalid(key, f"a list with an entry for each of the {self.layers} layers")
        for entry in listed:
            if entry != kind and entry not in others:
                raise self.unsupported(f"{entry!r} in {key}")
        return listed.count(kind)

    def require(self, key: str, *allowed: object) -> None:
        """Refuse an option that changes the count in a way that no reader models."""
        value = self.get(key)
        if value is not None and value not in allowed:
            raise self.unsupported(f"{key}={value!r}")

    def implied(self, key: str, value: int) -> None:
        """Note a key that the model ignores since others decide it. It counts as read if it agrees with them."""
        if self.values.get(key) == value:
            self.keys_read.add(key)

    def invalid(self, key: str, expected: str) -> ValueError:
        return invalid_value(self.spelling(key), self.get(key), expected)

    def unsupported(self, what: str) -> NoFormulaError:
        return NoFormulaError(f"there is no formula for {self.model_type} with {what}")

    @property
    def hidden(self) -> int:
        return self.size("hidden_size")

    @property
    def layers(self) -> int:
        return self.size("num_hidden_layers")

    @property
    def heads(self) -> int:
        return self.size("num_attention_heads")

    @property
    def vocabulary(self) -> int:
        return self.size("vocab_size")
