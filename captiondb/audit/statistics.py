"""`captiondb stats`: what a dataset holds, from one pass over it."""

import array as arrays
import math
from bisect import bisect_left, bisect_right
from collections import Counter
from functools import partial
from itertools import accumulate, count, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from captiondb.audit.scanning import OnProgress, measure_all
from captiondb.columns.format import CAPTIONS
from captiondb.columns.joined import columns_of
from captiondb.errors import CaptionDBError, UsageError
from captiondb.images.decode import decode_stored
from captiondb.images.encoded import Encoded, Pixels
from captiondb.pipeline.tokens import Tokenizer
from captiondb.runtime.arguments import check_int
from captiondb.runtime.environment import require
from captiondb.runtime.native import array, kernel
from captiondb.store.base import DamagedRecord, RecordHeader, Store, each_or_damage
from captiondb.store.format import JSON

_THOUSANDTHS = 1000

_MOST_BINS = 12
_TAIL = 200  # One value in so many, at either end, may share a wider bin.

_LISTED = 10

_COLUMN_BINS, _COMMONEST = 10, 10
_MOST_COUNTED = 100_000  # distinct texts of one column


def statistics(
    store: Store,
    *,
    pixels: bool = False,
    tokenizer: str | None = None,
    max_length: int | None = None,
    progress: OnProgress | None = None,
) -> dict[str, Any]:
    """Measure a dataset's captions and images, and return the JSON that docs/audit.md describes.

    A record that cannot be read is listed under `damaged`, and is in no figure but `count`.

    Args:
        store: The dataset.
        pixels: Also decode every image, for each channel's mean and standard deviation.
        tokenizer: The name or path of a tokenizer, with which to count the captions' tokens.
        max_length: The number of tokens beyond which a caption counts as cut off.
        progress: Is given the number of records just done, and may raise to stop the work.
    """
    if tokenizer is None and max_length is not None:
        raise UsageError("--max-length counts tokens. Name a tokenizer with --tokenizer.")
    totals = _Accumulator(None if tokenizer is None else Truncation(tokenizer, max_length))
    damaged = measure_all(store, totals.add, channel_sums if pixels else None, progress)
    return {
        "file": store.name,
        "count": store.count,
        "damaged": [damage._asdict() for damage in damaged],
        "uncaptioned": totals.captions[0],
        "captions": {
            "count": totals.words.total(),
            "empty": totals.words[0],
            **totals.repeats.summary(store),
        },
        "codecs": dict(totals.codecs.most_common()),
        "captions_per_image": distribution(totals.captions),
        "caption_words": distribution(totals.words),
        "caption_characters": distribution(totals.characters),
        "width": distribution(totals.widths),
        "height": distribution(totals.heights),
        "aspect_ratio": distribution(totals.ratios, _THOUSANDTHS),
        "pixels": moments(totals.sums),
        "tokens": totals.truncation.summary() if totals.truncation else None,
    }


