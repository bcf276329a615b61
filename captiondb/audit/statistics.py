"""`captiondb stats`: what a dataset holds, from one pass over it."""

from collections import Counter
from typing import Any

from captiondb.audit.channels import channel_sums, moments
from captiondb.audit.distribution import distribution
from captiondb.audit.repeats import Repeats
from captiondb.audit.scanning import Progress, scan
from captiondb.audit.truncation import Truncation
from captiondb.errors import UsageError
from captiondb.store.base import Head, Store

_THOUSANDTHS = 1000


def statistics(
    store: Store,
    *,
    pixels: bool = False,
    tokenizer: str | None = None,
    max_length: int | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """The JSON that docs/audit.md describes. Images are read only for `pixels`.

    A record that cannot be read is listed under `damaged`, and is in no figure but `count`.
    `progress` is given the number of records just done, and may raise to stop the work.
    """
    if tokenizer is None and max_length is not None:
        raise UsageError("--max-length counts tokens. Name a tokenizer with --tokenizer.")
    tally = _Tally(None if tokenizer is None else Truncation(tokenizer, max_length))
    damaged = scan(store, tally.add, channel_sums if pixels else None, progress)
    return {
        "file": store.name,
        "count": store.count,
        "damaged": [damage._asdict() for damage in damaged],
        "uncaptioned": tally.captions[0],
        "captions": {
            "count": tally.words.total(),
            "empty": tally.words[0],
            **tally.repeats.summary(store),
        },
        "codecs": dict(tally.codecs.most_common()),
        "captions_per_image": distribution(tally.captions),
        "caption_words": distribution(tally.words),
        "caption_characters": distribution(tally.characters),
        "width": distribution(tally.widths),
        "height": distribution(tally.heights),
        "aspect_ratio": distribution(tally.ratios, _THOUSANDTHS),
        "pixels": moments(tally.sums),
        "tokens": tally.truncation.summary() if tally.truncation else None,
    }


class _Tally:
    def __init__(self, truncation: Truncation | None) -> None:
        self.truncation, self.repeats, self.sums = truncation, Repeats(), [0] * 7
        self.codecs: Counter[str] = Counter()
        self.captions, self.words, self.characters = (Counter[int]() for _ in range(3))
        self.widths, self.heights, self.ratios = (Counter[int]() for _ in range(3))

    def add(self, records: list[tuple[Head, list[int] | None]]) -> None:
        heads = [head for head, _ in records]
        forms = [head.form for head in heads]
        captions = [caption for head in heads for caption in head.captions]
        self.codecs.update(form.codec for form in forms)
        self.widths.update(form.width for form in forms)
        self.heights.update(form.height for form in forms)
        self.ratios.update(round(_THOUSANDTHS * form.width / form.height) for form in forms)
        self.captions.update(len(head.captions) for head in heads)
        self.words.update(map(len, map(str.split, captions)))
        self.characters.update(map(len, captions))
        self.repeats.add(heads)
        if self.truncation:
            self.truncation.add(captions)
        measured = (sums for _, sums in records if sums)
        self.sums = [sum(column) for column in zip(self.sums, *measured, strict=True)]
