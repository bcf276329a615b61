"""The model page's code under `--join` and `--where`, which is run."""

import numpy as np
import pytest

import captiondb
from captiondb.columns.flags import JoinFlags
from captiondb.viewer.model import EpochPreview, Subsets
from tests.support import picture
from tests.viewer.support import pixels_of
from tests.viewer.test_model import SETTINGS

EXTRAS = [
    {"score": 1, "lang": "en", "tags": ["a", "b"], "width": "640", "mixed": 5},
    {},
    {"score": None, "lang": None, "tags": [], "width": "n/a", "mixed": "x"},
    {"score": 2.5, "lang": "it's", "tags": ["c"], "width": "80", "mixed": [1, 9]},
    {"score": 3, "captions": [{"votes": 1}, {"votes": 7}]},
    {"lang": "en", "captions": [None, {"votes": 9}]},
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("snippet")
    records = [(i, picture(seed=i), [f"{i}a", f"{i}b"], extra) for i, extra in enumerate(EXTRAS)]
    captiondb.pack(records, folder / "a.lmdb")
    source = captiondb.LmdbReader(folder / "a.lmdb")
    with captiondb.ColumnWriter(folder / "c.lmdb", source=source, per_caption=["match"]) as writer:
        for image_id in range(1, 6):
            writer.add(image_id, match=[image_id, 6 - image_id])
    return folder / "a.lmdb", folder / "c.lmdb"


@pytest.mark.parametrize(
    ("where", "ids"),
    [
        (["score>1"], [3, 4]),
        (["score!=1"], [2, 3, 4]),
        (["lang=en"], [0, 5]),
        (["lang>en"], [3]),
        (["lang=it's", "score<3"], [3]),
        (["tags=b"], [0]),
        (["width>100"], [0]),
        (["mixed>=5"], [0, 3]),
        (["votes>5"], [4, 5]),
        (["match>=3"], [1, 2, 3, 3, 4, 5]),
        (["match>=3", "score>1"], [3, 3, 4]),
    ],
)
@pytest.mark.parametrize("changes", [{}, {"captions": 1, "epoch": 2}])
def test_the_code_gives_the_samples_that_show(files, where, ids, changes):
    path, columns = map(str, files)
    store = JoinFlags([columns] * ("match" in where[0]), where, "drop").open(path)
    epoch = EpochPreview(Subsets(store), {k: str(v) for k, v in (SETTINGS | changes).items()})
    exec(epoch.code, names := {})
    shown = epoch.samples(0, 24)
    assert sorted(int(one["id"]) for one in shown) == (sorted(set(ids)) if changes else ids)
    for sample, due in zip(shown, names["dataset"], strict=True):
        assert (sample["id"], sample["caption"]) == (str(due["image_id"]), [due["caption"]])
        assert np.array_equal(pixels_of(sample["picture"]), due["image"].permute(1, 2, 0))
        assert store.header(sample["position"]).image_id == due["image_id"]
