from collections import Counter

import numpy as np
import pytest
from scipy.stats import chi2_contingency, chisquare, kstest

from captiondb.sampling import order


@pytest.mark.parametrize("count", [1, 2, 7, 1024, 1025, 1089, 5000, 118_287])
def test_a_permutation_holds_every_index_once(count):
    result = order.permute(np.arange(count), count, order.key("test", count))
    assert sorted(result.tolist()) == list(range(count))


def test_an_index_goes_to_the_same_place_alone_or_among_others():
    count, key = 10**9, order.key(1)
    indices = np.array([0, 1, 123_456_789, count - 1])
    alone = [order.permute(indices[i : i + 1], count, key)[0] for i in range(4)]
    assert order.permute(indices, count, key).tolist() == alone


def test_every_order_of_four_is_equally_likely():
    orders = Counter(tuple(order.permute(np.arange(4), 4, order.key(seed))) for seed in range(4800))
    assert len(orders) == 24
    assert chisquare(list(orders.values())).pvalue > 0.001


@pytest.mark.parametrize("count", [50, 1025, 1100, 100_000])
def test_neighbours_land_anywhere_and_independently(count):
    pairs = np.array([order.permute(np.arange(2), count, order.key(s)) for s in range(5000)])
    assert chisquare(np.bincount(pairs[:, 0] * 25 // count)).pvalue > 0.001
    gaps = (pairs[:, 1] - pairs[:, 0]) % count - 1
    assert chisquare(np.bincount(gaps * 7 // (count - 1))).pvalue > 0.001


def test_one_large_order_has_no_structure():
    result = order.permute(np.arange(100_000), 100_000, order.key(3))
    for a, b in ((np.arange(100_000), result), (result[:-1], result[1:])):
        assert chi2_contingency(np.histogram2d(a, b, 20)[0]).pvalue > 0.001


def test_keys_are_hashed_together_and_not_added():
    assert len({order.key(a, b) for a in range(30) for b in range(30)}) == 900


def test_uniform_numbers_are_uniform_and_differ_by_purpose():
    keys = order.keys(order.key(0), np.arange(5000))
    crop, flip = order.uniform(keys, "crop", 2), order.uniform(keys, "flip", 2)
    assert kstest(crop.ravel(), "uniform").pvalue > 0.001
    correlations = np.corrcoef(np.hstack([crop, flip]).T) - np.eye(4)
    assert abs(correlations).max() < 0.05


def test_the_hash_is_splitmix64():
    # The generator's first number from the seed 0, as its reference implementation gives it.
    assert order.key(0) == 0xE220A8397B1DCDAF
