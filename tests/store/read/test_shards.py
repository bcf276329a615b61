import json
import os
import pickle
import shutil

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import captiondb
from captiondb import AspectBuckets, CaptionDataset, CaptionDBError, LmdbReader, Loader, Mix
from captiondb import RandomResizedCrop as Crop
from tests.support import make_records, pillow_pixels, run_cli, run_python


def shard_files(folder):
    return sorted(folder.glob("*.lmdb"))


def ids_of(reader):
    return [reader.record(i).image_id for i in range(len(reader))]


def test_every_record_comes_back_as_the_source_had_it(records, sharded):
    reader = LmdbReader(sharded, shuffle=False)
    assert len(shard_files(sharded)) > 3
    for index, (image_id, data, captions, extra) in enumerate(records):
        found_id, image, found_captions = reader[index]
        assert (found_id, found_captions) == (image_id, captions)
        assert np.array_equal(image, pillow_pixels(data))
        assert reader.by_id(image_id).extra == (extra or {})
    for absent in (99, 300, "100", 2**70):
        with pytest.raises(KeyError):
            reader.by_id(absent)


def test_string_ids_are_found_in_whichever_shard_holds_them(tmp_path):
    records = [
        (f"{'x' * (i % 60)}/{i}\ud83d", *rest) for i, (_, *rest) in enumerate(make_records(90))
    ]
    captiondb.pack(records, tmp_path / "d", shard_size="60kB")
    reader = LmdbReader(tmp_path / "d")
    assert [reader.by_id(image_id).captions for image_id, *_ in records] == [r[2] for r in records]
    with pytest.raises(KeyError):
        reader.by_id("xx/3")


def test_each_shard_is_an_ordinary_file(records, sharded):
    readers = [LmdbReader(path, shuffle=False) for path in shard_files(sharded)]
    assert [i for reader in readers for i in ids_of(reader)] == [record[0] for record in records]
    assert all(path.stat().st_size <= 150_000 for path in shard_files(sharded))


@pytest.mark.parametrize(
    "options", [{}, {"percentage": 30, "subset_seed": 4}, {"shuffle_block": 8}]
)
def test_fingerprint_subsets_and_order_are_those_of_the_single_file(single, sharded, options):
    one, many = (LmdbReader(path, seed=3, **options) for path in (single, sharded))
    for reader in (one, many):
        reader.set_epoch(2)
    assert (ids_of(many), many.get_keys()) == (ids_of(one), one.get_keys())
    assert list(many.records()) == list(one.records())
    for name in ("fingerprint", "count", "extra_fields", "settings", "id_type", "metadata"):
        assert many.info[name] == one.info[name]


@pytest.mark.parametrize("crop", [Crop(32), AspectBuckets(32, step=8)])
def test_a_run_begun_on_the_file_resumes_on_the_shards(single, sharded, crop):
    def loader(path):
        return Loader(CaptionDataset(LmdbReader(path), crop=crop, include=["extra"]), 16)

    first, second = loader(single), loader(sharded)
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    for expected, batch in zip(batches, second, strict=True):
        assert torch.equal(batch["image"], expected["image"])
        assert (batch["caption"], batch["extra"]) == (expected["caption"], expected["extra"])


def test_shards_mix_with_files(single, sharded):
    def images(*paths):
        mix = Mix([LmdbReader(path) for path in paths], [1, 2], epoch_size=40)
        return torch.cat([b["image"] for b in Loader(CaptionDataset(mix, crop=Crop(16)), 16)])

    assert torch.equal(images(sharded, single), images(single, single))


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_read_shards(records, sharded, start):
    reader = LmdbReader(sharded, shuffle=False)
    reader[0]
    loader = DataLoader(reader, 50, num_workers=1, collate_fn=list, multiprocessing_context=start)
    assert [item[0] for batch in loader for item in batch] == [record[0] for record in records]


def test_opening_reads_only_the_manifest(sharded):
    for path in shard_files(sharded):
        path.unlink()
    reader = LmdbReader(sharded)
    assert (len(reader), reader.info["shards"] > 3) == (200, True)
    with pytest.raises(CaptionDBError, match=r"shard-\d+-\w+\.lmdb is missing"):
        reader[0]


