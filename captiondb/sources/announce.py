"""Saying what was taken for what, and what was passed over, before any slow work begins."""

from collections import defaultdict

from captiondb.runtime.messages import logger
from captiondb.sources.base import Source
from captiondb.sources.inputs import InputFiles

_MOST_NAMED = 10
_FEW = 4


def announce(source: Source, inputs: InputFiles) -> None:
    options = inputs.options
    source.split = source.split or options.split or inputs.clues.named
    if source.unread is None:
        source.unread = inputs.unread
    choices = ", ".join(filter(None, (source.columns, source.split and f"split {source.split!r}")))
    logger.info(
        "{} {}: {}{}",
        "Reading" if options.format else "Detected",
        source.format,
        source.name,
        f" ({choices})" if choices else "",
    )
    if source.unread:
        logger.info("Not read: {}.", files_text(source.unread))
    if source.other_texts and not options.caption_column:
        names = ", ".join(map(repr, source.other_texts[:_MOST_NAMED]))
        logger.info("Not taken as captions: {}. See --caption-column.", names)
    if (
        source.other_pictures
        and inputs.with_images
        and not (options.image_column or options.keeps_columns)
    ):
        names = ", ".join(map(repr, source.other_pictures[:_MOST_NAMED]))
        logger.warning(
            "The rows of {} have more pictures, in {}, and a record holds one. See --image-column "
            "and --keep-columns.",
            source.name,
            names,
        )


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
