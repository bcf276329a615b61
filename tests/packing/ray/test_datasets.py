"""`to_ray`, and Ray Datasets as sources."""

import json
import os

import numpy as np
import pytest

import captiondb
from captiondb import CaptionDBError, LmdbReader
from tests.conversations import CONVERSATIONS, conversations_in, write_chats
from tests.packing.ray.support import SHARD, assert_same_as_here
from tests.sources.support import hashed
from tests.support import ROOT, image_bytes, make_records, picture, pillow_pixels, run_python

pytestmark = pytest.mark.xdist_group("ray")
RECORDS = make_records(130)
AWKWARD = [
    ("007", [], {"n": 1, "big": 2**70, "extra": {"a": None}}),
    ("", ["", " nul\0"], {"n": 1.0, "list": [1, "a", [2.5]], "image": "x"}),
    ("猫\0", ["é", "é"], {"captions": [{"id": 1}, {}], "infinite": float("inf")}),
    ("not utf-8 \udcff", ["half \ud83d"], {}),
]


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    path = tmp_path_factory.mktemp("packed") / "shards"
    notes = [{"captions": [{"n": n} for n in range(len(captions))]} for *_, captions in RECORDS]
    records = [(*record, extra) for record, extra in zip(RECORDS, notes, strict=True)]
    captiondb.pack(records, path, shard_size=SHARD)
    return path


def test_rows_are_the_selection_before_the_shuffle(cluster, packed):
    reader = LmdbReader(packed, percentage=80)
    rows = captiondb.to_ray(reader).take_all()
    assert [row["image_id"] - 100 for row in rows] == list(map(int, reader.get_keys()))
    for row in rows:
        _, data, captions = RECORDS[row["image_id"] - 100]
        assert list(row) == ["image_id", "image", "captions", "extra"]
        assert row["image"].dtype == np.uint8 and np.array_equal(row["image"], pillow_pixels(data))
        assert row["captions"] == captions
        assert json.loads(row["extra"]) == {"captions": [{"n": n} for n in range(len(captions))]}


def test_nothing_is_read_until_it_runs_and_a_replaced_dataset_is_refused(cluster, tmp_path):
    captiondb.pack(RECORDS[:3], tmp_path / "a.lmdb")
    dataset = captiondb.to_ray(LmdbReader(tmp_path / "a.lmdb"))
    captiondb.pack(RECORDS[3:6], tmp_path / "a.lmdb", overwrite=True)
    with pytest.raises(CaptionDBError, match=r"^[^\n]*a\.lmdb has changed[^\n]*$"):
        captiondb.pack(dataset, tmp_path / "b.lmdb")


@pytest.mark.parametrize("ray", [None, "auto"])
@pytest.mark.parametrize("count", [3, 4], ids=["text", "lone surrogates"])
def test_awkward_fields_and_stored_images_come_back_exactly(cluster, tmp_path, ray, count):
    pixels = picture()
    images = [
        image_bytes(pixels, orientation=6),
        pixels,
        image_bytes(pixels, "WEBP"),
        RECORDS[0][1],
    ]
    records = [(i, image, c, extra) for (i, c, extra), image in zip(AWKWARD, images, strict=True)]
    first = captiondb.pack(records[:count], tmp_path / "a.lmdb", short_edge_size=48)
    dataset = captiondb.to_ray(LmdbReader(first.output), stored=True).map_batches(lambda rows: rows)
    second = captiondb.pack(dataset, tmp_path / "b", ray=ray)
    back = [(r.image_id, r.captions, r.extra) for r in LmdbReader(second.output).records()]
    assert json.dumps(back, sort_keys=True) == json.dumps(AWKWARD[:count], sort_keys=True)
    assert second.fingerprint == first.fingerprint


def test_pixels_alone_come_back_without_loss_and_in_order(cluster, packed, tmp_path):
    assert_same_as_here(captiondb.to_ray(LmdbReader(packed)), tmp_path, cluster)
    reader = LmdbReader(tmp_path / "there", shuffle=False)
    for (image_id, image, captions), record in zip(reader, RECORDS, strict=True):
        assert (image_id, captions) == record[::2]
        assert np.array_equal(image, pillow_pixels(record[1]))


