"""Train, validation and test: every way in which a source marks them, and the one filter.

A record's split is given by its own fields, or else by the name of its annotation file, by a list
of names, by its image's folder, or by its image's name. Folders above a source do not count.
"""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, takewhile
from typing import Any, NoReturn

from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath, split_name
from captiondb.fs.retries import Unreachable
from captiondb.runtime.messages import logger
from captiondb.sources.base import ALL, SourceOptions
from captiondb.sources.names import bare, is_picture
from captiondb.sources.text import TextFile, loads, parsing

UNMARKED = "unmarked"  # stands for the split of what has none
SPLIT_CELL = "@split"  # of a row: its split, unless one of its fields gives another

_SPELLINGS = {
    **{word: word for word in ("train", "val", "test", "restval", "eval")},
    "training": "train",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "testing": "test",
    "holdout": "test",
    "evaluation": "eval",
}
_FIELD = re.compile(r"(.*[_ -])?(split([_ -]?(id|name))?|(sub)?set|partition|fold|stage|phase)")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")
_HELD_OUT = ("val", "test", "eval")
_YES, _NO = ("true", "t", "1", "1.0", "yes", "y"), ("false", "f", "0", "0.0", "no", "n")
_GLUED = re.compile(rf"(.+?)({'|'.join(sorted(_SPELLINGS, key=len, reverse=True))})(?![a-z])")
_BESIDE_A_SPLIT = re.compile(r"[\W\d_]|set|images?|imgs?|data")
_LIST_SUFFIXES = (".txt", ".lst", ".list", ".csv", ".tsv", ".json")
_MOST_LISTS = 50
_SEPARATOR = re.compile(r"[,;:|\t]")
_NAME_AND_SPLIT = re.compile(r"(.+?)[,;\s]+(\w+)")
_JSON_NAMES = re.compile(r'(?:\{\s*"(\w+)"\s*:\s*)?\[\s*["\d]')
_SPLIT_VALUE = re.compile(rf"({'|'.join(_SPELLINGS)})[_ -]?(\d+|[ab])?")  # as `val2014` or `testA`
_FLAG = re.compile(r"(?:(?:in|for)[_ ])?([a-z]+?)(?:[_ ]?(?:set|split))?")
_HUB_SHARD = re.compile(r"(?:.*/)?(\w+)-\d{5}-of-\d{5}\b[^/]*")
_NUMBERED_FOLDER = re.compile(r"\d{1,3}_(.*)")
_COUNTED = "split "  # starts a key of a filter's counter

# A label is a split's name as the source spells it, or several joined with "+".
Labels = dict[str, str | None]
SplitLists = dict[AnyPath, str | None]  # files of images' names, and the split of each, if just one


def canonical(split: str) -> str:
    split = split.strip().lower()
    return _SPELLINGS.get(split, split)


