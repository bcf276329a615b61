"""Checkpoints that a release made go on with the batches that it gave."""

import json

import pytest

from tests.formats import jobs

RELEASED = {
    f"{file.parent.name} {name}": (name, made)
    for file in sorted(jobs.HERE.glob("release-*/expected.json"))
    for name, made in json.loads(file.read_text()).items()
    if name in jobs.DATASETS
}


@pytest.mark.parametrize("job", RELEASED)
def test_a_released_checkpoint_resumes_exactly(job):
    name, expected = RELEASED[job]
    loader = jobs.loader_of(name)
    loader.load_state_dict(expected["state"])
    assert loader.state_dict() == expected["state"]
    assert jobs.next_batches(loader) == expected["batches"]
    assert jobs.first_items(loader.dataset.reader) == expected["items"]
    assert jobs.first_samples(loader.dataset) == expected["samples"]
