"""Where writers end their commits, shards and row groups."""

import pytest

from captiondb.store.write.limits import WriteLimit


@pytest.mark.parametrize(
    ("limit", "groups"),
    [
        (WriteLimit(10), [[4, 6], [1], [30], [5, 2, 2]]),
        (WriteLimit(100, 3), [[4, 6, 1], [30, 5, 2], [2]]),
        (WriteLimit(0), [[4], [6], [1], [30], [5], [2], [2]]),
    ],
)
def test_a_group_is_over_its_limit_only_if_it_has_one_record(limit, groups):
    assert list(map(list, limit.groups([4, 6, 1, 30, 5, 2, 2], int))) == groups
