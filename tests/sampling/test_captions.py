"""Views of a few captions of each image, and of one in each item."""

import pytest

from captiondb import CaptionDataset, LmdbReader, Loader, pack
from tests.sampling.support import key_hash, reader_of
from tests.support import labelled, pillow_pixels

PAIRS = [(image_id, caption) for image_id, _, captions, _ in labelled() for caption in captions]


def pairs_in(view):
    return [(record.image_id, caption) for record in view.records() for caption in record.captions]


@pytest.mark.parametrize("most", [1, 2, 9])
def test_the_kept_captions_are_those_of_lowest_hash_with_their_own_fields(reader, most):
    view = reader.subset(seed=4, captions=most)
    assert len(view) == 60
    for image_id, _, captions, _ in labelled():
        ranked = sorted(captions, key=lambda text: key_hash("caption", 4, f"{image_id}:{text}"))
        kept = [text for text in captions if text in ranked[:most]]
        record = view.by_id(image_id)
        assert record.captions == view.by_id(image_id, image=True)[2] == kept
        assert record.extra["captions"] == [{"of": text} for text in kept]


def test_fewer_captions_lie_inside_more_however_they_are_asked_for(reader):
    one, two = reader.subset(50, captions=1), reader.subset(captions=2)
    assert set(pairs_in(one)) < set(pairs_in(two)) < set(PAIRS)
    assert pairs_in(two.subset(50, captions=1)) == pairs_in(one) == pairs_in(one.pairs())
    assert pairs_in(reader.pairs().subset(captions=2)) == pairs_in(two)


def test_an_epoch_of_pairs_has_each_caption_once_with_its_picture_and_fields(reader):
    view, images = reader.pairs(), {record[0]: record[1] for record in labelled()}
    assert pairs_in(view) == PAIRS and view.ids() == [image_id for image_id, _ in PAIRS]
    assert sorted((image_id, *captions) for image_id, _, captions in view) == PAIRS
    assert all((pixels == pillow_pixels(images[one])).all() for one, pixels, _ in view[:9])
    batches = list(Loader(CaptionDataset(view, include=["extra"]), 1, num_workers=0))
    assert sorted((int(batch["image_id"]), *batch["caption"]) for batch in batches) == PAIRS
    assert all(one["extra"][0]["captions"] == [{"of": one["caption"][0]}] for one in batches)
    assert view.get_keys() == [b"%d" % (image_id - 100) for image_id, _ in PAIRS]


def test_filtered_pairs_are_packed_as_records_of_the_captions_that_passed(reader, tmp_path):
    view = reader.pairs().filter(lambda record: not record.captions[0].endswith("0"))
    report = pack(view, tmp_path / "a.lmdb")
    assert (report.count, report.skipped) == (40, 0)
    assert pairs_in(LmdbReader(tmp_path / "a.lmdb")) == [p for p in PAIRS if p[1][-1] != "0"]
    assert view.by_id(102).captions == labelled(3)[2][2][1:]
    with pytest.raises(KeyError):
        view.by_id(100)


def test_the_pairs_of_an_image_cannot_leak_across_a_split(reader):
    with pytest.raises(ValueError, match="split first"):
        reader.pairs().split([0.5, 0.5], by="@position")
    assert [pairs_in(part) for part in reader.pairs().split([0.5, 0.5])] == [
        pairs_in(part) for part in reader.split([0.5, 0.5], by="image_id")
    ]


def test_records_without_a_caption_have_no_pair_and_are_reported(tmp_path, logs):
    records = [(one, image, captions * (one % 2)) for one, image, captions, _ in labelled(5)]
    view = reader_of(records, tmp_path / "a.lmdb").pairs()
    assert [item[0] for item in sorted(view, key=lambda item: item[0])] == [101, 101, 103]
    assert "leaves out 3 records" in logs[-1]
    assert len(view[:0].pairs()) == len(LmdbReader(tmp_path / "a.lmdb")[:0].pairs()) == 0
