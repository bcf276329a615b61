"""A dataset with groups and classes, and subsets made from the manual alone."""

import math
from collections import Counter, defaultdict
from fractions import Fraction
from itertools import accumulate

import captiondb
from captiondb.sampling.selection import Everything
from captiondb.store.base import Record, Store
from tests.manual.pages import examples
from tests.support import ROOT

MANUAL = {}
exec(
    next(one.code for one in examples(ROOT / "docs/low-data.md") if "def key_hash" in one.code),
    MANUAL,
)
key_hash = MANUAL["key_hash"]


def reader_of(records, path, **settings):
    captiondb.pack(records, path, **settings)
    return captiondb.LmdbReader(path)


class Table(Store):
    """Records in memory, so that a property test need not pack a file for each example."""

    name = path = fingerprint = "table"
    headers = info = None

    def __init__(self, rows):
        self.rows, self.count = rows, len(rows)

    def records(self, positions, *, captions=True):
        return [Record(self.rows[at]["id"], [], 1, 1, (1, 1), self.rows[at]) for at in positions]

    def ids_at(self, positions):
        return [self.rows[position]["id"] for position in positions]


def selection_of(rows):
    return Everything(Table(rows))


def _groups(rows, purpose, seed, by, stratify):
    """In the order of their hashes, each with the manual's `b` and `m`, and its class."""
    members = defaultdict(list)
    for row in sorted(rows, key=lambda row: key_hash(purpose, seed, row["id"])):
        members[row[by]].append(row)
    groups, seen = [], Counter()
    for key in sorted(members, key=lambda key: key_hash(purpose, seed, key)):
        labels = Counter(row.get(stratify) for row in members[key])
        label = min(labels, key=lambda one: (-labels[one], key_hash("class", seed, one)))
        ids = [row["id"] for row in members[key]]
        groups.append({"key": key, "ids": ids, "b": seen[label], "label": label})
        seen[label] += len(ids)
    return [group | {"m": seen[group["label"]]} for group in groups]


def subset_by_the_manual(rows, size, seed, by="id", stratify=None):
    left, n, taken, totals = _groups(rows, "subset", seed, by, stratify), len(rows), [], []
    while left:
        ready = [one for one in left if one["b"] * n // one["m"] <= len(taken)]
        group = min(
            ready, key=lambda one: math.ceil(Fraction((one["b"] + len(one["ids"])) * n, one["m"]))
        )
        left.remove(group)
        taken += group["ids"]
        totals.append(len(taken))
    return taken[: min(totals, key=lambda total: (abs(total - size), total))]


def split_by_the_manual(rows, fractions, seed, by="id", stratify=None):
    parts = [[] for _ in fractions]
    for group in _groups(rows, "split", seed, by, stratify):
        place = key_hash("split", seed, group["key"]) / 2**64
        if stratify:
            offset = key_hash("class", seed, group["label"]) / 2**64
            place = (group["b"] + offset * len(group["ids"])) / group["m"]
        parts[[total > place for total in accumulate(fractions)].index(True)] += group["ids"]
    return parts
