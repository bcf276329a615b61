"""A short, seeded run of fuzz.py, in a child process whose kernels check their bounds."""

import json
import os

import pytest

from tests.support import ROOT, run_python

pytestmark = pytest.mark.xdist_group("fuzz")  # They compile once.


@pytest.mark.parametrize(
    ("target", "rounds"),
    [
        ("jpeg", 3000),
        ("tiles", 15_000),
        ("lossless", 3000),
        ("formats", 1500),
        ("record", 5000),
        ("virtex", 3000),
    ],
)
def test_mutated_input_is_refused_or_read_right(target, rounds):
    checked = os.environ | {"NUMBA_BOUNDSCHECK": "1"}
    result = run_python("-m", "tests.images.fuzz", target, rounds, env=checked, cwd=ROOT)
    assert result.returncode == 0, result.stderr[-3000:]
    tally = json.loads(result.stdout)
    assert min(tally["accepted"], tally["refused"]) > rounds / 50
