"""Statistics and duplicates, as the page's JSON.

Their modules are imported on use: they may have kernels to compile, and the first page needs none.
"""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

from captiondb.store.base import Store
from captiondb.viewer.cards import Json, cards

_LISTED_DAMAGE = 20


class Groups(NamedTuple):
    positions: list[list[int]]
    surplus: int  # all but the first of each group
    damaged: Json


def find_statistics(store: Store, progress: Callable[[int], None]) -> Json:
    from captiondb.audit.statistics import statistics

    found = statistics(store, progress=progress)
    return found | {"damaged": _damage([damage["position"] for damage in found["damaged"]])}


def find_groups(store: Store, progress: Callable[[int], None]) -> Groups:
    from captiondb.audit.duplicates import find_duplicates

    found = find_duplicates(store, progress=progress)
    positions = [[member.position for member in group] for group in found.groups]
    damaged = _damage([damage.position for damage in found.damaged[0]])
    return Groups(positions, sum(map(len, positions)) - len(positions), damaged)


def shown_groups(store: Store, groups: Groups, numbers: range, members: range) -> Json:
    """Some members of some groups, from one batch of reads."""
    chosen = groups.positions[numbers.start : numbers.stop]
    parts = [group[members.start : members.stop] for group in chosen]
    read = iter(cards(store, [position for part in parts for position in part]))
    return {
        "count": len(groups.positions),
        "surplus": groups.surplus,
        "damaged": groups.damaged,
        "groups": [
            {"size": len(group), "cards": list(islice(read, len(part)))}
            for group, part in zip(chosen, parts, strict=True)
        ],
    }


def _damage(positions: Sequence[int]) -> Json:
    return {"count": len(positions), "positions": positions[:_LISTED_DAMAGE]}
