"""The label, score and colour of each box, mask or keypoint instance."""

from __future__ import annotations

import math
import numbers
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from toolkit._base.text import abridge
from toolkit.vision._colours import read_colours, text_colour_on
from toolkit.vision._inputs import is_collection, to_builtin
from toolkit.vision._overlays.palette import class_colour
from toolkit.vision._text.labels import draw_labels, read_labels, read_scores
from toolkit.vision._text.renderer import TextRenderer
from toolkit.vision._types import (
    Colour,
    ColourLike,
    ColoursLike,
    Label,
    NamesLike,
    Pixels,
    Rectangle,
)


@dataclass(frozen=True)
class Legend:
    """Each list has an item for every shape that was passed in."""

    labels: list[Label]
    scores: list[float | None]
    colours: list[Colour]
    ignored: frozenset[int] = frozenset()  # the indices of the shapes whose class is not to be drawn

    def write(
        self,
        canvas: Pixels,
        anchors: Mapping[int, Rectangle],
        obstacles: Iterable[Rectangle],
        renderer: TextRenderer,
        centred: Container[int] = (),
    ) -> None:
        """Write each label on a background of its colour, where `draw_labels` puts it."""
        text_colours = [text_colour_on(colour) for colour in self.colours]
        draw_labels(canvas, anchors, obstacles, self.labels, self.scores, renderer, text_colours, self.colours, centred)

    def indices_to_draw(self, min_score: float | None) -> list[int]:
        """The shapes that are not ignored and reach `min_score`. A shape whose score is None is kept."""
        scores = {index: score for index, score in enumerate(self.scores) if index not in self.ignored}
        if min_score is None:
            return list(scores)
        least = read_threshold("min_score", min_score)
        if self.scores and all(score is None for score in self.scores):
            raise ValueError(f"min_score is {min_score}, but there are no scores; pass scores, or leave min_score out")
        return [index for index, score in scores.items() if score is None or score >= least]


def read_legend(
    count: int,
    noun: str,
    labels: object,
    scores: object,
    names: NamesLike | None,
    colors: ColoursLike | None,
    ignore: Container[Label] = (),
) -> Legend:
    given = read_labels(labels, count, noun)
    confidences = read_scores(scores, count, noun)
    ignored = frozenset(index for index, label in enumerate(given) if label in ignore)
    given = [None if label in ignore else label for label in given]  # such a class needs no name
    if names is None:
        return Legend(given, confidences, read_colours(colors, given, noun=noun), ignored)

    classes = _read_names(names)
    unknown = sorted({label for label in given if isinstance(label, int) and label not in classes})
    if unknown:
        raise ValueError(
            f"names has no class {abridge(unknown)}, only {abridge(list(classes))}; give a name for every class id"
            + (", or pass ignore= for one that marks no class" if noun == "classes" else "")
        )
    written: list[Label] = [classes[label] if isinstance(label, int) else label for label in given]
    if colors is None or isinstance(colors, Mapping):
        by_class = _colours_by_class(classes, colors or {})
        colors = {label: by_class[label] for label in given if label in by_class}
    return Legend(written, confidences, read_colours(colors, given, noun=noun), ignored)


def read_threshold(name: str, value: object) -> float:
    number = to_builtin(value)
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"{name} is {value!r}; expected a number")
    if math.isnan(number):
        raise ValueError(f"{name} is NaN; expected a number")
    return float(number)


def _read_names(names: NamesLike) -> dict[int, str]:
    """Names by class id, in the order of the ids."""
    if not is_collection(names) or isinstance(names, set | frozenset):
        raise TypeError(f"names must be a list of class names or a mapping such as id2label; got {names!r}")
    pairs: Iterable[tuple[Any, Any]] = names.items() if isinstance(names, Mapping) else enumerate(names)
    # COCO's categories are records that hold their own ids.
    pairs = [(item.get("id", key), item["name"]) if _is_category(item) else (key, item) for key, item in pairs]
    try:
        classes = {int(key): str(to_builtin(name)) for key, name in pairs}  # in a JSON file the ids are strings
    except ValueError:
        raise ValueError("the keys of names must be class ids; pass id2label, not label2id") from None
    return dict(sorted(classes.items()))


def _is_category(name: object) -> bool:
    if isinstance(name, Mapping) and "name" not in name:
        raise TypeError(f"names must hold strings, or COCO's categories; got {name!r}")
    return isinstance(name, Mapping)


def _colours_by_class(classes: dict[int, str], chosen: Mapping[Label, ColourLike]) -> dict[Label, ColourLike]:
    """A colour for each class under both its id and its name. The caller may have chosen one under either."""
    colours = {to_builtin(key): colour for key, colour in chosen.items()}
    by_class: dict[Label, ColourLike] = {}
    for position, (class_id, name) in enumerate(classes.items()):
        by_class[class_id] = colours.get(class_id, colours.get(name, class_colour(position)))
        by_class.setdefault(name, by_class[class_id])
    return colours | by_class
