import pytest

import captiondb


@pytest.fixture
def reader(labelled_file):
    return captiondb.LmdbReader(labelled_file)
