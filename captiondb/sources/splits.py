"""Train, validation and test: in the names of files, and in a column."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, NoReturn

from loguru import logger

from captiondb.errors import CaptionDBError

_SPELLINGS = {
    "training": "train",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "testing": "test",
}
_SPLIT = re.compile(r"(?<![a-z])(train|val|test|restval|" + "|".join(_SPELLINGS) + r")(?![a-z])")


def split_in(name: str) -> str | None:
    """The split that a file's or folder's name mentions last."""
    found = _SPLIT.findall(name.lower())
    return _SPELLINGS.get(found[-1], found[-1]) if found else None


def _canonical(split: str) -> str:
    split = split.strip().lower()
    return _SPELLINGS.get(split, split)


def _wanted(split: str) -> set[str]:
    return {_canonical(part) for part in re.split("[+,]", split)}


def names_split(name: str, split: str) -> bool:
    """Whether a path mentions the split, or one of several joined by `+`."""
    return any(
        split_in(name) == part
        if _SPLIT.fullmatch(part)
        else re.search(rf"(?<![a-z]){re.escape(part)}(?![a-z])", name.lower())
        for part in _wanted(split)
    )


def choose_files(source: str, names: list[str], split: str | None) -> list[str]:
    """The files of one split. Several splits are never joined unasked."""
    found = sorted({mentioned for name in names if (mentioned := split_in(name))})
    if split is None:
        if len(found) > 1:
            refuse(source, None, found)
        return names
    chosen = [name for name in names if names_split(name, split)]
    if found and not chosen:
        refuse(source, split, found)
    return chosen or names  # A column may still tell the splits apart.


def refuse(source: object, split: str | None, found: Iterable[str]) -> NoReturn:
    if not (listed := ", ".join(found)):
        raise CaptionDBError(f"{source} has no splits, so none is {split!r}. Drop --split.")
    problem = "has several splits" if split is None else f"has no split {split!r}"
    raise CaptionDBError(f"{source} {problem} (found: {listed}). Name one with --split.")


class SplitFilter:
    """Keeps the rows whose split is wanted, and counts the rest."""

    def __init__(self, source: str, split: str | None) -> None:
        self._source, self._split = source, split
        self._wanted = None if split is None else _wanted(split)
        self._rows: Counter[str] = Counter()

    def keeps(self, value: Any) -> bool:
        split = _canonical(str(value))
        self._rows[split] += 1
        return self._wanted is None or split in self._wanted

    def finish(self) -> None:
        rows, wanted = self._rows, self._wanted
        if wanted is not None and rows and wanted - rows.keys():
            refuse(self._source, self._split, sorted(rows)[:20])
        others = sorted(rows.keys() - (wanted or ()))
        counts = ", ".join(f"{split} {rows[split]:,}" for split in others[:20])
        if wanted is None and len(rows) > 1:
            logger.warning("Reading every split of {} ({}). See --split.", self._source, counts)
        elif wanted is not None and others:
            logger.info("Left out the rows of other splits: {}.", counts)
