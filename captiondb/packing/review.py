"""A look at a source's first records: one pair is shown, and the captions are held to common sense.

Captions that detection chose are refused if they fail. Those that the user named or gave only get
a warning, since numbers may be just what is wanted. A dry run is this look alone.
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

from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath
from captiondb.fs.transfers import prefetch
from captiondb.packing.checkpoint import has_remote_image
from captiondb.packing.report import Report, described
from captiondb.runtime.messages import count_text, logger
from captiondb.sources.base import PREVIEWED, Item, Skip
from captiondb.sources.cells import is_url, names_picture
from captiondb.sources.names import bare
from captiondb.sources.nested import unserialized
from captiondb.sources.roles import plain
from captiondb.sources.spec import Source, SourceSpec, files_text
from captiondb.store.conversations import is_question

_NUMBERS = re.compile(r"(?=.*\d)[-+\d\s.,;:/eE%()\[\]]+", re.DOTALL)
_CAMERA_NAME = re.compile(r"[A-Za-z]{1,6}[_-]?\d{3,9}")
# Also what no parser here takes: the lists of Spark, PostgreSQL and R, bytes, and Markdown's code.
_CODE = re.compile(
    r"""\[[^\],'"]*[,'"].*\]|\{[^:,"]*[:,"].*\}|c\(".*\)|b(['"]).*\1|```.*```""", re.DOTALL
)
_SHOWN = 200  # characters of a caption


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

    def __init__(self, spec: SourceSpec) -> None:
        self._spec = spec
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
        spec, roles = self._spec, self._spec.roles
        captioned = [pair for pair in pairs if pair.captions]
        others = [*roles.other_texts, *spec.unread]
        in_files = all(name.startswith(".") for name in roles.captions or [""])
        is_settled = spec.options.no_captions or spec.options.caption_column or roles.exported
        if pairs and others and not (captioned or in_files or is_settled):
            raise CaptionDBError(
                f"No captions were found in {spec.name}, though these may hold them: "
                f"{files_text(others)}. Give the right file as the source, name a column or a "
                "suffix with --caption-column, or pack the pictures alone with --no-captions."
            )
        self.judge_counts(len(pairs), len(pairs) - len(captioned))
        # DreamBooth gives every picture the same caption file.
        same = None if in_files else _sameness(captioned)
        fault = _fault(captioned) or same
        problem = f"The texts of {spec.name} do not look like captions: they {fault}."
        is_called_so = any(plain(name) in ("caption", "captions") for name in roles.captions)
        if fault and roles.guessed and not (fault is same and is_called_so):
            raise CaptionDBError(
                f"{problem} Name others with --caption-column, take these with --caption-column "
                f"{','.join(roles.captions)}, or pack the pictures alone with --no-captions."
            )
        texts = [caption for pair in captioned for caption in pair.captions]
        if fault and not roles.answers:
            logger.warning("{}", problem)
        elif in_files and 2 * sum("\n" in caption for caption in texts) > len(texts):
            logger.warning(
                "Most captions of {} have several lines. To part them, add --caption-lines.",
                spec.name,
            )

    def judge_counts(self, records: int, uncaptioned: int) -> None:
        is_meant = self._spec.options.no_captions
        if 2 * uncaptioned > records and not is_meant and "missing" not in self._said:
            self._said.add("missing")
            unread = self._spec.unread
            logger.warning(
                "The captions of {} are missing for most images. Give their file as the source, or "
                "name their column, field or suffix with --caption-column.{}",
                self._spec.name,
                f" Not read: {files_text(unread)}." if unread else "",
            )


def _fault(pairs: list[Pair]) -> str | None:
    for fault, test in _FAULTS.items():
        # By the record, since a question may stand beside each answer.
        firsts = (next((c for c in own if test(where, c)), None) for where, own in pairs)
        if 2 * len(faulty := list(filter(None, firsts))) > len(pairs):
            return f"{fault}, such as {faulty[0][:_SHOWN]!r}"
    cut = [pair.captions for pair in pairs if _is_cut_into_words(pair.captions)]
    return f"are single words, such as {cut[0][:4]}" if 2 * len(cut) > len(pairs) else None


def _sameness(pairs: list[Pair]) -> str | None:
    total = sum(len(pair.captions) for pair in pairs)
    for usual, count in Counter(tuple(pair.captions) for pair in pairs).most_common(1):
        if count > 2 and 10 * count * len(usual) >= 9 * total:
            return f"are nearly all the same, {usual[0][:_SHOWN]!r}"
    return None


@dataclass(frozen=True)
class DryRun(Report):
    """A `Report` of the first records. `count` is of those whose image is there.

    As text, it is a TOML file for `--config`.
    """

    config: str = ""  # the settings that were detected or given

    def __str__(self) -> str:
        return (
            f"# Dry run of the first {count_text(self.count + self.skipped, 'record')}: found "
            f"{count_text(self.count, 'image')} with {count_text(self.captions, 'caption')}, and "
            f"would skip {self.skipped:,}. Nothing was written.\n{self.config}"
        ).rstrip()


def preview(source: Source, started: float) -> DryRun:
    """Report what a pack would make of the first records."""
    pairs, skips = [], []
    items = Review(source.spec).watch(islice(source.items, PREVIEWED))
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
        format=source.spec.format,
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
        config=source.spec.as_toml(),
    )


def _looked_up(item: Item | Skip) -> Item | Skip:
    if isinstance(item, Skip):
        return item
    image = Path(item.image) if isinstance(item.image, str | os.PathLike) else item.image
    if image is None or (isinstance(image, Path | AnyPath) and not image.is_file()):
        return Skip(item.image_id, item.where, "missing file")
    return item
