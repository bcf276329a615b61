"""The index, on made-up hashes."""

import numpy as np

from captiondb.audit.neighbours import NONE, Appearances, matches, originals
from captiondb.images.perceptual import BRIGHTNESS, SKETCH_BYTES


def looks(hashes, digests=None):
    """With sketches that are all alike."""
    digests = np.arange(len(hashes)) if digests is None else digests
    return Appearances(digests, hashes | -(2**63), np.zeros((len(hashes), SKETCH_BYTES), np.uint8))


def changed(rng, hashes, bits):
    places = rng.random((len(hashes), 63)).argsort(axis=1)[:, :bits]
    return hashes ^ (1 << places).sum(axis=1)


def nothing():
    pass


def test_every_hash_within_five_bits_is_found_and_no_distant_one():
    rng = np.random.default_rng(0)
    first = rng.integers(0, 2**63, 3000)
    near = [changed(rng, first, bits) for bits in range(6)]
    made = looks(np.concatenate([first, *near, changed(rng, first, 24)]))
    expected = np.tile(np.arange(3000), 7)
    assert originals(made, nothing).tolist() == [*expected, *range(21_000, 24_000)]
    assert matches(made, 3000, nothing).tolist() == [*expected[3000:], *[NONE] * 3000]


def test_a_leak_is_found_even_if_it_matches_only_a_copy():
    made = looks(np.array([0, 0b11111, 0b11111_11111 | 1 << 30]) << 1)
    made.sketches[:, BRIGHTNESS] = 0, 5, 10
    assert originals(made, nothing).tolist() == [0, 0, 2]
    assert matches(made, 2, nothing).tolist() == [1]


def test_a_hundred_thousand_placeholders_are_one_group():
    hashes = np.full(100_000, 0x123456789ABCDEF)
    identical = looks(hashes, np.zeros_like(hashes))
    recompressed = looks(changed(np.random.default_rng(0), hashes, 2))
    for made in identical, recompressed:
        assert not originals(made, nothing).any()


def test_a_crowd_with_one_hash_hides_no_identical_picture_and_no_other_hash():
    rng = np.random.default_rng(0)
    hashes, digests = np.full(3003, 0x123456789ABCDEF), np.arange(3003)
    hashes[-2:] ^= (1 << 42) - 1  # These share one bucket with the crowd.
    digests[3000] = 2999
    made = looks(hashes, digests)
    made.sketches[:3000, BRIGHTNESS : BRIGHTNESS + 16] = rng.integers(0, 256, (3000, 16))
    assert originals(made, nothing).tolist() == [*range(3000), 2999, 3001, 3001]
