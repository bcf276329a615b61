"""What a folder says of its own files, where the tool that wrote it left a list of them.

Hugging Face, Spark and Delta Lake all leave files behind that are no longer part of the dataset.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import unquote

from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath
from captiondb.sources.base import SourceOptions
from captiondb.sources.cells import is_whole_number
from captiondb.sources.splits import Labels
from captiondb.sources.text import TextFile, loads, parsing

_DATA = re.compile(r".*\.(arrow|parquet)|(.*/)?part-\d[^/]*")
_SCRATCH = re.compile(
    r"(^|/)(_temporary|_delta_log|_change_data|_spark_metadata)/|(^|/)_(committed|started)_"
)
_DELTA_COMMIT = re.compile(r"(.*/|)_delta_log/(\d+)\.json")
_OWN_LIST = re.compile(r"(.*/|)(state\.json|dataset_dict\.json|_committed_\d+)")
_CONFIGS = re.compile(r"\A---\s*\n(?:(?!---).*\n)*?configs:\s*\n((?:[-\s].*\n)*?)(?:---|\w)")
_YAML_LINE = re.compile(r"[-\s]*(?:(\w+):)?\s*(.*?)\s*")
_PARTITION = re.compile(r"([^=]+)=(.*)")


def stale_files(folder: AnyPath, names: list[str], options: SourceOptions) -> set[str]:
    """Those of a folder's files that its own lists rule out."""
    stale = {name for name in names if _SCRATCH.search(name)}
    data = [name for name in names if _DATA.fullmatch(name) and name not in stale]
    commits = defaultdict(list)
    for name in names if data else ():
        if commit := _DELTA_COMMIT.fullmatch(name):
            commits[commit[1]].append(TextFile(folder / name, options))
        elif own := _OWN_LIST.fullmatch(name):
            inner = [one.removeprefix(own[1]) for one in data if one.startswith(own[1])]
            file = TextFile(folder / name, options)
            with parsing(file):
                stale.update(own[1] + one for one in _ruled_out(loads(file.utf8()), inner))
    for top, log in commits.items():
        current = {top + name for name in _delta_files(log)}
        stale.update(name for name in data if name.startswith(top) and name not in current)
    return stale


def _ruled_out(listing: Any, names: list[str]) -> list[str]:
    match listing:
        case {"_data_files": list(files)}:  # `Dataset.save_to_disk`
            current = [file.get("filename") for file in files if isinstance(file, dict)]
            return [name for name in names if name not in current]
        case {"splits": list(splits)}:  # `DatasetDict.save_to_disk`
            return [name for name in names if name.partition("/")[0] not in splits]
        case {"removed": list(removed)}:  # Spark on Databricks
            return [name for name in names if name in removed]
    return []


def _delta_files(log: list[TextFile]) -> set[str]:
    """The files that a Delta table has after all its commits."""
    current: set[str] = set()
    is_plain = int(log[0].path.name.removesuffix(".json")) == 0
    for file in log:
        with parsing(file):
            for action in map(loads, filter(str.strip, file.lines())):
                match action:
                    case {"add": {"path": str(path), **details}}:
                        current.add(unquote(path))
                        is_plain &= not details.get("deletionVector")
                    case {"remove": {"path": str(path)}}:
                        current.discard(unquote(path))
    if not is_plain:
        raise CaptionDBError(
            f"{log[0].path.parent.parent} is a Delta table whose log is shortened, or that has "
            "deletion vectors. Write it out as plain Parquet, and pack that."
        )
    return current


def configured_files(folder: AnyPath, names: list[str], options: SourceOptions) -> Labels:
    """The files that the README of a Hub repository lists, with their splits, if it lists any."""
    if "README.md" not in names:
        return {}
    head = TextFile(folder / "README.md", options).head.replace("\r\n", "\n")
    configs: dict[str, Labels] = defaultdict(dict)
    patterns: dict[str, str] = {}
    for config, split, pattern in _data_files(head):
        if files := [name for name in names if fnmatchcase(name, pattern.replace("**/", "*"))]:
            configs[config] |= dict.fromkeys(files, split)
            patterns.setdefault(config, pattern)
    if len({frozenset(files) for files in configs.values()}) > 1:
        example = next(iter(patterns.values()))
        raise CaptionDBError(
            f"{folder} has several configurations (found: {', '.join(list(configs)[:20])}). Give "
            f"the folder or the files of one as the source, as in '{folder}/{example}'."
        )
    return next(iter(configs.values()), {})


def _data_files(readme: str) -> Iterator[tuple[str, str | None, str]]:
    """Each configuration's patterns, with their splits. The Hub writes this YAML in one style."""
    block = _CONFIGS.match(readme)
    config, split, top, last = "", None, "", ""
    for line in block[1].splitlines() if block else ():
        parts: Any = _YAML_LINE.fullmatch(line)
        last = parts[1] or last
        values = [one.strip(" \"'") for one in parts[2].strip("[]").split(",") if one.strip()]
        if last == "config_name":
            config, split, top = "".join(values), None, ""
        elif last == "split":
            split = "".join(values).lower()
        elif last == "data_dir":
            top = "".join(values).rstrip("/") + "/"
            yield config, None, f"{top}*"
        elif last in ("data_files", "path"):
            yield from ((config, split, top + value) for value in values)


def partition_of(file: AnyPath, top: AnyPath | None) -> tuple[AnyPath, dict[str, Any]]:
    """The columns that Hive keeps in folders such as `lang=en`, and the folder above those."""
    folder = file.parent
    cells: dict[str, Any] = {}
    while (
        top and folder not in (top, folder.parent) and (step := _PARTITION.fullmatch(folder.name))
    ):
        value = None if step[2] == "__HIVE_DEFAULT_PARTITION__" else unquote(step[2])
        cells = {
            unquote(step[1]): int(value) if value and is_whole_number(value) else value
        } | cells
        folder = folder.parent
    return folder, cells