def is_split(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() in _SPELLINGS


def is_held_out(label: str) -> bool:
    return canonical(split_in(label) or "") in _HELD_OUT


def _parts(split: str | None) -> list[str]:
    parts = [part.strip().lower() for part in re.split("[+,]", split)] if split else []
    return [] if parts == [ALL] else parts


def mentions(name: str, split: str | None = None) -> list[str]:
    """The splits in a name, as it spells them. `split` may add words of the user's own."""
    own = ["_?".join(map(re.escape, part)) for part in _parts(split) if not is_split(part) and part]
    words = "|".join([*own, *_SPELLINGS])
    found = re.findall(
        rf"(?<![a-z])({words})(?:set|data|images|imgs)?(?![a-z])",
        _CAMEL_CASE.sub("_", name).lower(),
    )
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


def splits_of(paths: Collection[str], split: str | None) -> Labels:
    """By the first word that tells them apart, as `val` does in `dev/val/bullet_train`."""
    found = {path: mentions(path, split) for path in paths}
    if not any(found.values()):
        return _glued_splits(paths)
    # The Hub starts a shard's name with its split, whatever that is called.
    shards = {path: match[1].lower() for path in paths if (match := _HUB_SHARD.fullmatch(path))}
    if len(shards) == len(paths) and any(map(is_split, shards.values())) and [] in found.values():
        return dict(shards)
    columns = zip(*found.values(), strict=False)
    shared = len(list(takewhile(lambda words: len(set(words)) == 1, columns)))
    if shared and 2 * sum(len(words) > shared for words in found.values()) <= len(found):
        return dict.fromkeys(found, split_in(min(found, key=lambda p: len(found[p])), split))
    return {
        path: words[shared] if words[shared:] and (shared or _first_split(path, split)) else None
        for path, words in found.items()
    }


def _glued_splits(paths: Collection[str]) -> Labels:
    """`flickr8ktrain.txt` has one only beside the likes of `flickr8kval.txt`. `latest` has none."""
    matches = {path: match for path in paths if (match := _GLUED.match(path.lower()))}
    starts = Counter(start for start, _ in {match.groups() for match in matches.values()})
    return dict.fromkeys(paths) | {path: m[2] for path, m in matches.items() if starts[m[1]] > 1}


def _first_split(path: str, split: str | None) -> str | None:
    return split_in(next((step for step in path.split("/") if mentions(step, split)), ""), split)


def _alike(part: str, found: Collection[str]) -> set[str]:
    """Of those found, the splits that one part of --split names."""
    if part in found:  # If both are there, `dev` is not `val`.
        return {part}
    usual = {one: canonical(split_in(one) or one) for one in found}
    alike = {one for one in found if usual[one] == canonical(part)}
    if not alike and canonical(part) == "test":  # as Hugging Face has it
        return {one for one in found if usual[one] == "eval"}
    return alike


def wanted_of(source: str, found: Collection[str], split: str | None) -> set[str]:
    """The splits among those found that were asked for. Without a choice, that is all."""
    if not _parts(split):
        return set(found)
    choices = [_alike(part, found) for part in _parts(split)]
    if any(len(alike) > 1 for alike in choices):
        refuse(source, None, found)
    return set().union(*choices)


def choose_files(source: str, labels: Labels, split: str | None) -> Labels:
    """The files, sheets or keys that may hold the wanted split. Their rows may say more."""
    found = {label for label in labels.values() if label}
    if split is None and len(found) > 1:
        refuse(source, None, found)
    wanted = wanted_of(source, found, split)
    if _parts(split) and wanted and UNMARKED not in _parts(split):
        return {name: label for name, label in labels.items() if label in wanted}
    chosen = {name: label for name, label in labels.items() if label in (None, *wanted)}
    if not chosen and len(found) > 1:
        refuse(source, split, found)
    return chosen or labels


def refuse(
    source: object, split: str | None, found: Collection[str], column: str | None = None
) -> NoReturn:
    """`found` may be a `Counter`, whose counts are then shown."""
    names = sorted(found, key=lambda one: (one == UNMARKED, is_held_out(one), one != "train", one))
    if set(names) <= {UNMARKED}:
        raise CaptionDBError(f"{source} has no splits, so none is {split!r}. Drop --split.")
    if split is not None:
        raise CaptionDBError(
            f"{source} has no split {split!r} (found: {', '.join(names[:20])}). Name one with "
            f"--split, or take every record with --split {ALL}."
        )
    counted = [f"{one} ({found[one]:,})" if isinstance(found, Counter) else one for one in names]
    first = "+".join(one for one in ("train", "restval", UNMARKED) if one in names) or names[0]
    raise CaptionDBError(
        f"{source} has the splits {', '.join(counted[:20])}. Choose with --split {first}, or join "
        f"them with --split {ALL}."
        + (f" They are marked in {column!r}." if column not in (None, "split") else "")
    )


class SplitFilter:
    """Keeps the wanted split, and refuses a source that has several when none was chosen.

    Args:
        source: The source's name.
        split: What --split says.
        named: The splits that the source's files are named after.
        counter: Where the labels are counted. The parts of a source add theirs up for `finish`.
        column: The column that marks the splits, for messages.
    """

    def __init__(
        self,
        source: str,
        split: str | None,
        named: Collection[str] = (),
        counter: Counter[str] | None = None,
        column: str | None = None,
    ) -> None:
        self._source, self._split, self._column = source, split, column
        self._named = wanted_of(source, named, split)
        self._counter: Counter[str] = Counter() if counter is None else counter
        self._kept: dict[str, bool] = {}
        folder, _, name = source.rstrip("/").rpartition("/")
        own, above = split_in(name, split), folder.rpartition("/")[2].lower()
        # What has no mark is of the split that the source itself, or its folder, is called after.
        is_called_so = wanted_of(source, [own], split) if own else above in _parts(split)
        self._default = (own or above) if is_called_so and _parts(split) else UNMARKED

    def select(self, counts: Mapping[Any, int]) -> set[str | None]:
        """Return those of a whole table's labels that are wanted."""
        labels = {label: label or self._default for label in counts}
        wanted = self._wanted({one for label in labels.values() for one in label.split("+")})
        if not wanted and self._named:  # `test.json` may say where in COCO its images are from.
            wanted, labels = self._named, dict.fromkeys(counts, min(self._named))
        for label, own in labels.items():
            self._counter[_COUNTED + own] += counts[label]
        return {label for label, own in labels.items() if not wanted.isdisjoint(own.split("+"))}

    def keeps(self, label: str | None) -> bool:
        """Say whether one row of a stream is wanted."""
        label = label or self._default
        self._counter[_COUNTED + label] += 1
        if label not in self._kept:
            self._kept[label] = bool(self._wanted(label.split("+")))
            if self._split is None:
                self._require_one(list(self._counts()))
        return self._kept[label]

    def _wanted(self, found: Collection[str]) -> set[str]:
        return wanted_of(self._source, found, self._split)

    def _counts(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for key, count in self._counter.items():
            if key.startswith(_COUNTED):
                counts.update(dict.fromkeys(key.removeprefix(_COUNTED).split("+"), count))
        return counts

    def _require_one(self, found: Collection[str]) -> None:
        """What has no mark may go with training data, but not with what is held out."""
        marked = set(found) - {UNMARKED}
        is_mixed = len(marked) > 1 or (UNMARKED in found and any(map(is_held_out, marked)))
        if self._split is None and is_mixed:
            refuse(self._source, None, found, self._column)

    def finish(self) -> None:
        """Refuse what only the whole source shows, and say what was left out, once."""
        counts, self._counter = self._counts(), Counter()
        self._require_one(counts)
        if counts and not all(_alike(part, counts) for part in _parts(self._split)):
            refuse(self._source, self._split, counts)
        wanted = self._wanted(counts)
        if joined := {label for label in counts.keys() - wanted if self._kept.get(label)}:
            logger.warning("--split {} also takes {}.", self._split, " and ".join(sorted(joined)))
        if others := sorted(counts.keys() - wanted - joined):
            listed = ", ".join(f"{split} {counts[split]:,}" for split in others[:20])
            is_karpathy = "restval" in others and "train" in wanted
            hint = " To train on restval too, as is usual, use --split train+restval." * is_karpathy
            level = "WARNING" if is_karpathy or UNMARKED in others else "INFO"
            logger.log(level, "Left out the rows of other splits: {}.{}", listed, hint)


@lru_cache(4096)
def _flagged_split(column: str) -> str | None:
    """As in `test`, `in_train` or `is_training_image`. `is_valid_url` says something else."""
    flag = _FLAG.fullmatch(column.strip().lower())
    if flag and is_split(flag[1]):
        return flag[1]
    own = split_in(column[2:]) if column[:2].lower() == "is" else None
    return None if own == "valid" and not column.lower().endswith("valid") else own


def may_mark_splits(column: str) -> bool:
    """By its name alone."""
    return bool(_FIELD.fullmatch(column.lower()) or _flagged_split(column))


def _text(value: Any) -> str:
    """Without case, a closing full stop or full-width letters. A missing value is empty."""
    is_absent = value is None or (isinstance(value, float) and math.isnan(value))
    return "" if is_absent else unicodedata.normalize("NFKC", str(value)).strip(". \t").lower()


def _names_split(column: str, value: Any) -> bool:
    """By its name and its value together, as in `subset: train2014` or `split_id: 2`."""
    if not (_FIELD.fullmatch(column := column.lower()) and isinstance(value, str | int)):
        return False
    text = _text(value)
    is_word = " " not in text and split_in(text) is not None
    return is_word or (column.startswith("split") and text.isdecimal())


def _are_splits(cells: list[Any]) -> bool:
    """Under any name, and beside a few odd values. One word alone may be a class, as `train` is."""
    matches = (_SPLIT_VALUE.fullmatch(_text(one)) for one in cells if isinstance(one, str))
    words = [canonical(match[1]) for match in matches if match]
    return len(set(words)) > 1 and len(cells) <= 2 * len(words) and not all(map(is_split, cells))


@dataclass(frozen=True)
class SplitColumns:
    """How a table's rows give their splits. A column that the sample lacks counts too."""

    column: str | None = None  # that is called as one of splits is. Only flags then count.
    flags: tuple[str, ...] = ()  # columns of yes and no, such as `is_test`
    ordinary: frozenset[str] = frozenset()  # columns that the sample shows to be something else

    @classmethod
    def of(cls, values: Mapping[str, list[Any]], taken: Collection[str | None]) -> "SplitColumns":
        """`values` has each column's filled cells in a sample. Those `taken` have other roles."""
        free = {name: cells for name, cells in values.items() if cells and name not in taken}
        named = [name for name in free if name.strip().lower() == "split"] or [
            name
            for name, cells in free.items()
            if any(_names_split(name, value) for value in cells) or _are_splits(cells)
        ]
        flags = [n for n in free if _flagged_split(n) and set(map(_text, free[n])) <= {*_YES, *_NO}]
        if [name.strip().lower() for name in flags] == ["valid"]:
            flags = []  # By itself, it says that a row is sound.
        marking = {
            name
            for name, cells in free.items()
            if _FIELD.fullmatch(name.lower())
            or all(is_split(value) or isinstance(value, Mapping) for value in cells)
        }
        ordinary = (free.keys() - marking - {*named, *flags}) | set(filter(None, taken))
        column = max(named, key=lambda name: len(set(map(_text, free[name]))), default=None)
        return cls(column, tuple(flags), frozenset(ordinary))

    def label(self, cells: Mapping[str, Any]) -> str | None:
        if self.column:
            # Beside a column of splits, `is_valid` is about something else.
            flagged = (_flagged_split(n) for n in self.flags if _text(cells.get(n)) in _YES)
            held_out = [one for one in flagged if one and one != "valid" and is_held_out(one)]
            return min(held_out, default=_text(cells.get(self.column))) or cells.get(SPLIT_CELL)
        marks, flags = set(), dict.fromkeys(self.flags, False)
        for name in cells.keys() - self.ordinary - {SPLIT_CELL, "extra"}:
            value = cells[name]
            value = value.get("split") if isinstance(value, Mapping) else value
            if not isinstance(value, str | int | float) or not isinstance(name, str):
                continue
            if name.strip().lower() == "split" and _text(value):
                return _text(value)
            if is_split(value) or _names_split(name, value):
                marks.add(_text(value))
            elif _flagged_split(name) and _text(value) in _YES + _NO:
                flags[name] = _text(value) in _YES
        marks.update(str(_flagged_split(name)) for name, is_set in flags.items() if is_set)
        if flags and not marks:  # It is of the split that has no flag.
            named = {canonical(str(_flagged_split(name))) for name in flags}
            if "train" not in named:
                return "train"
            return "test" if len(named) == 1 else UNMARKED
        # A row that is marked for a test is not for training, whatever else it says.
        marks = set(filter(is_held_out, marks)) or marks
        return "+".join(sorted(marks)) or cells.get(SPLIT_CELL)


def find_lists(folder: AnyPath, names: Iterable[str], options: SourceOptions) -> Labels:
    """Those of the files that list the names in a split, as `train.txt` or `splits.json` do."""
    texts = sorted(name for name in names if name.lower().endswith(_LIST_SUFFIXES))
    words = re.compile("|".join(["split", *_SPELLINGS]), re.IGNORECASE)
    own = {name: name.rpartition("/")[2] for name in texts if words.search(name)}
    glued = _glued_splits(set(own.values()))
    labels = {name: split_in(file) or glued[file] for name, file in own.items()}
    likely = (name for name, label in labels.items() if label or "split" in own[name].lower())
    found = {}
    for name in islice(likely, _MOST_LISTS):
        try:
            if _is_list(TextFile(folder / name, options), labels[name]):
                found[name] = labels[name]
        except Unreachable:
            raise
        except CaptionDBError:  # It is then named as a file that was not read.
            continue
    return found


def _is_list(file: TextFile, own: str | None) -> bool:
    if file.head.startswith(("{", "[")):
        start = _JSON_NAMES.match(file.head)
        return bool(start and is_split(start[1] or own))
    lines = [line.strip() for line in file.head.splitlines()[:20] if line.strip()]
    if own is None:
        return len(lines) > 1 and all(map(_name_and_split, lines[1:]))
    names = (
        not _SEPARATOR.search(line) and (is_picture(line) or " " not in line) for line in lines
    )
    return bool(lines) and all(names)


def _name_and_split(line: str) -> tuple[str, str] | None:
    pair = _NAME_AND_SPLIT.fullmatch(line.strip())
    fits = pair and is_split(pair[2]) and not _SEPARATOR.search(pair[1])
    return (pair[1], pair[2].lower()) if pair and fits else None


def _entries(file: TextFile, own: str | None) -> Iterator[tuple[Any, str]]:
    """Each name, with its split."""
    if file.head.startswith(("{", "[")):
        with parsing(file):
            value = loads(file.utf8())
        for split, names in value.items() if isinstance(value, dict) else [(own, value)]:
            if isinstance(names, list):
                yield from ((name, str(split).lower()) for name in names)
    elif own:
        yield from ((line.strip(), own) for line in file.lines())
    else:
        yield from filter(None, map(_name_and_split, file.lines()))


def _steps(name: object) -> tuple[str, ...]:
    """From the file upwards, without its suffix or the zeros that pad a number."""
    *folders, file = split_name(bare(str(name).strip('"'))) or ("",)
    return (file.lstrip("0") if file.isdecimal() else file), *reversed(folders)


def _by_lists(paths: Iterable[str], lists: SplitLists, options: SourceOptions) -> list[str]:
    listed: dict[str, list[tuple[tuple[str, ...], str]]] = defaultdict(list)
    for file, own in lists.items():
        for name, split in _entries(TextFile(file, options), own):
            steps = _steps(name)
            listed[steps[0]].append((steps, split))

    def label_of(path: str) -> str:
        ours = _steps(path)
        entries = listed.get(ours[0], ())
        found = {split for theirs, split in entries if ours[: len(theirs)] == theirs[: len(ours)]}
        return "+".join(sorted(found)) or UNMARKED

    return list(map(label_of, paths)) if listed else []


def _by_folder(folders: Counter[str], split: str | None) -> dict[str, str]:
    """The split of each folder of images that has one. `folders` counts the images."""
    paths = _without_concepts(folders)
    found = splits_of(set(paths.values()), split)
    labels = {folder: label for folder, path in paths.items() if (label := found[path])}
    steps = {folder: folder.split("/") for folder in labels}
    depths = {
        folder: next((at for at, step in enumerate(steps[folder]) if label in step.lower()), 0)
        for folder, label in labels.items()
    }
    if not _parts(split) and 2 * sum(folders[folder] for folder in labels) < folders.total():
        # A few among many may be classes, such as `bullet_train`.
        own = {
            folder: _BESIDE_A_SPLIT.sub("", steps[folder][at].lower())
            for folder, at in depths.items()
        }
        labels = {folder: label for folder, label in labels.items() if is_split(own[folder])}
    above = tuple({"".join(f"{step}/" for step in steps[f][: depths[f]]) for f in labels})
    # `coco/train2017` beside `gqa/images` is a mix of datasets.
    is_mix = not all(f"{folder}/".startswith(above) for folder in folders)
    return {} if is_mix and set(map(canonical, labels.values())) == {"train"} else labels


def _without_concepts(folders: Collection[str]) -> dict[str, str]:
    """kohya's `10_val kilmer` is no split. `1_train` is one only beside the likes of `2_test`."""
    steps = {step for folder in folders for step in folder.split("/")}
    numbered = {step: match[1] for step in steps if (match := _NUMBERED_FOLDER.fullmatch(step))}
    if len({canonical(name) for name in numbered.values() if is_split(name)}) > 1:
        numbered = {step: name for step, name in numbered.items() if not is_split(name)}
    return {
        folder: "/".join(
            step.partition("_")[0] if step in numbered else step for step in folder.split("/")
        )
        for folder in folders
    }


def by_paths(
    paths: Callable[[], Iterable[str]],
    folders: Counter[str],
    lists: SplitLists,
    options: SourceOptions,
) -> Sequence[str]:
    """The split of each image, or nothing if neither lists nor the paths tell any.

    Args:
        paths: Gives the images' paths, from below the source.
        folders: Counts the images in each of their folders.
        lists: The source's lists of names.
        options: What the user said.
    """
    if set(found := _by_lists(paths(), lists, options)) - {UNMARKED}:
        return found
    if labels := _by_folder(folders, options.split):
        return [labels.get(path.rpartition("/")[0], UNMARKED) for path in paths()]
    found = []
    for path in paths():  # Names count only if all have a split, as `COCO_val2014_1.jpg` has.
        if not (label := split_in(path.rpartition("/")[2], options.split)):
            return []
        found.append(label)
    return found
