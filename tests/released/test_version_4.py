"""A dataset with a tiled PNG. Never change an expected value or a file here."""

from pathlib import Path

import numpy as np

import captiondb

FILE = Path(__file__).parent / "version-4.lmdb"


def test_a_version_4_file_opens_whole():
    y, x, channel = np.mgrid[:98, :100, :3]
    reader = captiondb.LmdbReader(FILE)
    assert reader.info["format_version"] == 4
    assert captiondb.verify(FILE).ok
    assert np.array_equal(reader[0][1], (x * y + channel * (x + 5)) % 256)
