import errno
import random
import string
import tarfile
import tempfile
import threading

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

import captiondb
from captiondb.audit.duplicates import find_duplicates
from captiondb.images.encoded import Blobs
from captiondb.images.perceptual import look_of
from captiondb.sources.demo import draw_dataset
from captiondb.store.read.opening import open_store
from tests.audit.datasets import damaged, halved, packed, virtex
from tests.support import image_bytes, picture, pillow_image

A, B, C, D = (image_bytes(picture(160, 200, seed), quality=90) for seed in range(4))


def ids(found):
    return [[member.image_id for member in group] for group in found.groups]


@pytest.fixture(scope="module")
def photographs(data):
    """Every real photograph. The first of the Parquet file's is LLaVA's too, and is there once."""
    folders = [data / name for name in ("coco", "flickr30k", "llava", "sidecars")]
    paths = [path for folder in folders for path in sorted(folder.rglob("*.jp*g"))]
    images = [path.read_bytes() for path in [*paths, data / "images/exif/Landscape_1.jpg"]]
    with tarfile.open(data / "webdataset/cc12m-train-0000.tar") as tar:
        images += [tar.extractfile(file).read() for file in tar if file.name.endswith(".jpg")]
    table = pytest.importorskip("pyarrow.parquet").read_table(data / "parquet")
    images += [row[0] for row in table["image_bytes"].to_pylist()[1:]]
    assert len(images) == 173
    return images


def test_halved_copies_of_real_photographs_are_found_and_no_others_grouped(photographs, tmp_path):
    images = [*photographs, *map(halved, photographs)]
    found = find_duplicates(packed(tmp_path / "a.lmdb", dict(enumerate(images))))
    groups = ids(found)
    assert found.ids_to_drop() == [group[1] for group in groups]
    assert all(group == [group[0], group[0] + len(photographs)] for group in groups)
    assert len(groups) >= 0.95 * len(photographs)


def test_the_hash_is_the_phash_of_the_imagehash_package(coco_file, data):
    imagehash = pytest.importorskip("imagehash")
    store, distances = open_store(coco_file), []
    for header in store.headers(range(store.count)):
        image = pillow_image(data / f"coco/train2017/{header.image_id:012d}.jpg")
        expected = int(str(imagehash.phash(image)), 16)
        distances.append((look_of(store.image(header)).hash ^ expected).bit_count())
    # A reduced scale and the allowance for noise move only the bits next to the median.
    assert max(distances) <= 4 and np.mean(distances) < 1.5


def test_a_copy_is_found_under_any_codec_size_or_shape(tmp_path):
    whole = pillow_image(A)
    copies = [
        A,
        halved(A),
        image_bytes(whole, "PNG"),
        image_bytes(whole, "WEBP"),
        image_bytes(whole.resize((1203, 963)), progressive=True),
        image_bytes(whole.resize((601, 601)).convert("CMYK")),
        np.asarray(whole.resize((256, 256))),
    ]
    found = find_duplicates(packed(tmp_path / "a.lmdb", dict(enumerate([A, B, *copies, C]))))
    assert ids(found) == [[0, *range(2, 9)]]
    assert found.ids_to_drop() == [*range(2, 9)]


def test_the_copy_that_stays_is_undamaged_then_captioned_then_the_most_detailed(tmp_path):
    records = [
        (1, A, ["a"], {"note": "a field to damage"}), (2, halved(A), []),
        (3, B, [" "]), (4, halved(B), ["b"]),
        (5, halved(C), []), (6, halved(C), ["c", "c"]), (7, C, ["c"]),
        (0, halved(D), ["d"]), (8, D, ["d"]), (9, D, ["d", "d"]),
    ]  # fmt: skip
    found = find_duplicates(damaged(tmp_path / "a.lmdb", records, b"a field to damage"))
    assert ids(found) == [[1, 2], [3, 4], [5, 6, 7], [0, 8, 9]]
    assert {member.image_id: reason for member, reason in found.kept} == {
        2: "is undamaged", 4: "has a caption", 7: "has the most detail",
        9: "has the most captions",
    }  # fmt: skip
    assert found.ids_to_drop() == [1, 3, 5, 6, 0, 8]


