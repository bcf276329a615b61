"""Train, validation and test: in the names of files and folders, and in a column.

Several splits are never joined without a refusal or a warning. Folders above a source do not count.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from itertools import takewhile
from typing import Any, NoReturn

from captiondb.errors import CaptionDBError
from captiondb.runtime.messages import logger

_SPELLINGS = {
    **{word: word for word in ("train", "val", "test", "restval", "eval")},
    "training": "train",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "testing": "test",
    "evaluation": "eval",
}
_FIELD = re.compile(r"(.*_)?(split(_?(id|name))?|(sub)?set|partition|fold|stage|phase)")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")


def canonical(split: str) -> str:
    split = split.strip().lower()
    return _SPELLINGS.get(split, split)


def is_split(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() in _SPELLINGS


def is_split_field(name: str, value: Any) -> bool:
    """By its name and its value together, as in `subset: train2014` or `split_id: 2`."""
    if not _FIELD.fullmatch(name := name.lower()):
        return False
    if isinstance(value, str):
        return " " not in value.strip() and split_in(value) is not None
    return name.startswith("split") and type(value) is int


def field_of(fields: Mapping[str, Any]) -> str:
    """The name under which one record gives its split, if it does."""
    if "split" in fields:
        return "split"
    return next((name for name, value in fields.items() if is_split_field(name, value)), "split")


def _parts(split: str | None) -> list[str]:
    return [part.strip().lower() for part in re.split("[+,]", split)] if split else []


def mentions(name: str, split: str | None = None) -> list[str]:
    """The splits in a name, as it spells them. `split` may add words of the user's own."""
    own = ["_?".join(map(re.escape, part)) for part in _parts(split) if not is_split(part) and part]
    words = "|".join([*own, *_SPELLINGS])
    found = re.findall(rf"(?<![a-z])({words})(?:set)?(?![a-z])", _CAMEL_CASE.sub("_", name).lower())
    spelled = {part.replace("_", ""): part for part in _parts(split)}
    return [spelled.get(word.replace("_", ""), word) for word in found]


def split_in(name: str, split: str | None = None) -> str | None:
    """The split of a path's last step that has any. `train_test_split.csv` is of none."""
    for step in reversed(name.split("/")):
        if found := mentions(step, split):
            return found[0] if len(set(map(canonical, found))) == 1 else None
    return None


def may_go_together(name: str, other: str) -> bool:
    """Whether two names may be of one split. People call both validation and test `eval`."""
    found = {canonical(split_in(one) or "eval") for one in (name, other)}
    return len(found - {"eval"}) < 2


def splits_of(paths: Collection[str], split: str | None) -> dict[str, str | None]:
    """By the first word that tells them apart, as `val` does in `dev/val/bullet_train`."""
    found = {path: mentions(path, split) for path in paths}
    columns = zip(*found.values(), strict=False)
    shared = len(list(takewhile(lambda words: len(set(words)) == 1, columns)))
    if shared and 2 * sum(len(words) > shared for words in found.values()) <= len(found):
        return dict.fromkeys(found, split_in(min(found, key=lambda p: len(found[p])), split))
    return {
        path: words[shared] if words[shared:] and (shared or _first_split(path, split)) else None
        for path, words in found.items()
    }


def _first_split(path: str, split: str | None) -> str | None:
    return split_in(next((step for step in path.split("/") if mentions(step, split)), ""), split)


def wanted_of(source: str, found: Collection[str], split: str) -> set[str]:
    """The splits among those found that were asked for. If both are there, `dev` is not `val`."""
    wanted: set[str] = set()
    for part in _parts(split):
        alike = {one for one in found if canonical(one) == canonical(part)}
        if not alike and canonical(part) == "test":  # as Hugging Face has it
            alike = {one for one in found if canonical(one) == "eval"}
        if len(alike) > 1 and part not in alike:
            refuse(source, None, _listed(found))
        wanted |= {part} & alike or alike
    return wanted


def choose_files(source: str, names: list[str], split: str | None) -> tuple[list[str], str | None]:
    """The files of one split, and its name. With no name, a column may still tell splits apart."""
    labels = splits_of(names, split)
    found = {label for label in labels.values() if label}
    if split is None or not found:
        if len(found) > 1:
            refuse(source, None, _listed(found))
        return names, next(iter(found), None)
    if not (wanted := wanted_of(source, found, split)):
        refuse(source, split, _listed(found))
    return [name for name in names if labels[name] in wanted], "+".join(sorted(wanted))


def is_named(source: str, split: str) -> bool:
    """Whether a source is called after this split, or lies in a folder with just that name."""
    folder, _, name = source.rstrip("/").rpartition("/")
    if own := split_in(name, split):
        return bool(wanted_of(source, [own], split))
    return folder.rpartition("/")[2].lower() in _parts(split)


def require_named(source: str, split: str | None) -> None:
    """For a source in which nothing tells splits apart."""
    if split and not is_named(source, split):
        refuse(source, split, mentions(source.rpartition("/")[2])[-1:])


def _listed(found: Collection[str]) -> list[str]:
    usual = set(map(canonical, found))
    return sorted(usual if len(usual) == len(found) else found)[:20]


def refuse(source: object, split: str | None, found: Iterable[str]) -> NoReturn:
    if not (listed := ", ".join(found)):
        raise CaptionDBError(f"{source} has no splits, so none is {split!r}. Drop --split.")
    problem = "has several splits" if split is None else f"has no split {split!r}"
    raise CaptionDBError(f"{source} {problem} (found: {listed}). Name one with --split.")


def report(source: str, counts: Counter[str], wanted: Collection[str] | None, what: str) -> None:
    """Says which splits were left out, or warns that none was."""
    others = sorted(counts.keys() - set(wanted or ()))
    listed = ", ".join(f"{split} {counts[split]:,}" for split in others[:20])
    if wanted is None and len(counts) > 1:
        logger.warning("Reading every split of {} ({}). Choose with --split.", source, listed)
    elif wanted is not None and others:
        logger.info("Left out the {} of other splits: {}.", what, listed)


class SplitFilter:
    """Keeps the rows whose split is wanted, and counts all of them in `rows`."""

    def __init__(self, source: str, split: str | None, rows: Counter[str] | None = None) -> None:
        self._source, self._split = source, split
        self._wanted = None if split is None else set(map(canonical, _parts(split)))
        self._rows: Counter[str] = Counter() if rows is None else rows

    def wants(self, value: Any) -> bool:
        return self._wanted is None or canonical(str(value)) in self._wanted

    def keeps(self, value: Any) -> bool:
        self._rows[str(value).strip().lower()] += 1
        return self.wants(value)

    def finish(self) -> None:
        rows, wanted = self._rows, self._wanted
        if wanted is not None and rows and wanted - set(map(canonical, rows)):
            refuse(self._source, self._split, _listed(rows))
        kept = sorted(filter(self.wants, rows))
        if wanted is not None and len(kept) > len(wanted):
            logger.warning("--split {} joins the rows of {}.", self._split, " and ".join(kept))
        report(self._source, rows, None if wanted is None else kept, "rows")
