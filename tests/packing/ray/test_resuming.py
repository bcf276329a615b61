"""A stopped pack keeps the parts that are still right, and no others."""

import os

import pytest

import captiondb
from captiondb import LmdbReader
from tests.packing.ray.support import write_parquet
from tests.sources.support import A, B, C, write
from tests.store.read.test_damage import flip_byte_in
from tests.support import make_records

pytestmark = pytest.mark.xdist_group("ray")
RECORDS = make_records(12)


@pytest.fixture
def pack(cluster, tmp_path):
    """With `stop`, it is interrupted when every part is finished."""

    def interrupt(sink):
        raise KeyboardInterrupt

    def pack(source, stop=False, **settings):
        if not stop:
            return captiondb.pack(source, tmp_path / "out", ray="auto", **settings)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("captiondb.store.write.sharded.ShardSink.finish", interrupt)
            pack(source, **settings)
        return None

    return pack


@pytest.fixture
def file(tmp_path):
    captiondb.pack(RECORDS, tmp_path / "a.lmdb")
    return tmp_path / "a.lmdb"


@pytest.mark.parametrize("given", [str, LmdbReader])
def test_a_packed_dataset_is_gone_on_from(pack, file, given):
    pack(given(file), stop=True)
    assert pack(given(file)).resumed == len(RECORDS)


def test_a_reader_with_code_of_its_own_is_read_again(pack, file):
    class Labelled(LmdbReader):
        def __getitem__(self, index):
            return *super().__getitem__(index)[:2], [self.label]

    reader = Labelled(file)
    reader.label = "old"
    pack(reader, stop=True)
    reader.label = "new"
    assert {record.captions[0] for record in LmdbReader(pack(reader).output).records()} == {"new"}


def test_a_record_that_was_damaged_is_packed_once_its_shard_is_mended(pack, tmp_path):
    captiondb.pack(RECORDS, folder := tmp_path / "shards", shard_size="1MB")
    (shard,) = folder.glob("*.lmdb")
    sound = shard.read_bytes()
    flip_byte_in(shard, b"picture 105, caption 0")
    pack(folder, stop=True)
    shard.write_bytes(sound)
    assert pack(folder).count == len(RECORDS)


def test_a_virtex_file_that_changes_between_its_sampled_records_is_read_again(pack, file):
    captiondb.export(file, virtex := file.with_name("virtex.lmdb"), format="virtex")
    pack(virtex, stop=True)
    virtex.write_bytes(virtex.read_bytes().replace(b"picture 102,", b"drawing 102,"))
    os.utime(virtex, (1, 1))
    assert LmdbReader(pack(virtex).output, shuffle=False)[2][2][0] == "drawing 102, caption 0"


def test_an_image_that_parquet_only_names_is_read_again(pack, tmp_path):
    images = [{"bytes": A, "path": "a.jpg"}, {"bytes": None, "path": "b.jpg"}]
    write_parquet(source := tmp_path / "a.parquet", [{"image": i, "text": "a"} for i in images], 2)
    write(tmp_path, {"b.jpg": B})
    pack(source, stop=True)
    write(tmp_path, {"b.jpg": C})
    assert pack(source).fingerprint == captiondb.pack(source, tmp_path / "here.lmdb").fingerprint


def test_other_images_are_other_settings(pack, tmp_path, logs):
    write(tmp_path, {"a.csv": "image,caption\na.jpg,a\n", "one/a.jpg": A, "two/a.jpg": B})
    pack(tmp_path / "a.csv", stop=True, images=tmp_path / "one")
    assert pack(tmp_path / "a.csv", images=tmp_path / "two").resumed == 0
    assert any("the settings changed" in message for message in logs)
