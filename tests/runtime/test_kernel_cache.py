"""Each test runs one small kernel in new processes, with a cache folder of its own."""

import os
import subprocess
import sys

import pytest

from tests.support import run_python

pytestmark = pytest.mark.integration

COMPILING = "Compiling captiondb's kernels"
PROGRAM = """
from captiondb.runtime.native import INT, kernel

@kernel(INT)
def double(number):
    return 2 * number

print(double(21))
"""


def using(folder, **variables):
    return os.environ | {"NUMBA_CACHE_DIR": str(folder)} | variables


def messages(environment, before=""):
    result = run_python("-c", before + PROGRAM, env=environment)
    assert result.stdout == "42\n", result.stderr
    return result.stderr


def test_ranks_that_start_together_compile_once_and_later_runs_say_nothing(tmp_path):
    spy = (
        "import time; from captiondb.runtime.kernel_cache import KernelCache as C\n"
        "save = C.save_overload\n"
        "C.save_overload = lambda *given: (print('compiled'), time.sleep(1), save(*given))\n"
    )
    command, pipe = [sys.executable, "-c", spy + PROGRAM], subprocess.PIPE
    ranks = [
        subprocess.Popen(command, env=using(tmp_path), stdout=pipe, stderr=pipe, text=True)
        for _ in range(3)
    ]
    outputs = sorted(rank.communicate() for rank in ranks)
    assert [out for out, _ in outputs] == ["42\n", "42\n", "compiled\n42\n"]
    assert outputs[2][1].count("\n") == 1 and COMPILING in outputs[2][1]
    assert messages(using(tmp_path)) == ""


def test_a_damaged_cache_is_compiled_again(tmp_path):
    messages(using(tmp_path))
    (file,) = (tmp_path / "captiondb").iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert COMPILING in messages(using(tmp_path))
    assert messages(using(tmp_path)) == ""


def test_without_a_writable_folder_it_goes_on_and_says_why(tmp_path):
    (tmp_path / "file").touch()
    assert "No cache folder is writable" in messages(using(tmp_path / "file/cache"))


def test_a_failed_write_is_a_warning_and_leaves_nothing(tmp_path):
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    said = messages(using(tmp_path, PYTHONDONTWRITEBYTECODE="1"), full)
    assert f"cannot be kept in {tmp_path}" in said
    assert not list((tmp_path / "captiondb").iterdir())


def test_a_read_only_install_uses_the_users_cache(tmp_path):
    environment = using("", XDG_CACHE_HOME=str(tmp_path))
    # Permissions do not hold back root, as which containers run their tests.
    read_only = "import os; os.access = lambda path, mode: '__pycache__' not in str(path)"
    assert COMPILING in messages(environment, read_only)
    assert len(list((tmp_path / "captiondb/kernels").iterdir())) == 1
    assert messages(environment, read_only) == ""


def test_importing_help_and_info_compile_nothing(tmp_path, small_file):
    command = "-m", "captiondb"
    for arguments in (
        ("-c", "import captiondb"),
        (*command, "--help"),
        (*command, "info", small_file),
    ):
        result = run_python(*arguments, env=using(tmp_path))
        assert (result.returncode, result.stderr) == (0, "")
    assert not list(tmp_path.iterdir())


def test_disabling_numbas_jit_applies_to_the_users_functions_alone(tmp_path):
    program = (
        "import numba, numpy; from captiondb.sampling import order\n"
        "print(sorted(order.permute(numpy.arange(4), 4, 7).tolist()))\n"
        "print(type(numba.njit(lambda: 0)).__name__)"
    )
    result = run_python("-c", program, env=using(tmp_path, NUMBA_DISABLE_JIT="1"))
    assert result.stdout == "[0, 1, 2, 3]\nfunction\n", result.stderr
    assert COMPILING in result.stderr
