"""What the server tells of one record: its masks and other joined pictures."""

import numpy as np
import pytest
from PIL import Image

import captiondb
from captiondb.columns.flags import JoinFlags
from captiondb.viewer.details import details
from tests.support import picture
from tests.viewer.support import pixels_of


def stripes(values, dtype):
    return np.array([values], dtype).repeat(8, 0).repeat(8, 1)


def shown(folder, pixels, name="mask"):
    captiondb.pack([(1, picture(*pixels.shape[:2]), ["x"])], folder / "a.lmdb")
    with captiondb.ColumnWriter(folder / "c.lmdb") as writer:
        writer.add(1, **{name: Image.fromarray(pixels)})
    store = JoinFlags([str(folder / "c.lmdb")]).open(str(folder / "a.lmdb"))
    [column] = details(store, 0)["columns"]
    return np.atleast_3d(pixels_of(column["picture"])).astype(int)


@pytest.mark.parametrize("name", ["mask", "classes"])
@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([0, 1, 2, 255], np.uint8),
        ([[0] * 3, [1] * 3, [2] * 3, [255] * 3], np.uint8),
        ([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]], np.uint8),
        ([[255, 0, 0, 255], [0, 255, 0, 255], [0, 0, 255, 255]], np.uint8),
        ([[0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 0, 255]], np.uint8),
        ([[1, 2], [2, 1], [0, 3]], np.uint8),
        ([0, 1, 256, 257, 512, 65535], np.uint16),
        ([0, -1, 256, 2**16, 2**24], np.int32),
        ([0, 1, 2, 3], np.float32),
        ([0, 0.25, 0.5, 0.9], np.float32),
    ],
)
def test_each_label_of_a_mask_has_one_colour_that_is_unlike_the_others(
    tmp_path, name, values, dtype
):
    picture = shown(tmp_path, stripes(values, dtype), name)
    colours = picture[0, ::8]
    assert np.array_equal(picture, stripes(colours, int))
    distances = np.abs(colours[:, None] - colours).max(axis=2)
    assert distances[~np.eye(len(values), dtype=bool)].min() >= 30


def test_no_two_labels_of_sixteen_bits_share_a_colour(tmp_path):
    picture = shown(tmp_path, np.arange(2**16, dtype=np.uint16).reshape(256, 256))
    assert len(np.unique(picture @ [1, 256, 65536])) == 2**16


def test_a_large_mask_is_not_blended_as_it_shrinks(tmp_path):
    picture = shown(tmp_path, (np.indices((701, 1303)).sum(axis=0) % 3).astype(np.uint8))
    assert picture.shape[1] == 640 and len(np.unique(picture @ [1, 256, 65536])) == 3


@pytest.mark.parametrize(
    ("name", "pixels"),
    [("mask", stripes([[128, 0, 0], [0, 128, 0], [0, 0, 0]], np.uint8)), ("control", picture())],
)
def test_a_picture_with_clear_colours_keeps_them(tmp_path, name, pixels):
    assert np.array_equal(shown(tmp_path, pixels, name), pixels)


@pytest.mark.parametrize(("most", "dtype"), [(40_000, np.uint16), (1e-3, np.float32)])
def test_a_depth_map_runs_from_black_to_white(tmp_path, most, dtype):
    row = shown(tmp_path, np.linspace([0] * 8, most, 256, axis=1).astype(dtype), "depth")[0, :, 0]
    assert np.abs(row - np.arange(256)).max() <= 1