def test_pictures_are_compared_upright(tmp_path):
    turns = Image.Transpose
    undone = {2: turns.FLIP_LEFT_RIGHT, 3: turns.ROTATE_180, 4: turns.FLIP_TOP_BOTTOM}
    undone |= {5: turns.TRANSPOSE, 6: turns.ROTATE_90, 7: turns.TRANSVERSE, 8: turns.ROTATE_270}
    whole = pillow_image(A).resize((403, 301))
    images = {1: A} | {
        tag: image_bytes(whole.transpose(turn), orientation=tag) for tag, turn in undone.items()
    }
    assert ids(find_duplicates(packed(tmp_path / "a.lmdb", images))) == [list(range(1, 9))]
    assert not find_duplicates(packed(tmp_path / "b.lmdb", images, exif=False)).groups


def test_the_demos_drawings_are_all_different(tmp_path):
    draw_dataset(tmp_path / "demo", {"train": 600})
    captiondb.pack(tmp_path / "demo", tmp_path / "a.lmdb")
    assert not find_duplicates(open_store(tmp_path / "a.lmdb")).groups


def test_a_symmetric_shape_matches_its_copy_and_no_other_colour(tmp_path):
    images = {}
    # The first three are equally bright.
    for colour in (255, 0, 0), (0, 130, 0), (76, 76, 76), (130, 130, 130), (0, 0, 255):
        drawing = Image.new("RGB", (256, 256), "white")
        ImageDraw.Draw(drawing).ellipse((48, 48, 207, 207), colour)
        images[str(colour)] = image_bytes(drawing, "PNG")
    copies = {f"{name} again": halved(image) for name, image in images.items()}
    found = find_duplicates(packed(tmp_path / "a.lmdb", images | copies))
    assert ids(found) == [[name, f"{name} again"] for name in images]


def text_card(seed, lines, size):
    rng, card = random.Random(seed), Image.new("RGB", (480, 640), "white")
    rows = ["".join(rng.choices(string.ascii_lowercase + "     ", k=48)) for _ in range(lines)]
    ImageDraw.Draw(card).text((30, 30), "\n".join(rows), "black", ImageFont.load_default(size))
    return image_bytes(card)


def test_other_words_in_the_same_layout_are_another_picture(tmp_path):
    cards = {seed: text_card(seed, 5, 16) for seed in range(20)}
    found = find_duplicates(packed(tmp_path / "a.lmdb", cards | {20: halved(cards[7])}))
    assert ids(found) == [[7, 20]]


def test_nearly_blank_pictures_match_only_if_their_pixels_are_identical(tmp_path):
    white = np.full((600, 600, 3), 255, np.uint8)
    speck = white.copy()
    speck[300, 300] = 0
    images = {
        "white": image_bytes(white),
        "speck": image_bytes(speck),
        "black": image_bytes(white * 0),
        "note": text_card(0, 1, 6),
        "other note": text_card(1, 1, 6),
        "dot": white[:1, :1],
        "strip": white[:1],
        "white PNG": image_bytes(white, "PNG"),
        "note again": text_card(0, 1, 6),
    }
    found = find_duplicates(packed(tmp_path / "a.lmdb", images))
    assert ids(found) == [["white", "white PNG"], ["note", "note again"]]


def test_a_slow_fade_is_not_one_group_and_what_is_kept_has_no_duplicates(tmp_path):
    start, end = (picture(96, 96, seed).astype(float) for seed in (1, 2))
    frames = [(start + (end - start) * step / 60).astype(np.uint8) for step in range(61)]
    records = [(step, frame, ["a"] * (step % 7 == 3)) for step, frame in enumerate(frames)]
    found = find_duplicates(packed(tmp_path / "a.lmdb", records))
    assert len(found.groups) > 3 and all(group[-1] - group[0] < 20 for group in ids(found))
    kept = {step: frames[step] for step in range(61) if step not in found.ids_to_drop()}
    assert not find_duplicates(packed(tmp_path / "b.lmdb", kept)).groups


def test_with_two_datasets_only_groups_that_span_both_are_reported(tmp_path):
    train = packed(tmp_path / "a.lmdb", {1: C, 2: C, 3: halved(B), 4: A, 5: B, 6: A})
    val = packed(tmp_path / "b.lmdb", {"d": D, "a": A, "d2": D, "b": B, "a2": halved(A)})
    found = find_duplicates(train, val)
    assert found.groups == [
        [(0, 2, 3), (0, 4, 5), (1, 3, "b")],
        [(0, 3, 4), (0, 5, 6), (1, 1, "a"), (1, 4, "a2")],
    ]
    assert found.ids_to_drop() == [3, 4, 5, 6]


