"""TensorFlow and JAX. They start threads that make a later fork unsafe, so `test_frameworks.py`
runs these in a process of their own."""

import json
from itertools import islice

import jax
import keras
import numpy as np
import pytest
import tensorflow as tf

from captiondb import (
    AspectBuckets,
    CaptionDataset,
    CaptionDBError,
    CenterCrop,
    LmdbReader,
    Loader,
    pack,
    to_tensorflow,
)
from tests.columns.support import latent, write
from tests.support import make_records, picture, pillow_pixels
from tests.training.support import dataset_of


def test_numpy_output_with_padding_serves_jax_without_recompiling(small_file):
    dataset, traced = dataset_of(small_file), []

    @jax.jit
    def total(images, valid):
        traced.append(images.shape)
        return (images.sum(axis=(1, 2, 3), dtype="int32") * valid).sum()

    batches = list(Loader(dataset, 16, output="numpy", pad=True))
    assert all(
        type(batch[name]) is np.ndarray
        for batch in batches
        for name in ("image", "image_id", "valid")
    )
    assert batches[-1]["valid"].tolist() == [True] * 8 + [False] * 8
    expected = sum(int(batch["image"].sum()) for batch in Loader(dataset, 16))
    assert sum(int(total(batch["image"], batch["valid"])) for batch in batches) == expected
    assert traced == [(16, 3, 16, 16)]


def test_batches_are_the_loaders_with_channels_last(small_file):
    dataset = dataset_of(small_file)
    loader, batches = Loader(dataset, 16), to_tensorflow(dataset, 16, epochs=2, num_workers=2)
    assert len(batches) == 6
    assert batches.element_spec["image"] == tf.TensorSpec((None, 16, 16, 3), tf.uint8)
    for _ in range(2):  # Every pass is the same.
        loader.set_epoch(0)
        for ours, expected in zip(batches.as_numpy_iterator(), [*loader, *loader], strict=True):
            assert np.array_equal(ours["image"], expected["image"].permute(0, 2, 3, 1))
            assert ours["image_id"].tolist() == expected["image_id"].tolist()
            assert [text.decode() for text in ours["caption"]] == expected["caption"]


def test_full_batches_have_a_static_size_and_none_repeats_for_ever(small_file):
    dataset = dataset_of(small_file)
    assert to_tensorflow(dataset, 16, drop_last=True).element_spec["image"].shape == (16, 16, 16, 3)
    endless = to_tensorflow(dataset, 20, epochs=None, prefetch=0)
    assert endless.element_spec["caption"].shape == (20,)
    assert endless.cardinality() == tf.data.INFINITE_CARDINALITY
    assert len({batch["image"].numpy().tobytes() for batch in islice(endless, 9)}) == 9


def test_buckets_extras_and_all_captions_come_through(tmp_path):
    records = [(f"é{i}", data, texts[: i % 3], {"n": i}) for i, data, texts in make_records(12, 0)]
    pack(records, tmp_path / "a.lmdb")
    tokens = {"tokenizer": lambda text: [len(text)], "max_length": 2, "pad_id": 0}
    dataset = dataset_of(
        tmp_path / "a.lmdb", crop=AspectBuckets(24, 4), caption="all", include=["extra"], **tokens
    )
    seen = {}
    for batch in to_tensorflow(dataset, 3):
        assert batch["input_ids"].row_lengths().numpy().tolist() == list(
            map(len, batch["caption"].to_list())
        )
        for image_id, texts, extra in zip(
            batch["image_id"].numpy(),
            batch["caption"].to_list(),
            batch["extra"].numpy(),
            strict=True,
        ):
            seen[image_id.decode()] = [text.decode() for text in texts], json.loads(extra)
    assert seen == {record[0]: record[2:] for record in records}


def test_tokens_padded_to_the_longest_differ_in_length_from_batch_to_batch(tmp_path):
    pack([(i, picture(8, 8), ["a" * (i + 1)]) for i in range(4)], tmp_path / "a.lmdb")
    tokens = {"tokenizer": lambda text: list(text.encode()), "pad_id": 0, "padding": "longest"}
    for caption in ("first", "all"):
        dataset = dataset_of(tmp_path / "a.lmdb", {"shuffle": False}, caption=caption, **tokens)
        batches = to_tensorflow(dataset, 2)
        assert [batch["input_ids"].numpy().shape[-1] for batch in batches] == [2, 4]