def test_a_step_may_change_pixels_captions_and_columns(cluster, packed, tmp_path):
    def step(row):
        image = row["image"][::-1] if row["image_id"] % 2 else row["image"]
        return row | {"image": image, "captions": ["new", row["captions"][-1]], "score": 0.5}

    dataset = captiondb.to_ray(LmdbReader(packed), stored=True).map(step)
    captiondb.pack(dataset, tmp_path / "out", ray="auto")
    reader = LmdbReader(tmp_path / "out", shuffle=False)
    captiondb.export(reader, tmp_path / "files", format="folder")
    assert len(list(tmp_path.glob("files/**/*.jpg"))) == len(RECORDS) // 2
    for index, (image_id, data, captions) in enumerate(RECORDS):
        assert np.array_equal(reader[index][1], pillow_pixels(data)[:: -1 if image_id % 2 else 1])
        # With as many captions as before, the first counts as reworded and keeps its fields.
        notes = [{"n": 0} if len(captions) == 2 else {}, {"n": len(captions) - 1}]
        assert reader.record(index).extra == {"captions": notes, "score": 0.5}


def test_a_garbled_stored_image_is_refused(cluster, packed, tmp_path):
    dataset = captiondb.to_ray(LmdbReader(packed, shuffle=False)[:2], stored=True)
    garbled = dataset.map(lambda row: row | {"stored": row["stored"][:-1]})
    with pytest.raises(CaptionDBError, match="'stored' of image_id 100 is not as"):
        captiondb.pack(garbled, tmp_path / "out", ray="auto")


def test_a_dataset_with_columns_of_its_own_is_read_as_a_table(cluster, tmp_path):
    rows = [{"jpg": data, "txt": text} for _, data, captions in RECORDS for text in captions]
    dataset = pytest.importorskip("ray.data").from_items(rows, override_num_blocks=11)
    records = assert_same_as_here(dataset, tmp_path, cluster)
    assert [(r.image_id, r.captions) for r in records] == [(hashed(r[1]), r[2]) for r in RECORDS]


def test_the_example_adds_each_images_own_caption_and_keeps_its_bytes(cluster, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    # The default model's own classes, tiny and with random weights.
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{n}" for n in range(59))]
    tokenizer = transformers.BertTokenizer({word: n for n, word in enumerate(words)})
    images = transformers.BlipImageProcessor(size={"height": 32, "width": 32})
    processor = transformers.BlipProcessor(images, tokenizer)
    tiny = {"hidden_size": 16, "intermediate_size": 16, "initializer_range": 1.0}
    tiny |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    text = tiny | {"vocab_size": 64, "bos_token_id": 2, "sep_token_id": 3}
    config = transformers.BlipConfig(
        text_config=text, vision_config=tiny | {"image_size": 32}, initializer_range=1.0
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.BlipForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path / "model")
    processor.save_pretrained(tmp_path / "model")
    inputs = processor(
        images=[pillow_pixels(r[1]).copy() for r in RECORDS[:8]], return_tensors="pt"
    )
    tokens = model.generate(**inputs, max_new_tokens=30)
    texts = processor.batch_decode(tokens, skip_special_tokens=True)
    assert len(set(texts)) > 2

    captiondb.pack(RECORDS[:8], tmp_path / "a.lmdb")
    result = run_python(
        *(ROOT / "examples/caption_with_ray.py", tmp_path / "a.lmdb", tmp_path / "b"),
        *("--model", tmp_path / "model"),
        env=os.environ | {"RAY_ADDRESS": cluster.address, "HF_HUB_OFFLINE": "1"},
    )
    assert result.returncode == 0, result.stderr
    wanted = [(*r[:2], [*r[2], text]) for r, text in zip(RECORDS, texts, strict=False)]
    fingerprint = captiondb.pack(wanted, tmp_path / "wanted.lmdb").fingerprint
    assert LmdbReader(tmp_path / "b").info["fingerprint"] == fingerprint


def test_conversations_survive_the_cluster_unless_a_step_changes_the_captions(cluster, tmp_path):
    first = captiondb.pack(write_chats(tmp_path / "in"), tmp_path / "a", ray=cluster.address)
    reader = LmdbReader(first.output)
    assert conversations_in(reader) == CONVERSATIONS

    def step(row):
        return row | {"captions": ["New."]} if row["image_id"] == "b.jpg" else row

    captiondb.pack(captiondb.to_ray(reader, stored=True).map(step), tmp_path / "b", ray="auto")
    assert conversations_in(LmdbReader(tmp_path / "b")) == CONVERSATIONS | {"b.jpg": []}
