import pickle

import pytest

import captiondb
from captiondb.store import pickles
from captiondb.store.read.captions import Texts, load_captions
from captiondb.store.read.opening import open_store
from tests.support import picture

CAPTIONS = [["A dog", "", "一只狗 \ud83d"], [], ["X" * 70_000], ["e"]]


@pytest.mark.parametrize("shard_size", [None, 600])
@pytest.mark.parametrize("ids", [[1, -1, 2**63 - 1, 0], ["a", "狗", "X" * 300, "e"]])
def test_captions_cut_from_records_are_those_that_were_packed(tmp_path, ids, shard_size):
    records = [(one, picture(8, 8), own) for one, own in zip(ids, CAPTIONS, strict=True)]
    captiondb.pack(records, tmp_path / "a.lmdb", shard_size=shard_size)
    found, texts, counts = load_captions(open_store(tmp_path / "a.lmdb").record_payloads(range(4)))
    due = Texts.of(caption for own in CAPTIONS for caption in own)
    assert (found, counts.tolist()) == (ids, [3, 0, 1, 1])
    assert (texts.data.tobytes(), texts.ends.tolist()) == (due.data.tobytes(), due.ends.tolist())


def test_a_record_of_another_layout_or_cut_short_is_refused():
    whole = pickles.dump("id", ["A dog", "runs"], ("jpeg", 8, 8, (8, 8), 1, 0), 1, 0)
    for other in [pickle.dumps((1, 2, ["a"])), *(whole[:size] for size in range(len(whole)))]:
        with pytest.raises(pickles.InvalidRecord):
            load_captions([whole, other])
