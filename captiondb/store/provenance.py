"""How `captiondb subset` made a dataset, as its metadata records it."""

from typing import Any

import msgspec

_KEY = "captiondb.subsets"


class SubsetStep(msgspec.Struct, frozen=True):
    """One run of `subset`: what it read, the flags that chose, and what it wrote."""

    source: str
    source_count: int
    source_fingerprint: str
    flags: dict[str, int | float | str]
    count: int
    digest: str


def steps_in(metadata: dict[str, Any]) -> list[SubsetStep]:
    """The oldest first. None if someone has put something else under our key."""
    try:
        return msgspec.convert(metadata.get(_KEY, []), list[SubsetStep])
    except msgspec.ValidationError:
        return []


def with_step(metadata: dict[str, Any], step: SubsetStep) -> dict[str, Any]:
    return metadata | {_KEY: msgspec.to_builtins([*steps_in(metadata), step])}


def without_steps(metadata: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in metadata.items() if name != _KEY}
