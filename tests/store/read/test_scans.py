"""A scan's kernels give what was written, and a slow scan shows its progress."""

import io

import numpy as np
import pytest
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from captiondb import LmdbReader, LmdbWriter
from captiondb.store.read import hashing
from tests.support import image_bytes, picture

NUMBERS = [0, 7, -1, 10, 99, 2**63 - 1, -(2**63), 1234567890123]


@pytest.mark.parametrize("ids", [NUMBERS, ["", "é", "a" * 300, *"bcdef"]], ids=["numbers", "text"])
@pytest.mark.parametrize("odd", [("猫", 2**70), ("\ud83d", 1), ("", float("inf"))], ids=ascii)
def test_records_are_as_they_were_written(tmp_path, ids, odd):
    due = [
        (image_id, [odd[0], "x" * 70_000][: n % 3], 9 + n, 5, {"n": [odd[1]]} if n % 2 else {})
        for n, image_id in enumerate(ids)
    ]
    with LmdbWriter(tmp_path / "a.lmdb") as writer:
        for image_id, captions, width, height, extra in due:
            writer.add(image_id, image_bytes(picture(height, width)), captions, extra)
    records = list(LmdbReader(tmp_path / "a.lmdb").records())
    assert [(r.image_id, r.captions, r.width, r.height, r.extra) for r in records] == due
    assert [one.original_size for one in records] == [(5, 9 + n) for n in range(8)]


@pytest.mark.parametrize("is_exported", [True, False])
def test_hashes_are_xxhashs(monkeypatch, is_exported):
    if not is_exported:
        monkeypatch.setattr(hashing, "_XXH3_128", None)
    numbers = np.array(NUMBERS)
    digests = hashing.number_digests(numbers)
    assert digests.tobytes() == b"".join(xxh3_128_digest(b"%d" % number) for number in NUMBERS)
    assert hashing.row_hashes(digests, numbers.view(np.uint64)).tolist() == [
        xxh3_64_intdigest(digests[n : n + 1].tobytes(), NUMBERS[n] % 2**64) for n in range(8)
    ]


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_only_a_slow_scan_shows_a_bar(small_file, monkeypatch):
    monkeypatch.setattr("sys.stderr", shown := Terminal())
    reader = LmdbReader(small_file).repeat(30)
    due = list(reader.records())
    assert not shown.getvalue()
    monkeypatch.setattr("captiondb.runtime.messages._PATIENCE", -1)
    assert list(reader.records()) == due
    assert "Scanning" in shown.getvalue()
