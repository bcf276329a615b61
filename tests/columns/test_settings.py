"""What a dataset does to a sample, its stored values follow, or the dataset is refused."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from captiondb import CaptionDataset, CenterCrop, ColumnWriter, Loader, RandomCrop
from tests.columns.support import CAPTIONS, IDS, write


def stored(joined, *include, **options):
    return CaptionDataset(joined, image=False, include=include, **options)


@pytest.mark.parametrize("empty", [np.array([9, 9, 9]), torch.full((1, 3), 9.0), 9])
def test_a_dropped_caption_gets_the_row_that_was_given_for_it(joined, empty):
    dropped = {"embedding": empty, "match": "none"}
    dataset = stored(joined, "embedding", "match", caption_dropout=0.5, dropped=dropped)
    (batch,) = Loader(dataset, 40)
    assert 5 < batch["caption"].count("") < 35
    assert batch["embedding"].dtype == torch.int32
    for row, (image_id, caption) in enumerate(
        zip(batch["image_id"].tolist(), batch["caption"], strict=True)
    ):
        due = [image_id, CAPTIONS[image_id].index(caption), 7] if caption else [9, 9, 9]
        assert batch["embedding"][row].tolist() == due
        assert batch["match"][row] == (f"of {caption}" if caption else "none")
    whole = stored(joined, "embedding", caption="all", caption_dropout=1, dropped=dropped)
    assert whole[2]["embedding"].tolist() == [[9, 9, 9]] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"caption_dropout": 0.1}, r"dropped=\{'embedding': value\}"),
        ({"caption_transform": lambda text, rng: text}, "caption_transform changes"),
        ({"flip": 0.5}, "embedding_flipped .* swap_left_right=False"),
    ],
)
def test_a_row_that_cannot_follow_its_caption_is_refused_until_it_is_declared(
    joined, options, message
):
    for image in (True, False):
        with pytest.raises(ValueError, match=message):
            CaptionDataset(joined, image=image, include=["embedding"], **options)
    sample = stored(joined, "embedding", invariant=["embedding"], **options)[0]
    assert sample["embedding"].tolist() == [100, 0, 7]


@pytest.mark.parametrize(
    ("dropped", "message"),
    [
        ({"embedding": np.zeros(4)}, r"int32\[3\]"),
        ({"embedding": [0.5, 1, 2**40]}, "do not fit"),
        ({"latent": 0}, "per_caption columns"),
        (0, "dict"),
    ],
)
def test_a_wrong_value_for_dropped_captions_is_named(joined, dropped, message):
    with pytest.raises((TypeError, ValueError), match=message):
        stored(joined, "embedding", caption_dropout=0.5, dropped=dropped)


def test_a_flipped_sample_takes_the_row_of_its_swapped_caption(reader, tmp_path):
    names, captions = ["text", "text_flipped"], ["a dog on the left"]
    with ColumnWriter(path := tmp_path / "a.lmdb", source=reader, per_caption=names) as writer:
        for image_id in IDS:
            writer.add(
                image_id, captions=captions, text=captions, text_flipped=["a dog on the right"]
            )
    for swap in (True, False):
        (batch,) = Loader(stored(reader.join(path), "text", flip=0.5, swap_left_right=swap), 40)
        assert batch["text"] == batch["caption"]
        assert len(set(batch["text"])) == 1 + swap


def test_a_random_crop_is_not_reported_beside_a_stored_latent(joined, small_file):
    for name, view in ("crop_top_left", joined), ("control", joined.join(control=small_file)):
        with pytest.raises(ValueError, match=f"{name} would follow a random crop"):
            stored(view, "latent", name, crop=RandomCrop(8))
        assert name in stored(view, "latent", name, crop=CenterCrop(8))[0]


def test_hashes_of_64_bits_keep_every_bit_and_one_type(reader, tmp_path):
    hashes = np.random.default_rng(0).integers(2**64, size=40, dtype=np.uint64)
    with ColumnWriter(path := tmp_path / "hashes.lmdb") as writer:
        writer.add_batch(IDS, hash=hashes, mixed=[2**60 + 1, 0.5] * 20)
    dataset, due = (
        stored(reader.join(path), "hash", "mixed"),
        dict(zip(IDS, hashes.tolist(), strict=True)),
    )
    for batch in (*Loader(dataset, 1), *Loader(dataset, 40), *DataLoader(dataset, 3)):
        assert batch["hash"].dtype == torch.uint64
        assert batch["hash"].tolist() == [due[image_id] for image_id in batch["image_id"].tolist()]
    assert next(iter(DataLoader(dataset, 2)))["mixed"] == [2**60 + 1, 0.5]


def test_top_keeps_the_highest_and_breaks_ties_as_a_subset_does(reader, tmp_path):
    joined = reader.join(write(tmp_path / "a.lmdb", score=lambda i: 2**63 + i % 13, same=bool))
    best = joined.top("score", 30)
    assert [one.extra["score"] for one in best.records()] == sorted(
        (2**63 + i % 13 for i in IDS), reverse=True
    )[:12]
    assert set(joined.top("same", count=9).ids()) == set(reader.subset(count=9).ids())
    assert joined[::-1].top("score", 30).ids() == best.ids()
    assert reader.top(lambda record: -record.image_id, count=2).ids() == [100, 101]


def test_top_ranks_pairs_and_names_what_it_cannot_rank(reader, tmp_path):
    values = {"each": lambda i: [i + n / 10 for n in range(len(CAPTIONS[i]))]}
    values["odd"] = lambda i: float("nan") if i == 105 else i
    joined = reader.join(write(tmp_path / "a.lmdb", ["each"], **values))
    best = joined.pairs().top("each", count=3)
    assert [one.captions for one in best.records()] == [
        [c] for c in CAPTIONS[139] + CAPTIONS[138][::-1]
    ][:3]
    for arguments, message in (
        (("each", 30), r"call pairs\(\) first"),
        (("odd", 30), "105 has the empty value nan"),
        (("od", 30), "no extra field 'od'"),
        (("odd",), "a percentage or a count"),
        (("odd", 0.3), "leaves none"),
    ):
        with pytest.raises(ValueError, match=message):
            joined.top(*arguments)