def test_many_more_shards_than_the_limit_on_open_files_are_written_and_read(tmp_path):
    program = """
import resource, sys
from captiondb import CaptionDataset, LmdbReader, Loader, Resize, pack
from tests.support import make_records
resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
pack(make_records(300), sys.argv[1], shard_size=1)
reader = LmdbReader(sys.argv[1])
batches = Loader(CaptionDataset(reader, crop=Resize(8)), 128, num_workers=4)
assert sorted(i for batch in batches for i in batch["image_id"].tolist()) == [*range(100, 400)]
assert reader.by_id(399).captions[0] == "picture 399, caption 0"
"""
    result = run_python("-c", program, tmp_path / "d")
    assert result.returncode == 0, result.stderr
    assert len(shard_files(tmp_path / "d")) == 300


def test_a_closed_reader_holds_no_descriptor(sharded):
    LmdbReader(sharded)[0]
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    with LmdbReader(sharded) as reader:
        assert len([reader[i] for i in range(200)]) == 200
    assert len(os.listdir("/dev/fd")) <= before  # noqa: PTH208


def test_swapped_shards_are_refused_and_never_misread(records, sharded):
    by_size = {}
    for path in shard_files(sharded):
        by_size.setdefault(path.stat().st_size, []).append(path)
    first, second = max(by_size.values(), key=len)[:2]
    shutil.copyfile(second, first)
    reader, refused = LmdbReader(sharded, shuffle=False), 0
    for index, record in enumerate(records):
        try:
            assert reader[index][0] == record[0]
        except CaptionDBError as error:
            assert first.name in str(error)
            refused += 1
    assert refused > 0


def test_a_cut_shard_says_so(sharded):
    os.truncate(shard_files(sharded)[0], 10_000)
    with pytest.raises(CaptionDBError, match=r"shard-00000-\w+\.lmdb is cut short: 10\.0 kB of"):
        LmdbReader(sharded, shuffle=False)[0]


def test_changed_bytes_anywhere_give_the_right_record_or_an_error(records, sharded):
    path, rng = shard_files(sharded)[1], np.random.default_rng(0)
    valid, errors = path.read_bytes(), 0
    start = len(LmdbReader(shard_files(sharded)[0]))
    own = range(start, start + len(LmdbReader(path)))
    pixels = {index: pillow_pixels(records[index][1]) for index in own}
    for _ in range(120):
        data = bytearray(valid)
        for at in rng.integers(0, len(data) // 4096, 6) * 4096 + rng.integers(0, 4096, 6) // [
            1,
            1,
            1,
            64,
            64,
            64,
        ]:
            data[at] ^= 1 << rng.integers(8)
        path.write_bytes(data)
        reader = LmdbReader(sharded, shuffle=False)
        for index in own:
            image_id, _, captions, extra = records[index]
            try:
                item, record = reader[index], reader.by_id(image_id)
            except KeyError:
                pytest.fail(f"image_id {image_id} is said to be absent")
            except CaptionDBError:
                errors += 1
            else:
                assert (item[0], item[2], record.extra) == (image_id, captions, extra or {})
                assert np.array_equal(item[1], pixels[index])
    assert errors > 50


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace('"count": 200', '"count": 199'), "is damaged"),
        (lambda text: text[: len(text) // 2], "is damaged"),
        (lambda text: text.replace("shard-00001", "../shard-00001"), "is damaged"),
        (lambda text: text.replace('"version": 1', '"version": 99'), "Upgrade captiondb"),
        (lambda text: json.dumps({"name": "a web app"}), "is not captiondb's"),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(sharded, change, message):
    manifest = sharded / "manifest.json"
    manifest.write_text(change(manifest.read_text()))
    with pytest.raises(CaptionDBError, match=message):
        LmdbReader(sharded)


def test_a_reader_of_a_replaced_dataset_never_mixes_the_two(records, sharded):
    reader = LmdbReader(sharded, shuffle=False)
    saved = pickle.dumps(reader)
    reader[0]
    captiondb.pack(records[::-1], sharded, shard_size="150kB", overwrite=True)
    assert reader[1][0] == records[1][0]  # from a shard that it holds open
    with pytest.raises(CaptionDBError, match="open it anew"):
        reader[-1]
    with pytest.raises(CaptionDBError, match="has changed since"):
        pickle.loads(saved)


def test_info_takes_a_folder(single, sharded):
    one, many = (json.loads(run_cli("info", path, "--json").stdout) for path in (single, sharded))
    assert many["fingerprint"] == one["fingerprint"]
    assert many["size"] == sum(path.stat().st_size for path in shard_files(sharded))
    assert (many["shards"], many["shard_size"]) == (len(shard_files(sharded)), 150_000)
