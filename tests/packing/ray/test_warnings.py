"""What the workers have to say reaches the user."""

import pytest

import captiondb
from tests.packing.ray.support import write_tar
from tests.sources.support import A

pytestmark = pytest.mark.xdist_group("ray")


def test_a_workers_warning_is_logged_once(cluster, tmp_path, logs):
    for n in range(3):
        write_tar(tmp_path / f"tars/{n}.tar", {f"{n}.jpg": A, f"{n}.txt": b"un caf\xe9 noir"})
    captiondb.pack(tmp_path / "tars", tmp_path / "out", ray="auto")
    assert sum("read as Windows-1252" in message for message in logs) == 1
