"""What the readers of settings share."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from toolkit._base.json import parse_object
from toolkit._base.text import printable

Values: TypeAlias = dict[str, Any]
"""Settings as their library names them."""

_LARGEST_FILE = 2**20  # bytes


class Found(dict[str, Any]):
    """Fields of a `RunSpec`, as they are found."""

    def note(self, sentence: str) -> None:
        self["notes"] = (*self.get("notes", ()), printable(sentence))

    def leave_out(self, values: Values, *names: str) -> None:
        """Name those of these settings that are on. Each changes memory in a way that is not modelled."""
        for name in names:
            value = values.get(name)
            if is_on(value) and (value is True or value != 1):  # a size of 1 means no parallelism
                setting = f"{name}={value}" if isinstance(value, bool | int | str) else name
                self["unmodelled"] = tuple(dict.fromkeys([*self.get("unmodelled", ()), printable(setting)]))


def is_on(value: object) -> bool:
    """These files say "off" in many ways."""
    return bool(value) and str(getattr(value, "value", value)).lower() not in ("no", "none", "false", "off")


def load_values(source: Mapping[str, object] | str | os.PathLike[str]) -> Values:
    if isinstance(source, Mapping):
        return dict(source)
    import yaml

    path = Path(source).expanduser()
    with path.open("rb") as file:
        data = file.read(_LARGEST_FILE + 1)
    if len(data) > _LARGEST_FILE:
        raise ValueError(f"{path} is larger than 1 MiB; expected a file of training arguments")
    try:
        values = parse_object(data, path) if path.suffix.lower() == ".json" else yaml.safe_load(data)
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {printable(' '.join(str(error).split()))}") from None
    if not isinstance(values, dict) or not values:
        raise ValueError(f"{path} holds no settings; expected lines such as `per_device_train_batch_size: 4`")
    return {str(name): value for name, value in values.items()}
