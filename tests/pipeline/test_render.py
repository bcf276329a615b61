import sys

import numpy as np

from captiondb import CaptionDataset, LmdbReader, pack
from captiondb.columns.reading import image_nbytes, read_images
from captiondb.pipeline.plan import OWN
from captiondb.pipeline.render import BufferPool, Renderer
from captiondb.sampling.epochs import Turn
from tests.support import image_bytes, picture


def test_a_block_is_used_again_only_when_its_last_view_is_gone():
    recycler = BufferPool()
    view = recycler(1000).reshape(10, 100)[0]
    address, other = view.ctypes.data, recycler(1000)
    assert other.ctypes.data != address
    del view
    assert recycler(1000).ctypes.data == address


def test_dropping_a_batch_runs_no_python_that_could_swallow_ctrl_c():
    recycler, events = BufferPool(), []
    lent = recycler(1000)
    sys.setprofile(lambda frame, event, argument: events.append(event))
    del lent
    sys.setprofile(None)
    assert "call" not in events


def test_a_bad_image_has_its_own_status_and_spoils_no_other(tmp_path):
    pixels = [picture(24, 32, seed) for seed in range(3)]
    pack([(n, image_bytes(one, "PNG"), ["a"]) for n, one in enumerate(pixels)], tmp_path / "a.lmdb")
    dataset = CaptionDataset(LmdbReader(tmp_path / "a.lmdb"))
    maker, population, *_ = dataset.__captiondb_feed__()
    plan, renderer = maker.plan(population, np.arange(3), [Turn(0, 0)] * 3), Renderer()
    locations, formats = plan.images[OWN]
    staging = renderer.staging(image_nbytes(locations))
    data = read_images(locations, into=staging)
    assert np.shares_memory(data.data, staging)
    staging[data.bounds[1] : data.bounds[2]] = 0

    canvas = renderer.canvas(plan.views["image"], formats)
    assert [fault is None for fault in canvas.draw(0, data)] == [True, False, True]
    drawn = canvas.result().bits.transpose(0, 2, 3, 1)
    assert np.array_equal(drawn[::2], pixels[::2])
