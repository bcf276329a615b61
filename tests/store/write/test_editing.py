import json
import multiprocessing
import os
import pickle
import random
import resource
import shutil
import signal
import tempfile
import time
from pathlib import Path

import lmdb.verify
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

import captiondb
from captiondb import CaptionDataset, CaptionDBError, LmdbReader, LmdbWriter
from captiondb.store.read.opening import open_store
from tests.store.read.test_virtex import write_lmdb
from tests.store.write.support import checked_ranges
from tests.support import ROOT, image_bytes, make_records, picture, pillow_pixels, run_python

IMAGES = [image_bytes(picture(*size, seed=1)) for size in ((8, 8), (30, 20), (150, 200))]
CAPTIONS = st.lists(st.sampled_from(["a", "é", "", "long " * 900]), max_size=3)
EXTRAS = st.dictionaries(st.sampled_from("xy"), st.sampled_from([1, "z", None, "big " * 700]))


class Edits(RuleBasedStateMachine):
    """The model is a dict and the order of its keys."""

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.path = self.folder / "a.lmdb"
        self.model = {i: (IMAGES[i % 3], [str(i)], {"x": i} if i % 2 else {}) for i in range(63)}
        self.order = list(self.model)
        self.writer = LmdbWriter(self.path)
        for image_id, fields in self.model.items():
            self.writer.add(image_id, *fields)
        self.close_and_compare()

    @rule(
        image_id=st.integers(60, 90), image=st.sampled_from(IMAGES), captions=CAPTIONS, extra=EXTRAS
    )
    def add(self, image_id, image, captions, extra):
        if image_id in self.model:
            with pytest.raises(CaptionDBError, match="duplicate"):
                self.writer.add(image_id, image, captions, extra)
        else:
            self.writer.add(image_id, image, captions, extra)
            self.model[image_id] = image, captions, extra
            self.order.append(image_id)

    @rule(
        place=st.integers(-3, 40),
        fields=st.tuples(
            st.none() | st.sampled_from(IMAGES), st.none() | CAPTIONS, st.none() | EXTRAS
        ),
    )
    def update(self, place, fields):
        image_id = self.order[place]
        self.writer.update(
            image_id, **dict(zip(("image", "captions", "extra"), fields, strict=True))
        )
        (image, captions, extra), (new_image, new_captions, some) = self.model[image_id], fields
        captions = captions if new_captions is None else new_captions
        self.model[image_id] = new_image or image, captions, extra | (some or {})

    @precondition(lambda self: len(self.order) > 41)
    @rule(place=st.integers(-3, 40))
    def remove(self, place):
        image_id = self.order[place]
        self.writer.remove(image_id)
        with pytest.raises(KeyError):
            self.writer.remove(image_id)
        self.order[place] = self.order[-1]
        del self.model[image_id], self.order[-1]

    @rule()
    def flush(self):
        self.writer.flush()
        self.saved = dict(self.model), list(self.order)

    @rule()
    def fail(self):
        with pytest.raises(ZeroDivisionError), self.writer:
            raise ZeroDivisionError
        self.model, self.order = self.saved
        self.close_and_compare()

    @rule()
    def close_and_compare(self):
        self.writer.close()
        records = [(image_id, *self.model[image_id]) for image_id in self.order]
        fresh = captiondb.pack(records, self.folder / "fresh.lmdb", overwrite=True, workers=0)
        with LmdbReader(self.path, shuffle=False) as reader:
            assert reader.info["fingerprint"] == fresh.fingerprint
            assert reader.info["extra_fields"] == open_store(fresh.output).info()["extra_fields"]
            assert [(r.image_id, r.captions, r.extra) for r in reader.records()] == [
                (i, c, e) for i, _, c, e in records
            ]
            for image_id, image, _, _ in records:
                assert np.array_equal(reader.by_id(image_id, image=True)[1], pillow_pixels(image))
        self.writer = LmdbWriter(self.path, "a")
        self.flush()

    def teardown(self):
        self.close_and_compare()
        self.writer.close()
        assert not lmdb.verify.verify(str(self.path))
        shutil.rmtree(self.folder)


test_edits_agree_with_a_plain_dict = Edits.TestCase
test_edits_agree_with_a_plain_dict.settings = settings(max_examples=12, stateful_step_count=25)


@pytest.fixture
def path(small_file, tmp_path):
    return shutil.copy(small_file, tmp_path / "a.lmdb")