def test_a_dataset_against_itself_is_all_leaked_and_says_so(tmp_path, logs):
    store = packed(tmp_path / "a.lmdb", {1: A, 2: B})
    assert ids(find_duplicates(store, store)) == [[1, 1], [2, 2]]
    assert "are the same dataset" in logs[-1]


def test_a_virtex_file_is_compared_with_a_packed_one(tmp_path):
    old = virtex(tmp_path / "old.lmdb", [(7, A, ["a"]), (8, B, ["b"]), (9, halved(B), ["b"])])
    assert ids(find_duplicates(old)) == [[8, 9]]
    assert ids(find_duplicates(old, packed(tmp_path / "a.lmdb", {1: C, 2: A}))) == [[7, 2]]


def test_copies_are_found_across_shards(tmp_path):
    images = dict(enumerate([A, B, C, D, halved(A), B]))
    store = packed(tmp_path / "shards", images, shard_size=len(A) * 2)
    assert len(list((tmp_path / "shards").glob("*.lmdb"))) > 1
    assert ids(find_duplicates(store)) == [[0, 4], [1, 5]]


def test_an_empty_dataset_has_no_duplicates(tmp_path):
    captiondb.LmdbWriter(tmp_path / "empty.lmdb").close()
    empty, full = open_store(tmp_path / "empty.lmdb"), packed(tmp_path / "a.lmdb", {1: A, 2: A})
    for stores in [empty], [empty, empty], [empty, full], [full, empty]:
        assert find_duplicates(*stores).groups == []


def test_damaged_records_are_listed_and_the_rest_compared(tmp_path):
    records = [(i, image, [f"caption {i}."]) for i, image in enumerate([B, C, A, D, A])]
    store = damaged(tmp_path / "a.lmdb", records, B[-200:], b"caption 3.")
    valid = packed(tmp_path / "b.lmdb", {9: A})
    found = find_duplicates(store)
    assert ids(found) == [[2, 4]]
    assert [damage[:2] for damage in found.damaged[0]] == [(0, 0), (3, None)]
    across = find_duplicates(valid, store)
    assert across.groups == [[(0, 0, 9), (1, 2, 2), (1, 4, 4)]]
    assert across.damaged == [[], found.damaged[0]]


def test_an_image_that_does_not_decode_is_damage_too(tmp_path, monkeypatch):
    store = packed(tmp_path / "a.lmdb", {1: B, 2: A, 3: A})
    read = store.images
    monkeypatch.setattr(
        store, "images", lambda headers: Blobs.of([b"?", *read(headers).views()[1:]])
    )
    found = find_duplicates(store)
    assert ids(found) == [[2, 3]] and [damage[:2] for damage in found.damaged[0]] == [(0, 1)]


def test_progress_counts_every_record_and_can_stop_the_work(small_file, tmp_path):
    store, done, threads = open_store(small_file), [], threading.active_count()
    find_duplicates(store, packed(tmp_path / "a.lmdb", {1: A}), progress=done.append)
    assert sum(done) == 41
    with pytest.raises(ZeroDivisionError):
        find_duplicates(store, progress=lambda count: count / 0)
    assert threading.active_count() <= threads


def test_a_full_temporary_folder_is_named(small_file, monkeypatch):
    class Full(tempfile.SpooledTemporaryFile):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", Full)
    with pytest.raises(captiondb.CaptionDBError, match=r"No space left on device\. Set TMPDIR"):
        find_duplicates(open_store(small_file))


def test_a_record_that_cannot_be_copied_never_displaces_its_valid_duplicate(tmp_path):
    records = [(i, A, ["a"], {"note": f"the field of {i}."}) for i in range(3)]
    store = damaged(tmp_path / "a.lmdb", records, b"the field of 0.")
    found = find_duplicates(store)
    assert found.ids_to_drop() == [0, 2]
    assert find_duplicates(store, keep="first").ids_to_drop() == [2]
    assert [damage[:2] for damage in found.damaged[0]] == [(0, 0)]
