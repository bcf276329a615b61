"""A pack's settings, from keywords and a TOML file."""

import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from captiondb.errors import CaptionDBError, UsageError
from captiondb.images.settings import ImageSettings
from captiondb.runtime.arguments import check_bytes, check_flag, check_int
from captiondb.runtime.environment import THREAD_BYTES, fitting, usable_cores
from captiondb.sources.base import SourceOptions
from captiondb.sources.text import decode

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

USUAL_SHARD_SIZE = 1_000_000_000  # where there must be shards, and nothing gives their size

_COUNT_OR_SHARE = re.compile(r"[0-9]+|[0-9]+(\.[0-9]+)? ?%")


@dataclass(frozen=True)
class PackSettings:
    """Everything that a pack is told, checked before any work is done."""

    source: SourceOptions
    image: ImageSettings
    workers: int | None = None
    strict: bool = False
    max_skipped: int | str | None = None
    overwrite: bool = False
    shard_size: int | None = None
    ray: str | None = None
    transform: Callable[[dict[str, Any]], Any] | None = None

    def __post_init__(self) -> None:
        if self.workers is not None:
            check_int("workers", self.workers, 0)
        if not (self.transform is None or callable(self.transform)):
            raise TypeError(f"transform must be callable, not {self.transform!r}")
        if not isinstance(self.ray, str | None):
            raise TypeError(f"ray must be 'local' or an address, not {self.ray!r}")
        if self.source.keeps_columns and (self.ray is not None or self.transform is not None):
            raise UsageError(
                "--keep-columns and --masks work neither with --ray nor with a transform. Pack "
                "without those, or write the columns with a ColumnWriter."
            )
        if self.max_skipped is not None and not _COUNT_OR_SHARE.fullmatch(str(self.max_skipped)):
            raise UsageError(
                f"max_skipped must be a count such as 500 or a share such as 20%, not "
                f"{self.max_skipped!r}"
            )
        check_flag("strict", self.strict)
        check_flag("overwrite", self.overwrite)

    @property
    def threads(self) -> int:
        usual = min(usable_cores(), 32)
        return fitting(usual, THREAD_BYTES) if self.workers is None else self.workers


def _names(kind: Any) -> list[str]:
    return [field.name for field in fields(kind) if field.name not in ("source", "image")]


_KNOWN = sorted([*_names(SourceOptions), *_names(ImageSettings), *_names(PackSettings), "no_exif"])


def make_settings(config: str | os.PathLike[str] | None = None, **keywords: Any) -> PackSettings:
    """Keywords win over the config file. A keyword that is None counts as not given."""
    values = _read_config(Path(config)) if config is not None else {}
    return _build(values | _normalised(keywords))


def _normalised(keywords: dict[str, Any]) -> dict[str, Any]:
    if unknown := sorted(keywords.keys() - _KNOWN):
        raise TypeError(f"unknown setting {unknown[0]!r} (known: {', '.join(_KNOWN)})")
    values = {name: value for name, value in keywords.items() if value is not None}
    if "no_exif" in values:
        check_flag("no_exif", values["no_exif"])
        values["exif"] = not values.pop("no_exif")
    if "shard_size" in values:
        values["shard_size"] = check_bytes("shard_size", values["shard_size"], 1)
    return values


def _build(values: dict[str, Any]) -> PackSettings:
    def part(kind: Any) -> dict[str, Any]:
        return {name: values[name] for name in _names(kind) if name in values}

    source, image = SourceOptions(**part(SourceOptions)), ImageSettings(**part(ImageSettings))
    return PackSettings(source, image, **part(PackSettings))


def _read_config(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(decode(path.read_bytes()))
        values = _normalised({name.replace("-", "_"): value for name, value in table.items()})
        _build(values)
    except OSError as error:
        raise CaptionDBError(f"{path} cannot be read: {error.strerror}. Check --config.") from None
    except UnicodeError as error:
        raise CaptionDBError(f"{path} cannot be decoded, as {error}. Save it as UTF-8.") from None
    except (TypeError, UsageError, tomllib.TOMLDecodeError) as error:
        raise CaptionDBError(
            f'{path}: {error}. A config holds pack\'s flags as TOML, such as codec = "jpeg".'
        ) from None
    return values
