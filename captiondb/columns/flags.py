"""`--join`, `--missing` and `--where`: what the commands do in place of `join` and `filter`."""

import json
import operator
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from captiondb.columns.joins import join
from captiondb.errors import CaptionDBError, UsageError
from captiondb.fs.urls import shown
from captiondb.sampling.captions import pairs_of, reunited
from captiondb.sampling.order import Indices
from captiondb.sampling.selection import Everything, Listed, Selection, array_hash
from captiondb.sampling.wrapping import WrappingStore, per_caption_fields
from captiondb.store import caption_fields
from captiondb.store.base import ImageId, Record, Store
from captiondb.store.read.cache_quota import CacheSettings
from captiondb.store.read.opening import open_any, open_store

_NAMED = re.compile(r"(\w+)=(.+)", re.DOTALL)
_CONDITION = re.compile(r"\s*([^<>=!]+?)\s*(<=|>=|==|!=|<|>|=)\s*([^<>=\s].*?)\s*", re.DOTALL)
_TESTS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}


class Condition(NamedTuple):
    """A comparison of an extra field with a number or a text."""

    name: str
    sign: str
    value: Any

    @staticmethod
    def parse(text: str) -> "Condition":
        if not (match := _CONDITION.fullmatch(text)):
            raise UsageError(f"--where takes a field, a sign and a value, as 'score>0.3': {text!r}")
        name, sign, value = match.groups()
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
        return Condition(name, "==" if sign == "=" else sign, value)

    def holds(self, record: Record) -> bool:
        """Not for a record without the field. For a list, if it holds for any item."""
        fields = record.extra
        if self.name not in fields and len(record.captions) == 1:
            (fields,) = caption_fields.dicts(fields, 1)
        if self.name not in fields:
            return False
        found = fields[self.name]
        return any(map(self._holds_for, found if isinstance(found, list) else [found]))

    def _holds_for(self, found: Any) -> bool:
        if isinstance(found, str) and type(self.value) in (int, float):
            with suppress(ValueError):
                found = float(found)  # A table's numbers may have been packed as text.
        try:
            return bool(_TESTS[self.sign](found, self.value))
        except TypeError:
            return False


@dataclass(frozen=True)
class JoinFlags:
    """Each of `files` is a column file, or `NAME=DATASET` for another dataset's pictures."""

    files: Sequence[str] = ()
    where: Sequence[str] = ()
    missing: str = "error"

    def __bool__(self) -> bool:
        return bool(self.files or self.where)

    def given(self) -> dict[str, int | float | str]:
        """For the record."""
        return {name: ", ".join(values) for name, values in self.shown().items() if values}

    def shown(self) -> dict[str, Sequence[str]]:
        """The values of each flag, without a URL's secrets."""
        paths, pictures = self._parts()
        files = [*map(shown, paths), *(f"{name}={shown(path)}" for name, path in pictures.items())]
        missing = [self.missing] * (self.missing != "error")
        return {"join": files, "where": self.where, "missing": missing}

    def _parts(self) -> tuple[list[str], dict[str, str]]:
        paths: list[str] = []
        pictures: dict[str, str] = {}
        for text in self.files:
            if not (match := _NAMED.fullmatch(text)) or Path(text).exists():
                paths.append(text)
            elif pictures.setdefault(match[1], match[2]) != match[2]:
                raise UsageError(f"The name {match[1]!r} is used twice in --join.")
        return paths, pictures

    def open(
        self, file: str, cache: CacheSettings | None = None, *, any_kind: bool = False
    ) -> Store:
        """The dataset with the columns joined, and only the records that pass.

        With `any_kind`, and nothing to join to it, it may be a column file.
        """
        store = (open_any if any_kind and not self.files else open_store)(file, cache=cache)
        return self.applied(store, *self.open_files(cache))

    def open_files(self, cache: CacheSettings | None = None) -> list[Store]:
        """Those of `--join`, as `applied` takes them."""
        paths, pictures = self._parts()
        return [open_any(path, cache=cache) for path in [*paths, *pictures.values()]]

    def applied(self, store: Store, *joined: Store) -> Store:
        """As `open`, of files that are open already."""
        if not self:
            return store
        conditions, (paths, pictures) = list(map(Condition.parse, self.where)), self._parts()
        files, named = joined[: len(paths)], dict(zip(pictures, joined[len(paths) :], strict=True))
        positions, calls, pairs = np.arange(store.count), "", None
        if self.files:
            selection, rows = join(Everything(store), files, named, self.missing)
            store, positions = selection.store, positions if rows is None else rows
            calls = join_call(files, named, self.missing)
        if conditions:
            selection = Listed(store, positions)
            if _are_of_captions(selection, conditions):
                pairs = _passing(pairs_of(selection).selection, conditions)
                selection = reunited(pairs)
                calls += ".pairs()"
            else:
                selection = _passing(selection, conditions)
            store, positions = selection.store, selection.positions()
        flags = [f"--{name}={value}" for name, values in self.shown().items() for value in values]
        return ChosenStore(store, positions, flags, Calls(calls, conditions, pairs))


