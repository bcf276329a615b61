"""The loop that every pass over a store uses."""

import numpy as np
import pytest

import captiondb
from captiondb.sampling.selection import Listed
from captiondb.store.read.opening import open_store
from tests.store.read.test_damage import flip_byte_in
from tests.support import make_records


@pytest.mark.parametrize("threads", [0, 2])
def test_a_scan_gives_runs_in_order_from_any_kind_of_positions(small_file, threads):
    store, wanted = open_store(small_file), [5, 1, 1, 9, 0]
    for positions in (wanted, np.array(wanted), Listed(store, np.array(wanted))):
        runs = store.scan(repr, positions, size=2, threads=threads)
        assert list(runs) == ["[5, 1]", "[1, 9]", "[0]"]
    assert list(store.scan(list, threads=threads)) == [list(range(store.count))]
    assert list(store.scan(list, [], threads=threads)) == []


@pytest.mark.parametrize("shard_size", [None, "10kB"])
@pytest.mark.parametrize(
    "ids", [[0, -1, 256, 2**63 - 1, -(2**63)], ["", "a\0", "猫\ud800", "17", "long" * 99]]
)
def test_ids_alone_are_read_exactly_and_damage_is_named(tmp_path, ids, shard_size):
    records = [(one, *record[1:]) for one, record in zip(ids, make_records(5), strict=True)]
    captiondb.pack(records, path := tmp_path / "a", shard_size=shard_size)
    wanted = [4, 0, 0, 2, 3, 1]
    assert open_store(path).ids_at(wanted) == [ids[position] for position in wanted]
    caption = records[2][2][0].encode()
    files = path.glob("*.lmdb") if shard_size else [path]
    flip_byte_in(next(file for file in files if caption in file.read_bytes()), caption)
    with pytest.raises(captiondb.CaptionDBError, match="record 2 is damaged"):
        open_store(path).ids_at(wanted)
