"""Parameters in a few groups, however deep the model is."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

_MOST_GROUPS = 16
_INDEX = re.compile(r"(?<![^._])\d+(?![^.])")


def groups_of(names: Sequence[str], sizes: Sequence[int]) -> dict[str, list[int]]:
    """The positions of the parameters, by their name with N for each index. The smallest groups are joined."""
    groups, totals = defaultdict(list), Counter[str]()
    for position, (name, size) in enumerate(zip(names, sizes, strict=True)):
        group = _INDEX.sub("N", name)
        groups[group].append(position)
        totals[group] += size
    if len(groups) > _MOST_GROUPS:
        smallest = [group for group, _ in totals.most_common()[_MOST_GROUPS - 1 :]]
        groups["other"] = [position for group in smallest for position in groups.pop(group)]
    return dict(groups)
