"""Epochs drawn by weight."""

import math
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from captiondb import LmdbReader
from tests.support import labelled


def drawn(view, epoch):
    population = view.__captiondb_population__()
    return Counter((100 + population.draw(np.arange(len(view)), epoch).positions).tolist())


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from([0, 1e-9, 0.1, 1, 2, 3, 1000]), min_size=60, max_size=60).filter(any),
    st.integers(1, 3000),
    st.integers(-(2**63), 2**63 - 1),
)
def test_each_record_comes_its_expected_number_of_times_rounded(
    labelled_file, weights, size, epoch
):
    counts = drawn(LmdbReader(labelled_file).weighted(weights, epoch_size=size), epoch)
    total = sum(map(Fraction, weights))
    assert counts.total() == size
    for image_id, weight in enumerate(weights, 100):
        expected = size * Fraction(weight) / total
        assert math.floor(expected) <= counts[image_id] <= math.ceil(expected)


def test_rounding_evens_out_over_the_epochs_and_follows_no_pattern_of_the_file(reader):
    view = reader.weighted(np.ones(60), epoch_size=30)
    epochs = [drawn(view, epoch) for epoch in range(100)]
    assert all(abs(count - 50) <= 2 for count in sum(epochs, Counter()).values())
    assert all(len({image_id % 2 for image_id in epoch}) == 2 for epoch in epochs)


def test_a_field_a_function_and_numbers_are_the_same_weights(reader):
    numbers = [extra["weight"] for *_, extra in labelled()]
    forms = "weight", lambda record: str(record.extra["weight"]), torch.tensor(numbers)
    for weights in (*forms, numbers, iter(numbers)):
        view = reader.weighted(weights, epoch_size=90)
        assert Counter(item[0] for item in view) == Counter(dict(enumerate(numbers, 100)))
    assert len(reader.weighted("weight")) == 60
    assert view.ids() == [100 + number for number, weight in enumerate(numbers) if weight]


def test_published_draws_never_change(reader):
    view = reader.weighted("weight", epoch_size=6)
    view.set_epoch(2)
    assert [item[0] for item in view] == [101, 159, 111, 143, 127, 146]


def test_views_of_a_weighted_view_keep_its_weights(reader):
    view = reader.weighted("weight", epoch_size=90)
    assert drawn(view.repeat(2), 0) == drawn(view, 0) + drawn(view, 0)
    assert drawn(view.select_ids([101, 103]), 0) == {101: 1, 103: 3}
    assert len(view.subset(count=9)) == 18 and len(view.filter(lambda record: False)) == 0
    assert sum(map(len, view.split([0.5, 0.5], by="video"))) == 90
    assert [item[0] for item in view[:20]] == [item[0] for item in view][:20]
    for refused in lambda: view.split([0.5, 0.5], by="@position"), lambda: view.set_keys([b"0"]):
        with pytest.raises(ValueError, match="weighted"):
            refused()


@pytest.mark.parametrize(
    ("weights", "kind", "message"),
    [
        ([1] * 59 + [-1], ValueError, "image_id 159 has the weight -1"),
        ([1, math.nan] * 30, ValueError, "image_id 101 has the weight nan, and 30 in all"),
        (lambda record: 10**400, ValueError, "image_id 100 has the weight inf"),
        ([0] * 60, ValueError, "no weight is above 0"),
        ([1] * 59, ValueError, "59 weights do not fit the 60 records"),
        ("wieght", ValueError, "no extra field 'wieght'"),
        ("label", ValueError, "is 'a' for image_id 100, which is no number"),
        (dict.fromkeys(range(60), 1), TypeError, "weights must be"),
        (2, TypeError, "weights must be"),
    ],
)
def test_wrong_weights_are_refused_with_the_cause(reader, weights, kind, message):
    with pytest.raises(kind, match=message):
        reader.weighted(weights)
