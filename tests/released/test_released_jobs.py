"""Checkpoints that a release made go on with the batches that it gave."""

import inspect
import json

import pytest

from tests.released import jobs

RELEASED = {
    f"{file.parent.name} {name}": (name, made)
    for file in sorted(jobs.HERE.glob("release-*/expected.json"))
    for name, made in json.loads(file.read_text()).items()
    if name in jobs.DATASETS
}
# The changelog's steps, by the keyword of a job that needs one.
UPGRADES = {"by": {"by": "@position"}, "shuffle": {"shuffle": True}}
UPGRADES["invariant"] = {"invariant": ["embedding"]}
CURES = {"by": 'by="@position"', "shuffle": "shuffle=True", "invariant": r"invariant=\['embedding"}


def upgrades_of(name):
    return {step: UPGRADES[step] for step in inspect.signature(jobs.DATASETS[name]).parameters}


@pytest.mark.parametrize("job", [job for job in RELEASED if upgrades_of(RELEASED[job][0])])
def test_a_checkpoint_whose_default_has_changed_is_refused_with_the_step(job):
    name, expected = RELEASED[job]
    for left_out in upgrades_of(name):
        others = {step: own for step, own in upgrades_of(name).items() if step != left_out}
        with pytest.raises(ValueError, match=CURES[left_out]):
            jobs.loader_of(name, **others).load_state_dict(expected["state"])


def test_shuffle_true_gives_a_sampler_its_released_order():
    expected = json.loads((jobs.HERE / "release-2" / "expected.json").read_text())["sampled"]
    assert jobs.sampled_ids(shuffle=True) == expected


@pytest.mark.parametrize("job", RELEASED)
def test_a_released_checkpoint_resumes_exactly(job):
    name, expected = RELEASED[job]
    loader = jobs.loader_of(name, **upgrades_of(name))
    loader.load_state_dict(expected["state"])
    assert loader.state_dict() == expected["state"]
    assert jobs.next_batches(loader) == expected["batches"]
    assert jobs.first_items(loader.dataset.reader) == expected["items"]
    assert jobs.first_samples(loader.dataset) == expected["samples"]