def test_keras_learns_from_it(tmp_path):
    pack(
        [(i, picture(20, 20, i) // 2 + i % 2 * 127, ["dark", "light"][i % 2]) for i in range(64)],
        tmp_path / "a.lmdb",
    )
    batches = to_tensorflow(dataset_of(tmp_path / "a.lmdb"), 16)
    pairs = batches.map(
        lambda batch: (batch["image"], tf.cast(batch["caption"] == "light", tf.float32))
    )
    keras.utils.set_random_seed(0)
    layers = [
        keras.layers.Rescaling(2 / 255, -1),
        keras.layers.GlobalAveragePooling2D(),
        keras.layers.Dense(1, "sigmoid"),
    ]
    model = keras.Sequential(layers)
    model.compile(keras.optimizers.Adam(0.3), "binary_crossentropy", metrics=["accuracy"])
    history = model.fit(pairs, epochs=6, verbose=0).history
    assert history["loss"][-1] < history["loss"][0] / 2 and history["accuracy"][-1] == 1


def test_pack_takes_tuples_of_encoded_images_and_tfdss_dicts(tmp_path):
    records = make_records(5)
    ids, images, captions = map(list, zip(*records, strict=True))
    tuples = tf.data.Dataset.from_tensor_slices((ids, images, tf.ragged.constant(captions)))
    assert pack(tuples, tmp_path / "a").fingerprint == pack(records, tmp_path / "b").fingerprint

    def as_coco_captions(image_id, data, texts):
        fields = {"text": texts, "id": tf.range(tf.size(texts))}
        image = tf.io.decode_jpeg(data, dct_method="INTEGER_ACCURATE")
        return {"image": image, "image/id": image_id, "image/filename": "a.jpg", "captions": fields}

    pack(tuples.map(as_coco_captions).filter(lambda row: True), tmp_path / "c")
    for item, (image_id, data, texts) in zip(
        LmdbReader(tmp_path / "c", False), records, strict=True
    ):
        assert item[::2] == (image_id, texts) and np.array_equal(item[1], pillow_pixels(data))
    with pytest.raises(CaptionDBError, match="never ends"):
        pack(tuples.repeat(), tmp_path / "d")


def test_single_epochs_start_at_the_datasets_and_go_on_with_each_pass(small_file):
    dataset = dataset_of(small_file)
    dataset.set_epoch(3)
    loader, batches = Loader(dataset, 40), to_tensorflow(dataset, 40)
    loader.set_epoch(3)
    for _ in range(2):
        (ours,), (expected,) = batches, loader
        assert ours["image_id"].numpy().tolist() == expected["image_id"].tolist()


def test_a_launched_process_takes_the_share_and_the_later_epoch_that_it_is_given(
    small_file, monkeypatch
):
    monkeypatch.setenv("WORLD_SIZE", "2")
    dataset, share = dataset_of(small_file), {"rank": 1, "world_size": 2}
    batches = to_tensorflow(dataset, 20, **share)
    dataset.set_epoch(5)
    ((ours,), (expected,)) = batches, Loader(dataset, 20, **share)
    assert ours["image_id"].numpy().tolist() == expected["image_id"].tolist()


def test_a_zip_of_two_passes_is_refused_and_a_peek_harms_no_later_pass(small_file):
    batches = to_tensorflow(dataset_of(small_file), 1)
    peek = iter(batches)
    next(peek)
    assert len({int(batch["image_id"][0]) for batch in batches}) == 40
    with pytest.raises(tf.errors.InvalidArgumentError, match="use one map"):
        list(tf.data.Dataset.zip(batches, batches))


def test_images_are_channels_last_wherever_process_puts_them(small_file):
    dataset = dataset_of(
        small_file, crop=AspectBuckets(24, 4), process=lambda s, rng: (s["image"], s["image_id"])
    )
    shapes = {tuple(images.shape[1:]) for images, _ in to_tensorflow(dataset, 4, num_workers=0)}
    assert len(shapes) > 1 and {shape[2] for shape in shapes} == {3}


def test_joined_arrays_keep_their_axes_and_pictures_become_channels_last(small_file, tmp_path):
    def by_bucket(image_id):
        return latent(image_id, (3, 2, 4 + image_id % 4))

    path = write(
        tmp_path / "columns.lmdb",
        latent=lambda i: latent(i, (3, 4, 5)),
        narrow=lambda i: tf.constant([i, 0.5], tf.bfloat16),
        uneven=by_bucket,
        score=lambda i: i / 2 if i % 2 else i,
        tags=lambda i: [i] if i % 2 else None,
    )
    joined = LmdbReader(small_file).join(path, control=small_file)
    options = {"crop": CenterCrop(8), "include": ["latent", "narrow", "score", "tags", "control"]}
    batches = to_tensorflow(CaptionDataset(joined, **options), 8)
    assert batches.element_spec["latent"] == tf.TensorSpec((8, 3, 4, 5), tf.float16)
    for batch in batches.as_numpy_iterator():
        ids = batch["image_id"].tolist()
        assert np.array_equal(batch["latent"], [latent(i, (3, 4, 5)) for i in ids])
        assert batch["narrow"].tolist() == [[i, 0.5] for i in ids]
        assert batch["score"].tolist() == [i / 2 if i % 2 else i for i in ids]
        assert list(map(json.loads, batch["tags"])) == [[i] if i % 2 else None for i in ids]
        assert batch["control"].shape == (8, 8, 8, 3)
        assert np.array_equal(batch["control"], batch["image"])
    uneven = to_tensorflow(CaptionDataset(joined, image=False, include=["uneven"]), 1)
    assert uneven.element_spec["uneven"].shape.as_list() == [1, 3, 2, None]
    assert {batch["uneven"].shape[3] for batch in uneven} == {4, 5, 6, 7}
