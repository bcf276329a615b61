import pickle
import shutil

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import captiondb
from captiondb import (
    AspectBuckets,
    CaptionDataset,
    CaptionDBError,
    ColumnWriter,
    LmdbReader,
    Loader,
    Mix,
    RandomResizedCrop,
)
from tests.columns.support import (
    CAPTIONS,
    IDS,
    INCLUDE,
    RECORDS,
    check_batch,
    embeddings,
    latent,
    write,
    write_columns,
)
from tests.columns.test_join import damage
from tests.websites import site  # noqa: F401

VIEWS = {
    "whole": lambda reader: reader,
    "subset": lambda reader: reader.subset(50, captions=2),
    "split": lambda reader: reader.split([0.5, 0.5], by="image_id")[1],
    "plain split": lambda reader: reader.split([0.5, 0.5])[0],
    "weighted": lambda reader: reader.weighted(range(40), epoch_size=30),
    "pairs": lambda reader: reader.pairs(),
    "pairs of a subset": lambda reader: reader.subset(50, captions=2).pairs().subset(60),
    "select": lambda reader: reader.select([5, 1, 5]),
    "select_ids": lambda reader: reader.select_ids([110, 102]),
    "slice": lambda reader: reader[3:30:2],
    "filter": lambda reader: reader.filter(lambda record: record.image_id % 3),
    "repeat": lambda reader: reader.repeat(2),
}


def latents_of(reader, **options):
    return CaptionDataset(reader, image=False, include=INCLUDE, **options)


def plain(batches):
    """In a form that compares by type, shape and value."""
    if isinstance(batches, torch.Tensor):
        return batches.dtype, batches.tolist()
    if isinstance(batches, dict):
        return {name: plain(value) for name, value in batches.items()}
    return list(map(plain, batches)) if isinstance(batches, list | Loader | DataLoader) else batches


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_join_before_or_after_any_view_changes_no_sample(reader, column_file, view):
    crop = RandomResizedCrop(8)
    due = list(Loader(CaptionDataset(view(reader), crop=crop), 8, num_workers=0))
    for joined in (view(reader.join(column_file)), view(reader).join(column_file)):
        dataset = CaptionDataset(pickle.loads(pickle.dumps(joined)), crop=crop, include=INCLUDE)
        for batch, without in zip(Loader(dataset, 8, num_workers=2), due, strict=True):
            check_batch(batch)
            assert plain({name: batch[name] for name in without}) == plain(without)


def test_without_the_image_samples_are_the_same_and_only_what_is_named_is_read(
    small_file, tmp_path, joined
):
    options = {"crop": RandomResizedCrop(8), "flip": 0.5, "include": ["latent", "flipped"]}
    options["invariant"] = ["latent"]
    due = plain(Loader(CaptionDataset(joined, **options), 8))
    shutil.copy(small_file, path := tmp_path / "images.lmdb")
    columns = write_columns(tmp_path / "columns.lmdb")
    for image_id, image, _ in RECORDS:
        damage(path, image[-60:-2])
        damage(columns, embeddings(image_id).tobytes())
    reader = LmdbReader(path).join(columns)
    found = plain(Loader(CaptionDataset(reader, image=False, **options), 8))
    assert found == [{name: batch[name] for name in batch if name != "image"} for batch in due]
    with pytest.raises(CaptionDBError, match=r"columns\.lmdb.*damaged"):
        list(Loader(latents_of(reader), 8))


def keep(sample, rng):
    return sample


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_processes_and_a_stock_dataloader_give_the_same_batches(
    reader, column_file, tmp_path
):
    odd = write(
        tmp_path / "odd.lmdb",
        ragged=lambda i: np.arange(i % 3, dtype=np.int8),
        narrow=lambda i: torch.full((2,), i, dtype=torch.bfloat16),
        tags=lambda i: {"a": [i]} if i % 2 else None,
        good=lambda i: i % 2 == 0,
    )
    joined, include = reader.join(column_file, odd), [*INCLUDE, "ragged", "narrow", "tags", "good"]
    dataset = CaptionDataset(joined, image=False, include=include)
    due = plain(Loader(dataset, 8, num_workers=2))
    ids = due[0]["image_id"][1]
    assert due[0]["ragged"] == [(torch.int8, list(range(i % 3))) for i in ids]
    assert due[0]["narrow"] == (torch.bfloat16, [[i, i] for i in ids])
    assert due[0]["tags"] == [{"a": [i]} if i % 2 else None for i in ids]
    assert due[0]["good"] == (torch.bool, [i % 2 == 0 for i in ids])
    hooked = CaptionDataset(joined, image=False, include=include, process=keep)
    assert plain(Loader(hooked, 8, num_workers=1)) == due
    dataset.set_epoch(0)
    assert plain(DataLoader(dataset, 8, num_workers=1, collate_fn=dataset.collate)) == due
    check_batch(next(iter(DataLoader(latents_of(joined), 8))))
    as_numpy = next(iter(Loader(dataset, 8, output="numpy")))
    assert as_numpy["narrow"].tolist() == due[0]["narrow"][1]