def distribution(counts: Counter[int], per_unit: int = 1) -> dict[str, Any] | None:
    """`min`, `median`, `mean`, `max` and `histogram`, or None if nothing was counted.

    A bin is `{"low", "high", "count"}`, and includes both ends. The bins leave no gap. Values are
    divided by `per_unit`.
    """
    if not counts:
        return None
    values = sorted(counts)
    below = [0, *accumulate(counts[value] for value in values)]
    total = below[-1]

    def ranked(rank: int) -> int:
        return values[bisect_right(below, rank) - 1]

    def scaled(value: float) -> float:
        return value if per_unit == 1 else value / per_unit

    inner = _edges(ranked(total // _TAIL), ranked(total - 1 - total // _TAIL))
    return {
        "min": scaled(values[0]),
        "median": scaled((ranked((total - 1) // 2) + ranked(total // 2)) / 2),
        "mean": scaled(sum(value * number for value, number in counts.items()) / total),
        "max": scaled(values[-1]),
        "histogram": [
            {
                "low": scaled(low),
                "high": scaled(end - 1),
                "count": below[bisect_left(values, end)] - below[bisect_left(values, low)],
            }
            for low, end in pairwise([values[0], *inner, values[-1] + 1])
        ],
    }


def _edges(low: int, high: int) -> range:
    """Round numbers above `low` and up to `high`, at which bins start."""
    steps = (digit * 10**power for power in count() for digit in (1, 2, 5))
    step = next(step for step in steps if high // step - low // step < _MOST_BINS)
    return range((low // step + 1) * step, high + 1, step)


class Repeats:
    """Empty captions are left out: they have a count of their own."""

    def __init__(self) -> None:
        self._within_image = 0
        # A first position, the captions' hashes, and how far past it each one's record lies.
        self._runs: list[tuple[int, NDArray[np.uint64], NDArray[np.uint16]]] = []

    def add(self, headers: list[RecordHeader]) -> None:
        first, hashes, owners = headers[0].position, [], []
        for header in headers:
            own = [_hash(caption) for caption in header.captions if caption.strip()]
            self._within_image += len(own) - len(set(own))
            hashes += own
            owners += [header.position - first] * len(own)
        self._runs.append((first, np.array(hashes, np.uint64), np.array(owners, np.uint16)))

    def summary(self, store: Store) -> dict[str, Any]:
        ordered = np.concatenate([np.empty(0, np.uint64), *(run[1] for run in self._runs)])
        ordered.sort()
        again = ordered[1:][ordered[1:] == ordered[:-1]]
        del ordered
        hashes, extra = np.unique(again, return_counts=True)
        top = np.argsort(-extra, kind="stable")[:_LISTED]
        texts = self._texts(store, hashes[top])
        return {
            "repeated": len(again),
            "repeated_within_image": self._within_image,
            "most_repeated": [
                {"caption": texts[int(hashes[at])], "count": int(extra[at]) + 1} for at in top
            ],
        }

    def _texts(self, store: Store, wanted: NDArray[np.uint64]) -> dict[int, str]:
        """Read again, each from the first record that has it."""
        positions = set()
        for first, hashes, owners in self._runs:
            here = np.isin(wanted, hashes)
            positions |= {first + int(owners[np.argmax(hashes == one)]) for one in wanted[here]}
            wanted = wanted[~here]
        headers = store.many_headers(sorted(positions))
        return {_hash(caption): caption for header in headers for caption in header.captions}


def _hash(caption: str) -> int:
    return xxh3_64_intdigest(caption.encode(errors="surrogatepass"))


class Truncation:
    """Lengths include the special tokens, as in training."""

    def __init__(self, name: str, max_length: int | None) -> None:
        if max_length is not None:
            check_int("max_length", max_length, 1)
        self._name, self._tokenizer = name, _load(name)
        self._lengths: Counter[int] = Counter()
        try:  # The width of training's rows.
            self._limit = Tokenizer(self._tokenizer, max_length, 0, "max_length")([])[0].shape[1]
        except UsageError:
            raise UsageError(f"{name} has no length of its own. Give --max-length.") from None

    def add(self, captions: list[str]) -> None:
        if captions:
            # Tokenizers refuse half a surrogate pair, which JSON sources can hold.
            texts = [caption.encode(errors="replace").decode() for caption in captions]
            rows = self._tokenizer(texts, truncation=False, verbose=False)["input_ids"]
            self._lengths.update(map(len, rows))

    def summary(self) -> dict[str, Any]:
        cut = sum(count for length, count in self._lengths.items() if length > self._limit)
        return {
            "tokenizer": self._name,
            "max_length": self._limit,
            "cut": cut,
            "cut_share": cut / max(self._lengths.total(), 1),
            "lengths": distribution(self._lengths),
        }


def _load(name: str) -> Any:
    transformers = require("transformers", "tokenizer")
    cure = "Give a Hugging Face model's name, or a folder that save_pretrained wrote."
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise CaptionDBError(f"The tokenizer {name} is not a folder. {cure}")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The hub's, the network's and each file format's share no class.
        cause = " ".join(str(error).split()).partition(". ")[0].rstrip(".")
        raise CaptionDBError(f"The tokenizer {name} cannot be loaded: {cause}. {cure}") from None
    # From a model's configuration alone, transformers makes one that knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise CaptionDBError(f"The tokenizer {name} has no vocabulary. {cure}")
    return tokenizer


def channel_sums(image: Encoded) -> list[int]:
    """The number of pixels, the sums of R, G and B, and the sums of their squares."""
    return list(_sums(np.ascontiguousarray(decode_stored(image)).reshape(-1)))


def moments(sums: list[int]) -> dict[str, list[float]] | None:
    """Of values from 0 to 1, given the total of `channel_sums`. None if there is no pixel."""
    count, plain, squared = sums[0], sums[1:4], sums[4:]
    if not count:
        return None
    return {
        "mean": [total / (255 * count) for total in plain],
        "std": [
            math.sqrt(count * squares - total**2) / (255 * count)
            for total, squares in zip(plain, squared, strict=True)
        ],
    }


@kernel(array("uint8"))
def _sums(values: Pixels) -> tuple[Any, ...]:
    count = len(values) // 3
    r = g = b = rr = gg = bb = np.int64(0)
    for i in range(count):
        red, green = np.int64(values[3 * i]), np.int64(values[3 * i + 1])
        blue = np.int64(values[3 * i + 2])
        r, g, b = r + red, g + green, b + blue
        rr, gg, bb = rr + red * red, gg + green * green, bb + blue * blue
    return count, r, g, b, rr, gg, bb


class _Accumulator:
    """Every figure's running total. The result does not depend on how records are grouped."""

    def __init__(self, truncation: Truncation | None) -> None:
        self.truncation, self.repeats, self.sums = truncation, Repeats(), [0] * 7
        self.codecs: Counter[str] = Counter()
        self.captions, self.words, self.characters = (Counter[int]() for _ in range(3))
        self.widths, self.heights, self.ratios = (Counter[int]() for _ in range(3))

    def add(self, records: list[tuple[RecordHeader, list[int] | None]]) -> None:
        headers = [header for header, _ in records]
        formats = [header.format for header in headers]
        captions = [caption for header in headers for caption in header.captions]
        self.codecs.update(format.codec for format in formats)
        self.widths.update(format.width for format in formats)
        self.heights.update(format.height for format in formats)
        self.ratios.update(round(_THOUSANDTHS * format.width / format.height) for format in formats)
        self.captions.update(len(header.captions) for header in headers)
        self.words.update(map(len, map(str.split, captions)))
        self.characters.update(map(len, captions))
        self.repeats.add(headers)
        if self.truncation:
            self.truncation.add(captions)
        measured = (sums for _, sums in records if sums)
        self.sums = [sum(column) for column in zip(self.sums, *measured, strict=True)]


def column_statistics(store: Store) -> dict[str, dict[str, Any]]:
    """Return what `stats --join` says of each joined column, by name. No array is read.

    That is its `type`, the spread of its `numbers`, and its `commonest` texts and truth values.
    """
    columns = columns_of(store)
    names = [name for name, one in columns.items() if one.kind == JSON and name != CAPTIONS]
    numbers = {name: arrays.array("d") for name in columns}
    texts: dict[str, Counter[str | bool]] = {name: Counter() for name in columns}
    for run in store.scan(partial(each_or_damage, store.records)) if names else ():
        for record in run:
            for name in () if isinstance(record, DamagedRecord) else names:
                _count(record.extra[name], numbers[name], texts[name])  # type: ignore[union-attr]
    return {
        name: {
            "type": column.type,
            "per_caption": column.per_caption,
            "numbers": _spread(np.array(numbers[name])),
            "commonest": [
                {"value": value, "count": count}
                for value, count in texts[name].most_common(_COMMONEST)
            ],
        }
        for name, column in columns.items()
    }


def _count(value: Any, numbers: "arrays.array[float]", texts: Counter[str | bool]) -> None:
    for one in value if isinstance(value, list) else [value]:
        if isinstance(one, str | bool):
            if one in texts or len(texts) < _MOST_COUNTED:
                texts[one] += 1
        elif isinstance(one, int | float) and abs(one) < 1e300 and not math.isnan(one):
            numbers.append(one)


def _spread(values: np.ndarray) -> dict[str, Any] | None:
    """In the form of `distribution`, but a bin ends before its `high`."""
    if not len(values):
        return None
    low, high = float(values.min()), float(values.max())
    edges = (
        np.unique(np.linspace(low, high, _COLUMN_BINS + 1)) if low < high else np.array([low, high])
    )
    bins = zip(edges.tolist(), edges[1:].tolist(), np.histogram(values, edges)[0], strict=False)
    return {
        "min": low,
        "median": float(np.median(values)),
        "mean": float(values.mean()),
        "max": high,
        "histogram": [{"low": a, "high": b, "count": int(count)} for a, b, count in bins],
    }
