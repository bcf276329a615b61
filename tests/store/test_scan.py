"""The loop that every pass over a store uses."""

import numpy as np
import pytest

from captiondb.sampling.selection import Listed
from captiondb.store.read.opening import open_store


@pytest.mark.parametrize("threads", [0, 2])
def test_a_scan_gives_runs_in_order_from_any_kind_of_positions(small_file, threads):
    store, wanted = open_store(small_file), [5, 1, 1, 9, 0]
    for positions in (wanted, np.array(wanted), Listed(store, np.array(wanted))):
        runs = store.scan(repr, positions, size=2, threads=threads)
        assert list(runs) == ["[5, 1]", "[1, 9]", "[0]"]
    assert list(store.scan(list, threads=threads)) == [list(range(store.count))]
    assert list(store.scan(list, [], threads=threads)) == []
