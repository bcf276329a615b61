import sys

from captiondb.pipeline.render import BufferPool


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