def join_call(
    files: Sequence[Store], pictures: dict[str, Store], missing: str, orientation: str | None = None
) -> str:
    """As Python."""
    given = [repr(store.name) for store in files]
    given += [f"{name}={store.name!r}" for name, store in pictures.items()]
    given += [f"missing={missing!r}"] * (missing != "error")
    given += [f"orientation={orientation!r}"] * (orientation is not None)
    return f".join({', '.join(given)})"


def _are_of_captions(selection: Selection, conditions: list[Condition]) -> bool:
    """Whether any tests a value that each caption has, so that it keeps only some captions."""
    store, names = selection.store, {one.name for one in conditions}
    fields = store.info()["extra_fields"]
    unknown, of_captions = names - fields.keys(), names & {*per_caption_fields(store)}
    if caption_fields.ROWS in fields:
        marked = (caption_fields.row_names(record.extra) for record in selection.records())
        of_captions |= names & {*next(filter(None, marked), ())}
    if unknown and caption_fields.are_among(fields):
        for record in selection.records():
            of_captions.update(*caption_fields.dicts(record.extra, len(record.captions)))
            if of_captions >= unknown:
                break
    if unknown - of_captions:
        found = ", ".join(map(repr, [*fields, *sorted(of_captions - {*fields})]))
        raise UsageError(
            f"{store.name} has no extra field or JSON column {min(unknown - of_captions)!r} "
            f"(found: {found or 'none'}). Check --where and --join."
        )
    return bool(of_captions)


def _passing(selection: Selection, conditions: list[Condition]) -> Selection:
    records = selection.records()
    passed = np.fromiter((all(one.holds(record) for one in conditions) for record in records), bool)
    if not passed.any():
        raise CaptionDBError(
            f"No record of {selection.store.name} passes --where. Check its values."
        )
    return selection.at_rows(np.flatnonzero(passed))


class Calls(NamedTuple):
    """How a reader chooses the same: by the calls in `text`, and then a filter."""

    text: str
    conditions: list[Condition]
    pairs: Selection | None  # what that gives, if it tests each caption


class ChosenStore(WrappingStore):
    """The records at these ascending positions. `calls` and `flags` would choose the same."""

    def __init__(self, inner: Store, positions: Indices, flags: list[str], calls: Calls) -> None:
        super().__init__(inner, f"at {array_hash(positions)}")
        self._positions, self.count, self.calls = positions, len(positions), calls
        self.holds_columns, self.flags = inner.holds_columns, flags

    def inner_positions(self, positions: Indices) -> Indices:
        return self._positions[positions]

    def outer_positions(self, below: Indices) -> Indices:
        """The inverse of `inner_positions`."""
        return self._positions.searchsorted(below)

    def record_payloads(self, positions: Sequence[int]) -> list[bytes] | None:
        return self.inner.record_payloads(self._below(positions))

    def position_of(self, image_id: ImageId) -> int | None:
        if (below := self.inner.position_of(image_id)) is None:
            return None
        at = int(self._positions.searchsorted(below))
        return at if at < self.count and self._positions[at] == below else None

    def info(self) -> dict[str, Any]:
        return self.inner.info() | {"count": self.count}


def flags_of(store: Store) -> list[str]:
    """Those with which a command sees the same records."""
    return store.flags if isinstance(store, ChosenStore) else []
