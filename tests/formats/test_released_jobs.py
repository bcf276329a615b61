"""Checkpoints and pickles that a release made go on with the batches that it gave."""

import json
import pickle
from pathlib import Path

import pytest

from captiondb import Loader, Record, Report
from tests.formats import jobs
from tests.support import ROOT, run_python

RELEASE = Path(__file__).with_name("release-1")
EXPECTED = json.loads((RELEASE / "expected.json").read_text())


def pickled(name):
    """With the folder that it was made in spelled as the current one, at the same length."""
    here = b".".ljust(len(jobs.MADE_IN), b"/")
    return (RELEASE / f"{name}.pickle").read_bytes().replace(jobs.MADE_IN.encode(), here)


@pytest.fixture(autouse=True)
def _beside_the_dataset(monkeypatch, tmp_path):
    monkeypatch.chdir(RELEASE)
    monkeypatch.setenv("CAPTIONDB_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("name", jobs.DATASETS)
def test_a_released_checkpoint_resumes_exactly(name):
    loader = Loader(jobs.DATASETS[name]("train.lmdb"), jobs.BATCH)
    loader.load_state_dict(EXPECTED[name]["state"])
    assert loader.state_dict() == EXPECTED[name]["state"]
    assert jobs.next_batches(loader) == EXPECTED[name]["batches"]


@pytest.mark.parametrize("name", EXPECTED)
def test_a_released_pickle_gives_the_same_items_samples_and_batches(name):
    if name == "url":
        memory = pytest.importorskip("fsspec").filesystem("memory")
        memory.pipe(jobs.URL, (RELEASE / "train.lmdb").read_bytes())
    expected, loaded = EXPECTED[name], pickle.loads(pickled(name))
    for objects in (pickle.loads(pickle.dumps(loaded)), loaded):
        assert jobs.first_items(objects["reader"]) == expected["items"]
        assert jobs.first_samples(objects["dataset"]) == expected["samples"]
        assert objects["loader"].state_dict() == expected["state"]
        for loader in (objects["loader"], Loader(objects["dataset"], jobs.BATCH)):
            loader.load_state_dict(expected["state"])
            assert jobs.next_batches(loader) == expected["batches"]


def test_released_results_unpickle():
    results = pickle.loads(pickled("results"))
    captions = ["picture 0 on the left", "photo 0"]
    assert results["record"] == Record(100, captions, 72, 40, (40, 72), {})
    assert isinstance(results["report"], Report) and results["report"].count == 24
    assert results["verification"].ok


def test_a_released_pickle_loads_in_a_process_that_has_imported_nothing(tmp_path, monkeypatch):
    (file := tmp_path / "view.pickle").write_bytes(pickled("view"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    program = f"import pickle; print(pickle.load(open({str(file)!r}, 'rb'))['reader'][0][0])"
    result = run_python("-c", program)
    assert result.stdout.split() == [str(EXPECTED["view"]["items"][0][0])], result.stderr
