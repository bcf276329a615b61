import multiprocessing
import pickle

import numpy as np
import pytest

from captiondb.runtime.shared_memory import SharesArrays

CHILD = "index.large[7] = -index.large[9] - index.small[2]; index.small[0] = -1"


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_share_a_large_array_and_a_pickle_holds_its_values(method):
    index = SharesArrays()
    index.large, index.small = np.arange(100_000), np.arange(5)
    # A worker's write shows that the memory is the parent's own.
    context = multiprocessing.get_context(method)
    worker = context.Process(target=exec, args=(CHILD, {"index": index}))
    worker.start()
    worker.join()
    assert (worker.exitcode, index.large[7], index.small[0]) == (0, -11, 0)
    twin = pickle.loads(pickle.dumps(index))
    assert np.array_equal(twin.large, index.large) and not np.shares_memory(twin.large, index.large)
