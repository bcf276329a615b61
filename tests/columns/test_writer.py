import os
import signal

import numpy as np
import pytest
import torch

import captiondb
from captiondb import CaptionDBError, ColumnWriter, LmdbReader, LmdbWriter
from captiondb.columns.format import Array
from captiondb.store.read.opening import open_any
from tests.columns.support import IDS, latent, write, write_columns

TYPES = [
    *"bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64".split(),  # noqa: SIM905
    *["complex64", "complex128", "bfloat16", "float8_e4m3fn", "float8_e5m2"],
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "columns.lmdb"


def stored_ids(path):
    return [image_id for run in open_any(path).ids() for image_id in run]


def test_tensors_of_every_type_come_back_with_their_type_shape_and_bits(reader, path):
    values = torch.arange(24.0).reshape(2, 3, 4).permute(2, 0, 1)
    tensors = {name: values.to(getattr(torch, name)) for name in TYPES}
    with ColumnWriter(path) as writer:
        writer.add(100, **tensors)
    found = reader.join(path, missing="drop").columns(0)
    for name, tensor in tensors.items():
        assert isinstance(
            found[name], torch.Tensor if "float8" in name or "bf" in name else np.ndarray
        )
        back = torch.as_tensor(found[name])
        assert (back.dtype, back.tolist()) == (tensor.dtype, tensor.tolist())


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_a_type_that_numpy_lacks_widens_as_torch_widens_it(name):
    bits = np.arange(1 << 16).astype(np.int16 if name == "bfloat16" else np.uint8)
    due = torch.from_numpy(bits).view(getattr(torch, name)).float().numpy()
    assert np.array_equal(Array(bits, name).widened(), due, equal_nan=True)


def test_odd_arrays_and_json_come_back(reader, path):
    arrays = {
        "empty": np.zeros((0, 4), np.float32),
        "swapped": np.arange(6, dtype=">i4"),
        "strided": np.arange(24).reshape(4, 6)[::-1, ::2],
        "learnt": torch.ones(3, requires_grad=True) * 2,
    }
    fields = {"tags": ["a", {"b": None}], "text": "é", "nothing": None}
    numbers = {"score": torch.tensor(0.5, dtype=torch.bfloat16), "count": np.int64(3)}
    with ColumnWriter(path, metadata={"model": "tiny"}) as writer:
        writer.add(np.int64(100), **arrays, **fields, **numbers)
    joined = reader.join(path, missing="drop")
    found = joined.columns(0)
    assert {name: one.tolist() for name, one in found.items()} == {
        name: one.tolist() for name, one in arrays.items()
    }
    assert found["empty"].shape == (0, 4)
    assert joined.record(0).extra == fields | {"score": 0.5, "count": 3}
    assert open_any(path).info()["metadata"] == {"model": "tiny"}


def test_a_batch_gives_the_same_file_as_its_records_one_by_one(path, tmp_path):
    write(tmp_path / "one.lmdb", latent=latent, score=float, name=str)
    with ColumnWriter(path) as writer:
        latents = torch.from_numpy(np.stack(list(map(latent, IDS))))
        ids = torch.tensor(IDS)
        writer.add_batch(ids, latent=latents, score=ids.double(), name=list(map(str, IDS)))
    assert open_any(path).fingerprint == open_any(tmp_path / "one.lmdb").fingerprint


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: w.add(1, x=np.ones(2)), "duplicate image_id 1"),
        (lambda w: w.add("2", x=np.ones(2)), "of type str, and the ids before it of type int"),
        (lambda w: "1" in w, "of type str"),
        (lambda w: w.add(2.5, x=np.ones(2)), "must be an int or a str"),
        (lambda w: w.add_batch([2, "3"], x=np.ones((2, 2))), "of type str"),
        (lambda w: w.add_batch([2, 1, 3], x=np.zeros((3, 2))), "duplicate image_id 1"),
        (lambda w: w.add_batch([2, 3], x=np.ones((3, 2))), "x has 3 values for 2 ids"),
        (lambda w: w.add_batch([2, 3], y="ab"), "y is a single value"),
        (lambda w: w.add(2), "at least one column"),
        (lambda w: w.add(2, x=0.5), "x is of kind JSON .* and of kind array before"),
        (lambda w: w.add(2, caption="a dog"), "named 'captions'"),
        (lambda w: w.add(2, captions=[1]), "a caption must be a str"),
        (lambda w: w.add(2, y=object()), "only what JSON can"),
        (lambda w: w.add(2, y=np.array([object()])), "only what JSON can"),
        (lambda w: w.add(2, y=np.array(["2020"], "M8[Y]")), "y is of type datetime64"),
        (lambda w: w.add(2, y=[np.ones(2), np.ones(2)]), "one array or tensor"),
        (lambda w: w.add(2, y=np.broadcast_to(0.0, (2**28,))), "limit is 1 GiB"),
        (lambda w: w.add(2, rows=0.5), "a row for each caption"),
    ],
)
def test_a_refused_call_names_its_cause_and_changes_nothing(path, call, message):
    with ColumnWriter(write(path, ["rows"], ids=[]), "a") as writer:
        writer.add(1, x=np.ones(2))
        with pytest.raises((CaptionDBError, TypeError, ValueError), match=message):
            call(writer)
        writer.add(9, x=np.ones(2))
    assert stored_ids(path) == [1, 9]