@pytest.mark.integration
def test_spawned_workers_read_the_columns(joined):
    for batch in DataLoader(latents_of(joined), 20, num_workers=1, multiprocessing_context="spawn"):
        check_batch(batch)


@pytest.mark.parametrize("pad", [False, True])
def test_ranks_write_parts_with_padding_and_then_train_from_them(reader, tmp_path, logs, pad):
    parts = [tmp_path / f"part-{rank}.lmdb" for rank in range(3)]
    for rank, part in enumerate(parts):
        with ColumnWriter(part) as writer:
            dataset = CaptionDataset(reader, image=False)
            for batch in Loader(dataset, 4, rank=rank, world_size=3, pad=pad, num_workers=0):
                ids = batch["image_id"]
                writer.add_batch(ids, latent=np.stack([latent(i) for i in ids.tolist()]))
    dataset, seen = CaptionDataset(reader.join(*parts), image=False, include=["latent"]), []
    for rank in range(2):
        for batch in Loader(dataset, 8, rank=rank, world_size=2, num_workers=0):
            seen += batch["image_id"][batch["valid"]].tolist()
            assert np.array_equal(batch["latent"], [latent(i) for i in batch["image_id"].tolist()])
    assert sorted(seen) == IDS
    assert not any("padding" in message for message in logs)


@pytest.mark.parametrize(("ranks", "size"), [(2, 32), (8, 8)])
def test_ranks_that_padding_gives_the_very_same_ids_join(reader, tmp_path, ranks, size):
    parts = [tmp_path / f"part-{rank}.lmdb" for rank in range(ranks)]
    dataset = CaptionDataset(reader, image=False, crop=AspectBuckets(32, step=8))
    for rank, part in enumerate(parts):
        with ColumnWriter(part) as writer:
            for batch in Loader(dataset, size, rank=rank, world_size=ranks, pad=True):
                writer.add_batch(batch["image_id"], score=batch["image_id"])
    assert [one.extra["score"] for one in reader.join(*parts).records()] == IDS


def test_a_checkpoint_resumes_with_its_own_columns_only(reader, joined, tmp_path):
    due, loader = plain(Loader(latents_of(joined), 8)), Loader(latents_of(joined), 8)
    next(iter(loader))
    state = loader.state_dict()
    same = write_columns(tmp_path / "shards", shard_size="200kB")
    resumed = Loader(latents_of(reader.join(same)), 8)
    resumed.load_state_dict(state)
    assert plain(resumed) == due[1:]
    for other in (reader, reader.join(write(tmp_path / "other.lmdb", latent=latent))):
        with pytest.raises(CaptionDBError, match="other data"):
            Loader(CaptionDataset(other, image=False), 8).load_state_dict(state)


def test_a_mix_reads_each_readers_columns_and_needs_them_of_all(reader, joined, tmp_path):
    other = reader.select_ids(IDS[:9]).join(write_columns(tmp_path / "few.lmdb", IDS[:9]))
    for batch in Loader(latents_of(Mix([joined, other.pairs()], [1, 1])), 16):
        check_batch(batch)
    with pytest.raises(CaptionDBError, match="lacks latent"):
        latents_of(Mix([joined, reader], [1, 1]))


def test_latents_of_one_bucket_share_a_shape_and_a_flip_takes_the_flipped_ones(reader, tmp_path):
    buckets, path, due = AspectBuckets(32, step=8, center=True), tmp_path / "latents.lmdb", {}
    with ColumnWriter(path) as writer:
        for batch in Loader(CaptionDataset(reader, crop=buckets), 8):
            latents = batch["image"][..., ::4, ::4]
            writer.add_batch(batch["image_id"], latent=latents, latent_flipped=latents.flip(-1))
            due.update(zip(batch["image_id"].tolist(), latents, strict=True))
    options = {"crop": buckets, "flip": 0.5, "include": ["latent", "flipped"]}
    batches = list(Loader(CaptionDataset(reader.join(path), image=False, **options), 4))
    assert len({batch["latent"].shape[1:] for batch in batches}) > 1
    assert 0 < sum(batch["flipped"].sum() for batch in batches) < 40
    for batch in batches:
        for i, found, flipped in zip(
            batch["image_id"], batch["latent"], batch["flipped"], strict=True
        ):
            assert torch.equal(found, due[int(i)].flip(-1) if flipped else due[int(i)])


