from importlib.util import find_spec

import pytest

from tests.support import ROOT, run_python


def test_tensorflow_and_jax(tmp_path):
    for name in ("tensorflow", "jax"):
        if not find_spec(name):
            pytest.skip(f"{name} is not installed")
    arguments = ["-q", "--basetemp", tmp_path / "inner", "tests/training/frameworks.py"]
    result = run_python("-m", "pytest", *arguments, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
