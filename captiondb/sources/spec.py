"""`SourceSpec`, which is all that detection finds out, and what the formats work with."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec

from captiondb.fs.path import AnyPath
from captiondb.runtime.messages import logger
from captiondb.sources import splits
from captiondb.sources.base import ALL, Item, Row, Skip, SourceOptions
from captiondb.sources.names import Pairing
from captiondb.sources.roles import Roles
from captiondb.sources.splits import SplitFilter, SplitLists
from captiondb.sources.text import TextFile, children_of, parsing

# A table may start with a bracket too, as in "[draft] captions" or "[1].jpg".
_JSON_START = re.compile(r'\{\s*["}]|\[\s*[\[\]{"]')
_MOST_NAMED = 10
_FEW = 4


@dataclass
class Block(Sequence[Row]):
    """Rows of a text table, by column. That is several times quicker to make and to pickle."""

    file: str
    lines: Sequence[int]
    columns: dict[str, list[str]]

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, at: Any) -> Any:
        where = f"{self.file}, line {self.lines[at]}"
        return where, {name: cells[at] for name, cells in self.columns.items() if cells[at]}


@dataclass
class Table:
    """The rows of one file, sheet or Python object, or of one folder of shards."""

    format: str
    rows: Callable[[], Iterable[Row | Skip]] = tuple  # Each call starts at the first.
    blocks: Callable[[], Iterable[Sequence[Row | Skip]]] | None = None  # the same rows, in batches
    files: list[AnyPath] = field(default_factory=list)
    base: AnyPath | None = None  # the file that images' names are relative to
    split: str | None = None  # that it is named after
    roles: Roles | None = None  # Detection chooses them, unless the format has.
    count: int | None = None  # of rows
    metadata: dict[str, Any] = field(default_factory=dict)
    image_settings: dict[str, Any] = field(default_factory=dict)  # of a packed dataset
    has_schema: bool = False  # whether every row has the same columns
    once: bool = False  # whether it is a stream, which cannot be read again
    filtered: bool = False  # whether its rows are all of the wanted split
    cells: dict[str, Any] = field(default_factory=dict)  # that its place gives to every row
    numbers: set[str] = field(default_factory=set)  # text columns of numbers, once all is read
    array_types: dict[str, Any] = field(default_factory=dict)  # of its lists of numbers, as dtypes
    left_out: list[str] = field(default_factory=list)  # masks, which lie among its pictures
    note: str = ""  # for the log
    # For a format that holds whole records. It takes the place of `rows`, in a source's only table.
    read: "Callable[[SourceSpec, SplitFilter], Source] | None" = None
    origin: Any = None  # the reader or the selection that a packed dataset's records come from
    begun: Iterator[Row | Skip] | None = None  # the rows, if detection has started on them

    def each_row(self) -> Iterator[Row | Skip]:
        rows, self.begun = self.begun or iter(self.rows()), None
        if not self.cells:
            return rows
        return (r if isinstance(r, Skip) else (r[0], {**self.cells, **r[1]}) for r in rows)


@dataclass
class SourceSpec:
    """What a source is, and how it is to be read. Readers only obey it."""

    name: str
    options: SourceOptions
    with_images: bool = True
    files: SplitLists = field(default_factory=dict)  # to read, with the splits in their names
    folder: AnyPath | None = None  # where those were found, if the user named a folder
    listing: Pairing | None = None  # of that folder, if the captions lie beside its pictures
    lists: SplitLists = field(default_factory=dict)  # of the images in each split
    unread: list[str] = field(default_factory=list)  # other files there, which may hold captions
    tables: list[Table] = field(default_factory=list)

    @property
    def format(self) -> str:
        return self.tables[0].format

    @property
    def roles(self) -> Roles:
        return next((table.roles for table in self.tables if table.roles), Roles())

    @property
    def named_splits(self) -> set[str]:
        return {table.split for table in self.tables if table.split}

    @property
    def split(self) -> str | None:
        """The split that was asked for, or that all the files are named after."""
        told = None if self.options.split == ALL else self.options.split
        named = splits.wanted_of(self.name, self.named_splits, told)
        is_named = named and all(table.split for table in self.tables)
        return "+".join(sorted(named)) if is_named else told

    def split_filter(self, counter: Any = None) -> SplitFilter:
        # New captions go to records by their ids, so there no split can leak into another.
        split = self.options.split or (None if self.with_images else ALL)
        return SplitFilter(
            self.name, split, self.named_splits, counter, self.roles.columns.get("split")
        )

    def announce(self) -> None:
        """Say what was taken for what, and what was passed over, before any slow work begins."""
        options, roles = self.options, self.roles
        choices = [f"{role} column {name!r}" for role, name in roles.columns.items()]
        choices += filter(None, (self.tables[0].note, self.split and f"split {self.split!r}"))
        verb, details = "Reading" if options.format else "Detected", ", ".join(choices)
        logger.info("{} {}: {}{}", verb, self.format, self.name, details and f" ({details})")
        if self.unread:
            logger.info("Not read: {}.", files_text(self.unread))
        if roles.other_texts and not options.caption_column:
            names = ", ".join(map(repr, roles.other_texts[:_MOST_NAMED]))
            logger.info("Not taken as captions: {}. See --caption-column.", names)
        is_settled = options.image_column or options.keeps_columns or not self.with_images
        if roles.other_pictures and not is_settled:
            logger.warning(
                "The rows of {} have more pictures, in {}, and a record holds one. See "
                "--image-column and --keep-columns.",
                self.name,
                ", ".join(map(repr, roles.other_pictures[:_MOST_NAMED])),
            )

    def as_toml(self) -> str:
        """The settings that read the source in the same way, for --config."""
        options, columns = self.options, self.roles.columns
        settings: dict[str, Any] = {}
        ways = {(table.format, str(table.roles and table.roles.columns)) for table in self.tables}
        if len(ways) == 1:
            settings = {
                "format": self.files and self.format,
                "image-column": columns.get("image"),
                "caption-column": columns.get("caption"),
                # Only all the rows can show whether an `id` numbers them.
                "id-column": None if self.roles.id_may_be_per_row else columns.get("id"),
            }
        usual = SourceOptions().description
        for name, value in options.description.items():
            if value != usual[name]:
                settings[name.replace("_", "-")] = value
        # TOML spells these values as JSON does, but has no pairs of surrogates.
        lines = {n: f"{n} = {json.dumps(v, ensure_ascii=False)}" for n, v in settings.items() if v}
        if "caption-column" in lines and self.roles.uses_spares:
            lines["caption-column"] = (
                f"# {lines['caption-column']}  (Some rows have their captions under another name.)"
            )
        return "\n".join(lines.values())


@dataclass
class Source:
    """A source that has been opened. Its items are read once, in the order of the output."""

    spec: SourceSpec
    items: Iterable[Item | Skip]
    count: int | None = None  # of `items`, or a little more, where it is known beforehand
    # Pictures that lie there and that the source does not name.
    unlisted: list[str] = field(default_factory=list)
    within_limits: bool = False  # whether all captions and fields are known to be, and to be JSON

    @property
    def name(self) -> str:
        return self.spec.name


@dataclass
class InputFiles:
    """What a format is given: one file, or the shards in one folder. What is read of it is kept."""

    spec: SourceSpec
    paths: list[AnyPath]
    split: str | None = None  # that they are named after
    part: bytes | None = None  # the JSON to read, if that is only some of the file

    @property
    def name(self) -> str:
        return str(self.paths[0]) if len(self.paths) == 1 else self.spec.name

    @property
    def options(self) -> SourceOptions:
        return self.spec.options

    @cached_property
    def text(self) -> TextFile:
        return TextFile(self.paths[0], self.options)

    @cached_property
    def document(self) -> Any:
        """The JSON in the file, or None if neither its name nor its start says that it is JSON."""
        is_json = self.has_suffix(".json") or _JSON_START.match(self.text.head)
        with parsing(self.text):
            return children_of(msgspec.Raw(self.json())) if is_json else None

    def json(self) -> bytes:
        return self.text.utf8() if self.part is None else self.part

    def has_suffix(self, *suffixes: str) -> bool:
        return self.paths[0].name.lower().removesuffix(".gz").endswith(suffixes)

    def table(self, format: str, rows: Callable[[], Iterable[Row | Skip]], **more: Any) -> Table:
        return Table(format, rows, files=self.paths, base=self.paths[0], split=self.split, **more)


@dataclass(frozen=True)
class InputFormat:
    """A format of files. The package `formats` lists them all."""

    names: tuple[str, ...]  # for --format
    open: Callable[[InputFiles], list[Table]]
    suffixes: tuple[str, ...] = ()  # of the files that a folder is searched for, in lower case
    claims: Callable[[InputFiles], bool] | None = None  # Without it, the suffix decides.
    sharded: bool = False  # whether several files are one dataset
    comes_last: bool = False  # whether a folder's other captions come first
    # Whether a file that was found in a folder holds captions, judged by its start alone.
    has_captions: Callable[[InputFiles], bool] = lambda inputs: True

    def is_format_of(self, inputs: InputFiles) -> bool:
        return self.claims(inputs) if self.claims else inputs.has_suffix(*self.suffixes)


def files_text(names: list[str]) -> str:
    """Their names, or one name and a count where many have the same suffix."""
    kinds = defaultdict(list)
    for name in names:
        kinds[name.rpartition(".")[2].lower()].append(name)
    parts = [
        ", ".join(some) if len(some) <= _FEW else f"{len(some):,} .{suffix} files such as {some[0]}"
        for suffix, some in sorted(kinds.items(), key=lambda kind: len(kind[1]))
    ]
    return ", ".join(parts[:_MOST_NAMED]) + (" and more" if len(parts) > _MOST_NAMED else "")
