"""Benchmarks that call the package's inner functions, on a few records. Nothing is timed."""

import re
import runpy
from dataclasses import replace

import pytest
from loguru import logger

from benchmarks.workloads import WORKLOADS
from tests.support import ROOT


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


def test_the_storage_benchmark_counts_a_subsets_bytes(data, s3, tmp_path, monkeypatch, capsys):
    pytest.importorskip("huggingface_hub")
    monkeypatch.setitem(WORKLOADS, "original", replace(WORKLOADS["original"], count=200))
    arguments = [data / "coco", data / "images/exif", "--work", tmp_path]
    parts = ["--workloads", "original", "--parts", "fetched"]
    monkeypatch.setattr("sys.argv", ["storage", *map(str, arguments), *parts])
    runpy.run_module("benchmarks.storage", run_name="__main__")
    ratios = dict(re.findall(r"1% from (\S+) +fetches ([\d.]+)x", capsys.readouterr().out))
    assert ratios.keys() == {"S3", "HTTP", "hf://"}
    assert all(1 <= float(ratio) <= 1.2 for ratio in ratios.values())


def test_a_failing_part_of_the_gpu_benchmark_costs_no_other(data, tmp_path, monkeypatch, capfd):
    monkeypatch.setitem(WORKLOADS, "original", replace(WORKLOADS["original"], count=8))
    monkeypatch.chdir(ROOT)
    small = ["--device", "cpu", "--batch", "4", "--seconds", "0", "--cores", "1", "2"]
    parts = ["--parts", "prototype", "dali", "loader", "--peers", "false"]
    arguments = [str(data / "coco"), "--work", str(tmp_path), *small, *parts]
    monkeypatch.setattr("sys.argv", ["gpu", *arguments])
    with pytest.raises(SystemExit, match=r"--parts dali$"):
        runpy.run_module("benchmarks.gpu", run_name="__main__")
    order = r"--prototype is not given.*DALI\nFailed.*Loader\n.*cores=1 +[\d,]+ images/s"
    assert re.search(order, capfd.readouterr().out, re.DOTALL)
