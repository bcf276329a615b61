"""The fields of each caption, such as its id or its prompt.

They lie among a record's extra fields, as a list with a dict for each caption. Whatever replaces,
reorders or narrows a record's captions gets its new extra fields from here. Those are without its
conversations, whose answers the old captions were.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

FIELD = "captions"
CONVERSATIONS = "@conversations"  # A field called `conversations` is the user's own.
ROWS = "@per_caption"  # names the fields, and the arrays, that were joined `per_caption` columns

Extra = dict[str, Any]


def are_among(names: Iterable[str]) -> bool:
    """Whether a dataset with extra fields of these names has any that go with the captions."""
    return not {FIELD, CONVERSATIONS, ROWS}.isdisjoint(names)


def stored(extra: Mapping[str, Any] | None, count: int) -> list[Any] | None:
    """Those of a record that has `count` captions. None if it has none, or they do not fit."""
    fields = extra.get(FIELD) if extra else None
    return fields if isinstance(fields, list) and len(fields) == count else None


def dicts(extra: Mapping[str, Any] | None, count: int) -> list[Extra]:
    """A dict for each of `count` captions, which is empty for one that has no fields."""
    return [one if isinstance(one, dict) else {} for one in stored(extra, count) or [{}] * count]


def without(extra: Mapping[str, Any]) -> Extra:
    """What is left of the extra fields once the captions are gone."""
    gone = {FIELD, CONVERSATIONS, ROWS, *row_names(extra)}
    return {name: value for name, value in extra.items() if name not in gone}


def row_names(extra: Mapping[str, Any]) -> list[str]:
    names = extra.get(ROWS)
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def with_row_names(extra: Extra, names: Iterable[str]) -> Extra:
    """For a copy of a joined record, in which these are to stay values of its captions."""
    return extra | {ROWS: both} if (both := sorted({*row_names(extra), *names})) else extra


def rows(extra: Extra, count: int, joined: Iterable[str] = ()) -> dict[str, list[Any]]:
    """The fields that are lists with a value for each of `count` captions."""
    found = {name: extra.get(name) for name in (*row_names(extra), *joined)}
    return {name: own for name, own in found.items() if isinstance(own, list) and len(own) == count}


def without_conversations(extra: Mapping[str, Any]) -> Extra:
    return {name: value for name, value in extra.items() if name != CONVERSATIONS}


def replaced(extra: Mapping[str, Any], fields: list[Any]) -> Extra:
    """The extra fields beside new captions, which have these fields."""
    return without(extra) | ({FIELD: fields} if any(fields) else {})


def extended(extra: Extra, count: int, fields: list[Any]) -> Extra:
    """The extra fields once captions with these fields follow the `count` that there were."""
    kept = {name: own + [None] * len(fields) for name, own in rows(extra, count).items()}
    return with_row_names(replaced(extra, dicts(extra, count) + fields) | kept, kept)


def selected(extra: Extra, count: int, numbers: Iterable[int]) -> Extra:
    """The extra fields beside the captions of these numbers, out of `count`."""
    lists, numbers = rows(extra, count, [FIELD]), list(numbers)
    narrowed = {name: [own[number] for number in numbers] for name, own in lists.items()}
    return without_conversations(extra) | narrowed


def mapped(extra: Extra, change: Callable[[Extra], Extra]) -> Extra:
    """The extra fields, with each caption's changed."""
    if not isinstance(fields := extra.get(FIELD), list):
        return extra
    return extra | {FIELD: [change(one) if isinstance(one, dict) else one for one in fields]}


def following(extra: Extra, before: list[Any] | None, old: list[str], new: list[str]) -> Extra:
    """The extra fields after a user's function has changed the captions from `old` to `new`.

    Each caption's fields follow it, or stay in place with one that was reworded. `before` is what
    `stored` gave beside `old`. A function that has changed that too knows better.
    """
    if new == old:
        return extra
    if before is None or stored(extra, len(old)) != before:
        return without(extra) | ({FIELD: extra[FIELD]} if FIELD in extra else {})
    fields = []
    for number, text in enumerate(new):
        if text in old:
            fields.append(before[old.index(text)])
        else:
            is_reworded = len(new) == len(old) and old[number] not in new
            fields.append(before[number] if is_reworded else {})
    return replaced(extra, fields)
