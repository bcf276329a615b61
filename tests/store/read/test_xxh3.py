"""The kernel's checksums against those of the xxhash package."""

import os

import numpy as np
import pytest
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from captiondb.store.read.batches import read_values

LENGTHS = [*range(1, 1200), 2047, 2048, 2049, 100_003]


def digests_read(path, table, positions, values):
    path.write_bytes(b"\0" + b"".join(values))
    lengths = np.array([len(value) for value in values])
    ranges = np.stack([1 + lengths.cumsum() - lengths, lengths], axis=1)
    with path.open("rb") as file:
        layout = np.array([[0], [0], [os.fstat(file.fileno()).st_size], [file.fileno()]])
        files = file.fileno(), np.zeros((0, 1), np.uint8), layout
        name = int.from_bytes(table, "little"), len(table)
        return read_values(*files, np.array(positions), ranges, *name, np.empty(0, np.uint8))[
            -1
        ].tolist()


def stored(table, position, payload):
    return payload + xxh3_64_digest(table + position.to_bytes(8, "big"), xxh3_64_intdigest(payload))


@pytest.mark.parametrize("table", [b"records", b"images", b"extras"])
def test_every_length_has_the_librarys_digest(tmp_path, table):
    rng = np.random.default_rng(0)
    payloads = [rng.bytes(length) for length in LENGTHS]
    positions = rng.integers(0, 2**40, len(payloads)).tolist()
    values = [stored(table, *pair) for pair in zip(positions, payloads, strict=True)]
    expected = [xxh3_64_intdigest(payload) if len(payload) > 16 else 0 for payload in payloads]
    assert digests_read(tmp_path / "values", table, positions, values) == expected


@pytest.mark.parametrize("length", [17, 128, 200, 1100])
def test_no_changed_byte_and_no_other_key_is_confirmed(tmp_path, length):
    payload = np.random.default_rng(length).bytes(length)
    value = stored(b"images", 5, payload)
    values = [value[:at] + bytes([byte ^ 1]) + value[at + 1 :] for at, byte in enumerate(value)]
    values += [stored(b"images", 6, payload), stored(b"extras", 5, payload)]
    assert not any(digests_read(tmp_path / "values", b"images", [5] * len(values), values))