def test_replacing_every_caption_rewrites_no_image_and_keeps_the_fast_path(coco_file, tmp_path):
    path = shutil.copy(coco_file, tmp_path / "a.lmdb")
    before, content = checked_ranges(path)[b"images"], path.read_bytes()
    ids = [record.image_id for record in LmdbReader(coco_file).records()]
    with LmdbWriter(path, "a") as writer:
        for image_id in ids:
            writer.update(image_id, captions=[f"new {image_id}"])
    edited = path.read_bytes()
    assert len(edited) < len(content) + 200_000
    assert checked_ranges(path)[b"images"] == before
    for offset, length in before:
        assert edited[offset : offset + length] == content[offset : offset + length]
    assert captiondb.verify(path).ok

    reader = LmdbReader(path, shuffle=False)
    assert CaptionDataset(reader).__getitems__(range(50))[7]["caption"] == f"new {ids[7]}"
    assert all("captions" not in r.extra and "license" in r.extra for r in reader.records())


def test_an_edit_stores_images_as_the_file_was_packed_and_may_empty_it(tmp_path):
    captiondb.pack(make_records(2), tmp_path / "a.lmdb", short_edge_size=16)
    with LmdbWriter(tmp_path / "a.lmdb", "a", metadata={"round": 2}) as writer:
        writer.remove(100)
        writer.remove(101)
        writer.flush()
        writer.add("text", picture(32, 64), [])
    reader = LmdbReader(tmp_path / "a.lmdb")
    assert reader[0][1].shape == (16, 32, 3) and reader.info["metadata"] == {"round": 2}
    assert captiondb.verify(tmp_path / "a.lmdb").ok


def test_an_edit_is_refused_beside_a_reader_a_view_or_a_writer(path):
    elsewhere = f"import captiondb; captiondb.LmdbWriter({str(path)!r}, 'a')"
    reader = LmdbReader(path)
    view, pickled = reader[:3], pickle.dumps(reader)
    reader.close()
    assert "open in a reader" in run_python("-c", elsewhere).stderr
    with pytest.raises(CaptionDBError, match="open in a reader"):
        LmdbWriter(path, "a")
    view.close()
    with LmdbWriter(path, "a") as writer:
        writer.remove(100)
        for other in (LmdbReader, lambda at: LmdbWriter(at, "a"), lambda at: LmdbWriter(at, "w")):
            with pytest.raises(CaptionDBError, match="being written"):
                other(path)
    with pytest.raises(CaptionDBError, match="has changed"):
        pickle.loads(pickled)
    assert list(path.parent.iterdir()) == [path]


def test_virtexs_files_are_to_be_packed_first(tmp_path):
    path = write_lmdb(tmp_path / "old.lmdb", [pickle.dumps((1, picture(), []))])
    with pytest.raises(CaptionDBError, match="Pack it first"):
        LmdbWriter(path, "a")


def test_an_edit_of_a_file_that_was_replaced_meanwhile_is_not_lost_in_silence(path, small_file):
    with pytest.raises(CaptionDBError, match="replaced"), LmdbWriter(path, "a") as writer:
        writer.remove(100)
        shutil.copy(small_file, path.with_suffix(".new")).replace(path)


def edit_in_rounds(path, started, limit=None):
    """Every round gives all records its number, and swaps one record's image."""
    if limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    try:
        with LmdbWriter(path, "a") as writer:
            for number in range(10_000):
                for image_id in range(100, 140):
                    writer.update(image_id, captions=[str(number)])
                writer.remove(139)
                writer.add(
                    139, picture(40 + number, 40) if limit else IMAGES[number % 3], [str(number)]
                )
                writer.flush()
                started.set()
    except CaptionDBError as error:
        os._exit(3 if "could not be written" in str(error) else 4)


def assert_one_round(path):
    with LmdbReader(path) as reader:
        assert len(reader) == 40 and len({item[2][0] for item in reader}) == 1


@pytest.mark.integration
def test_a_kill_at_any_point_of_an_edit_leaves_the_last_flush(path):
    context = multiprocessing.get_context("fork")
    for delay in range(25):
        process = context.Process(target=edit_in_rounds, args=(path, started := context.Event()))
        process.start()
        assert started.wait(60)
        time.sleep(delay / 1700)
        os.kill(process.pid, signal.SIGKILL)
        process.join()
        assert_one_round(path)
    assert captiondb.verify(path).ok