def test_padded_repeats_keep_their_first_values_and_warn_once_if_those_differ(reader, path, logs):
    with ColumnWriter(path) as writer:
        writer.add_batch([100, 101, 100], score=[1, 2, 1])
        assert logs == []
        writer.add_batch([102, 100, 101], score=[3, 8, 9])
        with pytest.raises(CaptionDBError, match="duplicate image_id 102"):
            writer.add_batch([102], score=[7])  # Only one batch of a loop has padding.
    assert len(logs) == 1
    assert "padding" in logs[0]
    assert [one.extra["score"] for one in reader.join(path, missing="drop").records()] == [1, 2, 3]


@pytest.mark.parametrize("options", [{}, {"shard_size": "1MB"}])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_job_keeps_what_it_flushed_and_goes_on(reader, path, options):
    if not (child := os.fork()):
        try:
            writer = ColumnWriter(path, "a", **options)
            for image_id in IDS[:25]:
                writer.add(image_id, latent=latent(image_id))
                if image_id % 10 == 9:
                    writer.flush()
        finally:
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    assert stored_ids(path) == IDS[:20]
    with ColumnWriter(path, "a", **options) as writer:
        assert [image_id for image_id in IDS if image_id in writer] == IDS[:20]
        writer.add_batch(
            IDS[18:], latent=list(map(latent, IDS[18:]))
        )  # A batch may be partly done.
    joined = reader.join(path)
    assert all(np.array_equal(joined.columns(i)["latent"], latent(joined[i][0])) for i in range(40))
    whole = write(path.with_name("whole.lmdb"), latent=latent)
    assert open_any(path).fingerprint == open_any(whole).fingerprint


def test_a_job_goes_on_with_text_ids_and_its_own_per_caption(path):
    with ColumnWriter(
        write(path, ["rows"], ids=[]), "a", per_caption="rows", metadata={"a": 1}
    ) as writer:
        writer.add("a.jpg", rows=[1])
    with pytest.raises(ValueError, match=r"begun with per_caption=\['rows'\]"):
        ColumnWriter(path, "a", per_caption=["other"])
    with ColumnWriter(path, "a") as writer:
        assert ("a.jpg" in writer, "b.jpg" in writer) == (True, False)
        writer.add("b.jpg", rows=[2])
    assert open_any(path).info()["format_version"] == 2
    assert open_any(path).info()["metadata"] == {"a": 1}


@pytest.mark.parametrize("options", [{}, {"shard_size": "1MB"}])
def test_a_new_file_is_whole_or_absent_and_replaced_only_on_request(path, options):
    with pytest.raises(ZeroDivisionError), ColumnWriter(path, **options) as writer:
        writer.add(1, x=1)
        writer.flush()
        raise ZeroDivisionError
    assert list(path.parent.iterdir()) == []
    with pytest.raises(CaptionDBError, match="closed"):
        writer.add(2, x=1)
    write_columns(path, IDS[:3], **options)
    with pytest.raises(CaptionDBError, match="already exists"):
        ColumnWriter(path, **options)
    assert stored_ids(write_columns(path, IDS[3:4], "w", **options)) == IDS[3:4]


@pytest.mark.parametrize("mode", ["w", "a"])
def test_a_column_writer_never_changes_a_dataset_of_images(small_file, path, mode):
    path.write_bytes(before := small_file.read_bytes())
    with pytest.raises(CaptionDBError, match="dataset of images"):
        ColumnWriter(path, mode)
    assert path.read_bytes() == before


def test_a_column_file_is_not_taken_for_a_dataset(column_file, path):
    for use in (
        LmdbReader,
        lambda file: LmdbWriter(file, "a"),
        lambda file: captiondb.pack(file, path),
        lambda file: captiondb.export(file, path, format="coco"),
    ):
        with pytest.raises(CaptionDBError, match=r"is a column file.*join"):
            use(column_file)


def test_shards_at_a_url_are_added_to(reader, s3):
    url = f"{s3.url}/columns"
    with pytest.raises(ValueError, match="Give a shard_size"):
        ColumnWriter(url, "a")
    write_columns(url, IDS[:20], "a", shard_size="1MB")
    write_columns(url, IDS[20:], "a")
    joined = reader.join(url)
    assert np.array_equal(joined.columns(3)["latent"], latent(joined[3][0]))
