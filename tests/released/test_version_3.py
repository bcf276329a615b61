"""Column files that remember their origins. Never change an expected value or a file here."""

from pathlib import Path

import pytest

import captiondb
from captiondb import CaptionDBError, LmdbReader, LmdbWriter

HERE = Path(__file__).parent
FILES = [HERE / "version-3.lmdb", HERE / "version-3-shards"]
DATASET = HERE / "release-1" / "train.lmdb"


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_a_version_3_file_opens_whole(path):
    assert captiondb.verify(path).ok
    joined = LmdbReader(DATASET).subset(captions=1).select_ids([100, 101]).join(path)
    whole = LmdbReader(DATASET).select_ids([100, 101])
    for index, (record, full) in enumerate(zip(joined.records(), whole.records(), strict=True)):
        number = full.captions.index(record.captions[0])
        assert (record.extra["score"], record.extra["number"]) == (index / 2, [number])
        assert joined.columns(index)["row"].tolist() == [[record.image_id, number]]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_a_version_3_file_still_knows_its_captions_and_pictures(path, tmp_path):
    reader = LmdbReader(DATASET)
    (_, image, captions), (_, other, other_captions) = reader[0], reader[1]
    for record, message in (
        ((image, captions[::-1]), "other"),
        ((other[:5], other_captions), "other records"),
    ):
        with LmdbWriter(changed := tmp_path / "changed.lmdb", "w") as writer:
            writer.add(100, *record)
        with pytest.raises(CaptionDBError, match=f"made from {message}"):
            LmdbReader(changed).join(path)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_a_captiondb_that_reads_only_version_2_says_to_upgrade(path, monkeypatch):
    for module in ("format", "manifest"):
        monkeypatch.setattr(f"captiondb.store.{module}.NEWEST_VERSION", 2)
    with pytest.raises(CaptionDBError, match=r"version 3, and this .* reads up to 2\. Upgrade"):
        LmdbReader(DATASET).join(path)