def test_a_write_limit_ends_an_edit_at_its_last_flush(path):
    context = multiprocessing.get_context("fork")
    process = context.Process(
        target=edit_in_rounds, args=(path, context.Event(), path.stat().st_size + 250_000)
    )
    process.start()
    process.join()
    assert process.exitcode == 3
    assert_one_round(path)
    assert captiondb.verify(path).ok


def test_a_large_value_replaced_in_its_own_transaction_leaves_a_valid_file(tmp_path):
    with LmdbWriter(tmp_path / "a.lmdb") as writer:
        writer.add(1, picture(200, 200), [])
        writer.add(2, picture(60, 60), [])
        writer.remove(1)
    assert captiondb.verify(tmp_path / "a.lmdb").ok


@pytest.mark.parametrize("mode", ["w", "a"])
def test_a_forked_child_can_neither_use_nor_end_its_parents_writer(path, mode):
    def child():
        with pytest.raises(CaptionDBError, match="process that made it"), writer:
            writer.add(2, picture(), [])

    with LmdbWriter(path, mode) as writer:
        writer.add(1, picture(), ["before"])
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        assert process.exitcode == 0
        with pytest.raises(CaptionDBError, match="being written"):
            LmdbWriter(path, mode)
    assert LmdbReader(path).by_id(1).captions == ["before"]


def test_a_damaged_id_key_is_not_taken_for_an_absent_id(path):
    entry = (105).to_bytes(8, "big") + (5).to_bytes(8, "big")
    path.write_bytes(path.read_bytes().replace(entry, b"\1" + entry[1:]))
    with pytest.raises(CaptionDBError, match="damaged"), LmdbWriter(path, "a") as writer:
        writer.add(105, picture(), [])
    with pytest.raises(CaptionDBError, match="damaged"):
        LmdbReader(path).by_id(105)


@pytest.mark.parametrize("kind", [int, str])
def test_absent_ids_stay_absent_as_the_index_splits_and_shrinks(tmp_path, kind):
    path, rng, held = tmp_path / "a.lmdb", random.Random(0), set()
    ids, pixels = list(map(kind, range(1200))), np.zeros((1, 1, 3), np.uint8)
    for size in (900, 100, 700, 0, 300):
        wanted = set(rng.sample(ids, size))
        with LmdbWriter(path, "a" if path.exists() else "x") as writer:
            for image_id in rng.sample(ids, len(ids)):
                if image_id in held:
                    writer.remove(image_id)
                if image_id in wanted:
                    writer.add(image_id, pixels, [])
                if rng.random() < 0.003:
                    writer.flush()
        held, store = wanted, open_store(path)
        assert {one for one in ids if store.position_of(one) is not None} == held
        del store


def test_an_edit_never_crashes_on_a_damaged_page(tmp_path):
    result = run_python("-m", "tests.store.write.damage", tmp_path, 40, cwd=ROOT)
    outcomes = json.loads(result.stdout)
    assert not outcomes["failures"] and outcomes["refused"] and outcomes["edited"]


def test_captions_written_in_batches_equal_a_fresh_pack(tmp_path):
    def record(image_id, captions, notes):
        extra = ({"n": image_id} if image_id % 2 else {}) | ({"captions": notes} if notes else {})
        return f"id {image_id}", IMAGES[0], captions, extra

    ids, notes = range(1100), [{"id": 5}]
    captiondb.pack([record(i, ["old"], notes * (i % 3 > 0)) for i in ids], tmp_path / "a.lmdb")
    new = {i: ["old"] if i % 5 == 0 else ["\ud83d é" * (i % 400), ""] for i in ids}
    with LmdbWriter(tmp_path / "a.lmdb", "a") as writer:
        writer.update("id 1", captions=["replaced again below"])
        for image_id in reversed(ids):
            writer.update(f"id {image_id}", captions=new[image_id])
        with pytest.raises(KeyError):
            writer.update("absent", captions=[])
    expected = [record(i, new[i], notes * (i % 3 > 0 and i % 5 == 0)) for i in ids]
    fresh = open_store(captiondb.pack(expected, tmp_path / "fresh.lmdb").output).info()
    found = open_store(tmp_path / "a.lmdb").info()
    assert [found[key] for key in ("fingerprint", "extra_fields")] == [
        fresh[key] for key in ("fingerprint", "extra_fields")
    ]
    assert captiondb.verify(tmp_path / "a.lmdb").ok
