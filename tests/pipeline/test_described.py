"""Seeds and checkpoints go by descriptions, and not by reprs or the names of classes."""

import json

import pytest

from captiondb import (
    AspectBuckets,
    CaptionDBError,
    ColorJitter,
    Loader,
    RandomGrayscale,
    RandomResizedCrop,
)
from tests.support import run_python
from tests.training.support import dataset_of, plain


def loader_of(path, **options):
    return Loader(dataset_of(path, **options), 8, num_workers=0)


class Empty(ColorJitter):
    pass


class Preset(ColorJitter):
    def __init__(self, brightness):
        super().__init__(brightness)

    def __repr__(self):
        return "my jitter"


@pytest.mark.parametrize("kind", [Empty, Preset])
def test_a_subclass_that_changes_nothing_gives_its_parents_pixels_and_state(small_file, kind):
    own, parent = (loader_of(small_file, augment=[one(0.5)]) for one in (kind, ColorJitter))
    assert plain(own) == plain(parent)
    assert own.state_dict() == parent.state_dict()


def test_a_subclass_that_crops_otherwise_is_refused_its_parents_state(small_file):
    class Other(RandomResizedCrop):
        def windows(self, sizes, keys):
            return super().windows(sizes, keys + 1)

    state = loader_of(small_file).state_dict()
    with pytest.raises(CaptionDBError, match=r"crop was .*RandomResizedCrop.* and is .*Other\("):
        loader_of(small_file, crop=Other(16)).load_state_dict(state)


def test_a_given_name_outlasts_the_classs_own(small_file):
    class Old(RandomGrayscale):
        def program(self, numbers):
            return super().program(1 - numbers)

    class Renamed(Old, known_as="Old"):
        program = Old.program

    old, renamed = (loader_of(small_file, augment=[kind(0.5)]) for kind in (Old, Renamed))
    assert plain(old) == plain(renamed)
    assert old.state_dict() == renamed.state_dict()


def test_options_are_described_as_the_second_release_did(small_file):
    crop = AspectBuckets(32, 8, center=True, upscale=False, min_side=16, max_side=48)
    assert loader_of(small_file, crop=crop).state_dict()["settings"]["crop"] == (
        "image: AspectBuckets(center=True, interpolation='bilinear', max_side=48, min_side=16, "
        "resolution=32, step=8, upscale=False)"
    )


HOLDING = """
import functools, json, sys
from captiondb import *

def pick(size): ...

class Holding(RandomResizedCrop):
    def __init__(self):
        super().__init__(16)
        self.pick, self.others = pick, [functools.partial(pick, 1), object()]
        self.names = set("abcdefgh")

loader = Loader(CaptionDataset(LmdbReader(sys.argv[1]), crop=Holding()), 8, num_workers=0)
if sys.argv[2:]:
    loader.load_state_dict(json.loads(sys.argv[2]))
print(json.dumps([next(iter(loader))["image_id"].tolist(), loader.state_dict()]))
"""


@pytest.mark.integration
def test_a_crop_that_holds_functions_resumes_in_another_process(small_file):
    first, state = json.loads(run_python("-c", HOLDING, small_file).stdout)
    resumed = run_python("-c", HOLDING, small_file, json.dumps(state))
    assert resumed.returncode == 0, resumed.stderr
    expected = [batch["image_id"].tolist() for batch in loader_of(small_file)]
    assert [first, json.loads(resumed.stdout)[0]] == expected[:2]
