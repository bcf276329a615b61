"""What the workers have to say reaches the user."""

import pytest

import captiondb
from tests.packing.ray.support import write_tar
from tests.sources.support import A

pytestmark = pytest.mark.xdist_group("ray")


def test_a_workers_warning_is_logged_once(cluster, tmp_path, logs):
    def warning(record):
        from captiondb.runtime.messages import logger

        logger.patch(lambda entry: entry.update(name="captiondb")).warning("Mind the gap.")
        return record

    for n in range(3):
        write_tar(tmp_path / f"tars/{n}.tar", {f"{n}.jpg": A, f"{n}.txt": "A kite."})
    captiondb.pack(tmp_path / "tars", tmp_path / "out", ray="auto", transform=warning)
    assert logs.count("Mind the gap.") == 1


def test_a_pack_on_ray_stops_where_it_would_on_one_machine(cluster, tmp_path):
    for n in range(3):
        members = {f"{n}.jpg": A, f"{n}.txt": b"caf\xe9" if n == 2 else "A kite."}
        write_tar(tmp_path / f"tars/{n}.tar", members | {f"{n}-{i}.jpg": b"" for i in range(4)})
    arguments = {"source": tmp_path / "tars", "output": tmp_path / "out", "ray": "auto"}
    with pytest.raises(captiondb.CaptionDBError, match=r"2\.txt cannot be decoded"):
        captiondb.pack(**arguments)
    with pytest.raises(captiondb.CaptionDBError, match=r"13 of 15 .*--max-skipped 13"):
        captiondb.pack(**arguments, max_skipped=12)
    report = captiondb.pack(**arguments, max_skipped=13)
    assert (report.count, report.resumed, report.skipped) == (2, 2, 13)