def test_all_captions_come_with_all_their_rows(joined):
    dataset = CaptionDataset(joined, image=False, caption="all", include=["embedding", "match"])
    batch = next(iter(Loader(dataset, 8)))
    ids = batch["image_id"].tolist()
    assert [rows.tolist() for rows in batch["embedding"]] == [embeddings(i).tolist() for i in ids]
    assert batch["match"] == [[f"of {caption}" for caption in CAPTIONS[i]] for i in ids]


def test_a_record_without_captions_has_no_rows(tmp_path):
    captiondb.pack([RECORDS[0], (101, RECORDS[1][1], [])], path := tmp_path / "images.lmdb")
    rows = write(tmp_path / "rows.lmdb", ["rows"], [101, 100], rows=lambda i: np.ones((101 - i, 2)))
    joined = LmdbReader(path, shuffle=False).join(rows)
    assert [len(joined.columns(i)["rows"]) for i in range(2)] == [1, 0]
    assert CaptionDataset(joined, include=["caption_index"])[1]["caption_index"] == -1
    with pytest.raises(CaptionDBError, match="101 has no caption"):
        CaptionDataset(joined, include=["rows"])[1]


class Inverting(LmdbReader):
    def __getitem__(self, index):
        image_id, image, captions = super().__getitem__(index)
        return image_id, 255 - image, captions


def test_a_readers_subclass_keeps_its_columns(small_file, column_file):
    joined = Inverting(small_file).join(column_file).pairs()
    dataset = CaptionDataset(joined, crop=RandomResizedCrop(8), include=INCLUDE)
    check_batch(next(iter(Loader(dataset, 16, num_workers=0))))


def test_a_stored_crop_stands_in_for_the_crops_own(reader, tmp_path):
    path = write(tmp_path / "crops.lmdb", crop_top_left=lambda i: np.array([i, 0]))
    sample = CaptionDataset(reader.join(path), image=False, include=["crop_top_left"])[0]
    assert sample["crop_top_left"].tolist() == [sample["image_id"], 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"include": ["latnet"]}, "latent"),
        ({"include": ["latent"], "crop": {"latent": None}}, "used twice"),
        ({"include": ["caption_index"], "caption": "all"}, "no caption_index"),
        ({"image": False, "transform": abs}, "image=False"),
        ({"image": False, "augment": [captiondb.RandomGrayscale()]}, "image=False"),
    ],
)
def test_settings_that_cannot_work_are_refused(joined, options, message):
    with pytest.raises(ValueError, match=message):
        CaptionDataset(joined, **options)


def test_a_flip_that_changes_no_array_is_refused_until_that_is_declared(joined):
    with pytest.raises(ValueError, match=r"latent_flipped.*invariant=\['latent'\]"):
        latents_of(joined, flip=0.5)
    with pytest.raises(ValueError, match="invariant must be one of"):
        latents_of(joined, flip=0.5, invariant=["latnet"])
    dataset = latents_of(joined, flip=0.5, swap_left_right=False, invariant=["latent"])
    assert "invariant=['latent']" in repr(dataset)


@pytest.mark.parametrize("shard_size", [None, "150kB"])
def test_columns_at_a_url_are_read_and_then_cached(s3, small_file, joined, tmp_path, shard_size):
    write_columns(s3.folder / "columns", shard_size=shard_size)
    shutil.copy(small_file, s3.folder)
    reader = LmdbReader(f"{s3.url}/{small_file.name}", cache_dir=tmp_path / "cache")
    dataset, due = (
        latents_of(reader.join(f"{s3.url}/columns")),
        plain(Loader(latents_of(joined), 8)),
    )
    assert plain(Loader(dataset, 8)) == due
    sent = s3.meter.bytes_sent
    assert plain(Loader(dataset, 8)) == due
    assert s3.meter.bytes_sent == sent


def test_storage_options_go_to_no_other_server(site, small_file, monkeypatch):  # noqa: F811
    shutil.copy(small_file, site.folder)
    options, given = {"headers": {"Authorization": "Bearer a-test"}}, []
    reader = LmdbReader(f"{site.url}/{small_file.name}", storage_options=options, cache_limit=0)
    monkeypatch.setattr("captiondb.reader.open_any", lambda *arguments: given.append(arguments[1]))
    for url in (f"{site.url}/a.lmdb", "http://127.0.0.1:1/a.lmdb", "s3://bucket/a.lmdb"):
        reader._open_joined(url)
    assert given == [options, None, None]
