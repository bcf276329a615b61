"""The file is what docs/format.md says, read here with nothing of captiondb's."""

import json
import pickle
import struct

import lmdb
import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_intdigest, xxh3_128_intdigest

import captiondb
from tests.support import image_bytes, make_records, picture, pillow_pixels


def read_tables(path):
    with lmdb.open(str(path), subdir=False, lock=False, readonly=True, max_dbs=5) as environment:
        assert environment.lib_version()[:2] == (0, 9)
        with environment.begin() as transaction:
            names = list(transaction.cursor().iternext(values=False))
        tables = {name: environment.open_db(name) for name in names}
        with environment.begin() as transaction:
            return {name: dict(transaction.cursor(table)) for name, table in tables.items()}


def test_the_file_follows_its_description(tmp_path):
    records = [
        (*record, {"n": record[0]} if record[0] % 2 else None) for record in make_records(150)
    ]
    records.append((-5, image_bytes(picture(200, 300)), ["long " * 2000], None))
    path = tmp_path / "a.lmdb"
    with captiondb.LmdbWriter(path) as writer:
        for number, record in enumerate(records):
            writer.add(*record)
            if number % 23 == 22:  # Each commit moves pages.
                writer.flush()
    assert list(tmp_path.iterdir()) == [path]
    tables, content = read_tables(path), path.read_bytes()
    assert set(tables) == {b"meta", b"records", b"images", b"extras", b"ids"}
    for name, table in tables.items():
        for key, value in table.items():
            assert value[-8:] == xxh3_64_digest(name + key, seed=xxh3_64_intdigest(value[:-8]))

    index = b"".join(v[:-8] for k, v in tables[b"meta"].items() if k.startswith(b"index"))
    fingerprint, prime = 0, 2**127 - 1
    for position, row in enumerate(struct.iter_unpack("<IIQIQIQI", index)):
        key, (image_id, source, captions, extra) = position.to_bytes(8, "big"), records[position]
        image = tables[b"images"][key][:-8]
        stored_id, (format, digest, extra_digest, data), texts = pickle.loads(
            tables[b"records"][key], buffers=[image]
        )
        assert (stored_id, texts, digest) == (image_id, captions, xxh3_64_intdigest(image))
        pixels = pillow_pixels(source)
        assert np.array_equal(pillow_pixels(bytes(data)), pixels)
        assert row[:2] == format[1:3] == pixels.shape[:2]
        assert json.loads(tables[b"extras"].get(key, b"null________")[:-8]) == extra
        assert tables[b"ids"][image_id.to_bytes(8, "big", signed=True)][:-8] == key
        for name, offset, length in zip(
            (b"records", b"images", b"extras"), row[2::2], row[3::2], strict=True
        ):
            assert content[offset : offset + length] == tables[name].get(key, b"")
        fields = tables[b"extras"].get(key, b"")[:-8]
        assert extra_digest == (xxh3_64_intdigest(fields) if fields else 0)
        power = pow(0x5851F42D4C957F2D14057B7EF767814F, position, prime)
        fingerprint += xxh3_128_intdigest(tables[b"records"][key][:-8]) * power

    header = json.loads(tables[b"meta"][b"header"][:-8])
    assert (header["version"], header["complete"], header["count"]) == (1, True, len(records))
    assert int(header["fingerprint"], 16) == fingerprint % prime


def test_the_default_file_is_at_most_8_percent_larger_than_its_jpegs(data, tmp_path):
    paths = sorted((data / "coco").glob("*2017/*.jpg")) * 3
    report = captiondb.pack(
        [(i, path, ["a caption of usual length, or so"] * 5) for i, path in enumerate(paths)],
        tmp_path / "a.lmdb",
    )
    assert report.size <= 1.08 * sum(path.stat().st_size for path in paths)
