"""A benchmark that calls the package's inner functions, on a few records. Nothing is timed."""

import runpy
from dataclasses import replace

from loguru import logger

from benchmarks.workloads import WORKLOADS


def test_the_writing_benchmark_runs(data, tmp_path, monkeypatch, capsys, request):
    for title, workload in WORKLOADS.items():
        monkeypatch.setitem(WORKLOADS, title, replace(workload, count=8))
    request.addfinalizer(lambda: logger.enable("captiondb"))
    monkeypatch.setattr("os.sync", lambda: None)
    monkeypatch.setattr("gc.collect", lambda: None)  # Seconds each, late in a run of all tests.
    arguments = [data / "coco", data / "images/exif", "--work", tmp_path]
    monkeypatch.setattr("sys.argv", ["writing", *map(str, arguments)])
    runpy.run_module("benchmarks.writing", run_name="__main__")
    assert "identical pixels: True" in capsys.readouterr().out
