import pickle

import pytest

import captiondb
from captiondb.images.encoded import Blobs
from captiondb.store import pickles
from captiondb.store.read.opening import open_store
from captiondb.store.read.unpickling import Texts, load_captions, load_many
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


@pytest.mark.parametrize("image_id", [-(2**63), "狗/a.jpg"])
def test_records_cut_by_the_kernel_are_what_pickle_loads(image_id):
    format = "png-tiles", 2**31 - 1, 3, (70_000, 5), 8, 2**31 - 1
    record = pickles.dump(image_id, ["A dog", "", "一只狗"], format, 2**64 - 1, 2**63)
    due_id, (due_format, *digests, _), captions = pickle.loads(record, buffers=[b""])
    found = load_many(Blobs.of([record, record]))
    assert (found.ids, found.captions) == ([due_id] * 2, [captions] * 2)
    assert list(found.formats()) == [due_format] * 2
    assert [found.image_digests[1], found.extra_digests[1]] == digests


@pytest.mark.parametrize(
    "format",
    [("raw", 0, 8, (8, 8), 1, 0), ("raw", 8, 8, (8, -1), 1, 0), ("raw", 8, 8, (8, 8), 9, 0)],
)
def test_the_kernel_gives_no_format_that_an_image_cannot_have(format):
    assert load_many(Blobs.of([pickles.dump(1, [], format, 1, 0)])) is None
