"""A look at a source's first records: one pair is shown, and the captions are held to common sense.

It only warns. Captions that are all numbers may be just what the user wants. A dry run is this look
alone, and writes nothing.
"""

import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from captiondb.fs.path import AnyPath
from captiondb.fs.transfers import prefetch
from captiondb.packing.checkpoint import has_remote_image
from captiondb.packing.report import Report, described
from captiondb.runtime.messages import count_text, logger
from captiondb.sources.announce import files_text
from captiondb.sources.base import PREVIEWED, Item, Skip, Source
from captiondb.sources.finding.names import bare
from captiondb.sources.tables.cells import is_question, names_picture
from captiondb.sources.tables.fields import is_url
from captiondb.sources.tables.nested import unserialized

_NUMBERS = re.compile(r"(?=.*\d)[-+\d\s.,;:/eE%()\[\]]+", re.DOTALL)
_CAMERA_NAME = re.compile(r"[A-Za-z]{1,6}[_-]?\d{1,9}")
# Also what no parser here takes: the lists of Spark, PostgreSQL and R, bytes, and Markdown's code.
_CODE = re.compile(
    r"""\[[^\],'"]*[,'"].*\]|\{[^:,"]*[:,"].*\}|c\(".*\)|b(['"]).*\1|```.*```""", re.DOTALL
)
_SHOWN = 200  # characters of a caption
_MISSING = "are missing for most images"


class Pair(NamedTuple):
    """A record without its image."""

    where: str
    captions: list[str]


def pair_of(item: Item) -> Pair:
    captions = item.captions if isinstance(item.captions, list | tuple) else [item.captions]
    return Pair(item.where, [caption for caption in captions if isinstance(caption, str)])


def _is_file_name(where: str, caption: str) -> bool:
    is_a_word = " " not in (caption := caption.strip())
    if is_a_word and (names_picture(caption) or is_url(caption) or _CAMERA_NAME.fullmatch(caption)):
        return True
    return bare(caption) == bare(where.rpartition("/")[2]) and not caption.isalpha()


def _is_code(_: str, caption: str) -> bool:
    return unserialized(caption) is not caption or bool(_CODE.fullmatch(caption.strip()))


def _is_cut_into_words(captions: list[str]) -> bool:
    return len(captions) > 3 and all(word.isascii() and " " not in word for word in captions)


_FAULTS: dict[str, Callable[[str, str], object]] = {
    "are numbers": lambda _, caption: _NUMBERS.fullmatch(caption),
    "are file names": _is_file_name,
    "still look like a list or JSON": _is_code,
    "look like questions or instructions": lambda _, caption: is_question(caption),
}


class Review:
    """Says each thing once."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._said: set[str] = set()

    def watch(self, items: Iterable[Item | Skip]) -> Iterator[Item | Skip]:
        """The same items. The first are judged as they pass, so none is read ahead of its turn."""
        rest, pairs = iter(items), []
        for item in rest:
            if isinstance(item, Item):
                pairs.append(pair_of(item))
                self.show(pairs[-1:])
            yield item
            if len(pairs) == PREVIEWED:
                break
        self.judge(pairs)
        yield from rest

    def show(self, pairs: list[Pair]) -> None:
        pair = next((pair for pair in pairs if pair.captions), None)
        if pair and "sample" not in self._said:
            self._said.add("sample")
            more = f" and {len(pair.captions) - 1} more" if pair.captions[1:] else ""
            logger.info("Sample: {} has {!r}{}.", pair.where, pair.captions[0][:_SHOWN], more)

    def judge(self, pairs: list[Pair]) -> None:
        self.judge_counts(len(pairs), sum(not pair.captions for pair in pairs))
        if not (pairs := [pair for pair in pairs if pair.captions]):
            return
        for fault, test in _FAULTS.items():
            # By the record, since a question may stand beside each answer.
            firsts = (next((c for c in own if test(where, c)), None) for where, own in pairs)
            if 2 * len(faulty := list(filter(None, firsts))) > len(pairs):
                return self._warn(f"{fault}, such as {faulty[0][:_SHOWN]!r}")
        cut = [pair.captions for pair in pairs if _is_cut_into_words(pair.captions)]
        if 2 * len(cut) > len(pairs):
            return self._warn(f"are single words, such as {cut[0][:4]}")
        texts = [caption for pair in pairs for caption in pair.captions]
        usual, count = Counter(tuple(pair.captions) for pair in pairs).most_common(1)[0]
        with_lines = sum("\n" in caption for caption in texts)
        if count > 2 and 10 * count * len(usual) >= 9 * len(texts):
            self._warn(f"are nearly all the same, {usual[0][:_SHOWN]!r}")
        elif self._source.format in ("sidecars", "webdataset") and 2 * with_lines > len(texts):
            logger.warning(
                "Most captions of {} have several lines. To part them, add --caption-lines.",
                self._source.name,
            )

    def judge_counts(self, records: int, uncaptioned: int) -> None:
        if 2 * uncaptioned > records and _MISSING not in self._said:
            self._said.add(_MISSING)
            unread = self._source.unread
            hint = f" Not read: {files_text(unread)}." if unread else ""
            logger.warning(
                "The captions of {} {}. Give their file as the source, or name their column, field "
                "or suffix with --caption-column.{}",
                self._source.name,
                _MISSING,
                hint,
            )

    def _warn(self, fault: str) -> None:
        logger.warning(
            "The texts of {} do not look like captions: they {}. Choose others with "
            "--caption-column, which also takes a dotted name or a file suffix.",
            self._source.name,
            fault,
        )


@dataclass(frozen=True)
class DryRun(Report):
    """A `Report` of the first records. `count` is of those whose image is there."""

    def __str__(self) -> str:
        return (
            f"Dry run of the first {count_text(self.count + self.skipped, 'record')}: found "
            f"{count_text(self.count, 'image')} with {count_text(self.captions, 'caption')}, and "
            f"would skip {self.skipped:,}. Nothing was written."
        )


def preview(source: Source, started: float) -> DryRun:
    """Report what a pack would make of the first records."""
    pairs, skips = [], []
    items = Review(source).watch(islice(source.items, PREVIEWED))
    with closing(prefetch(_looked_up, items, has_remote_image)) as results:
        for item in results:
            if isinstance(item, Skip):
                skips.append(item)
            else:
                pairs.append(pair_of(item))
    for reason, count in Counter(skip.reason for skip in skips).most_common(3):
        first = next(skip for skip in skips if skip.reason == reason)
        logger.warning("Would skip {:,}, such as {}.", count, described(first))
    return DryRun(
        output="",
        format=source.format,
        count=len(pairs),
        captions=sum(len(pair.captions) for pair in pairs),
        skipped=len(skips),
        skipped_list=None,
        uncaptioned=sum(not pair.captions for pair in pairs),
        unlisted_files=0,
        dropped=0,
        resumed=0,
        size=0,
        fingerprint="",
        seconds=round(time.perf_counter() - started, 3),
    )


def _looked_up(item: Item | Skip) -> Item | Skip:
    if isinstance(item, Skip):
        return item
    image = Path(item.image) if isinstance(item.image, str | os.PathLike) else item.image
    if image is None or (isinstance(image, Path | AnyPath) and not image.is_file()):
        return Skip(item.image_id, item.where, "missing file")
    return item
