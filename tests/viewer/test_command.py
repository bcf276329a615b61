"""`captiondb view` as a process."""

import os
import re
import signal
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from tests.support import run_cli, run_python
from tests.viewer.support import ask, command, fetch, finished

pytestmark = pytest.mark.usefixtures("view_extra")


def last_words(process):
    """All that it prints until it ends, but the line of a first start."""
    return re.sub(
        r"Compiling captiondb's kernels.*\n", "", "".join(process.communicate(timeout=20))
    )


def test_it_serves_on_loopback_changes_nothing_and_ends_quietly_on_ctrl_c(demo_file):
    before = demo_file.read_bytes(), set(demo_file.parent.iterdir())
    with command(demo_file) as (process, url):
        assert re.fullmatch(r"http://127\.0\.0\.1:\d+/", url)
        assert finished(url, "stats")["count"] == 130
        with socket.create_connection(("127.0.0.1", urlsplit(url).port)):  # as a browser keeps
            process.send_signal(signal.SIGINT)
            assert last_words(process) == ""
        assert process.returncode == 0
    assert before == (demo_file.read_bytes(), set(demo_file.parent.iterdir()))


_STUCK = """
import sys, threading
from captiondb.cli import main
from captiondb.store.read.packed import PackedStore

PackedStore.headers = lambda *arguments, **options: threading.Event().wait()
sys.modules["torch"] = None  # so that importing it fails
main()
"""


def test_it_needs_no_torch_and_ctrl_c_ends_it_while_a_read_hangs(demo_file):
    arguments = [sys.executable, "-c", _STUCK, "view", demo_file, "--port=0", "--host=localhost"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with subprocess.Popen(arguments, env=buffered, **pipes) as process:
        try:
            url = re.search(r"train\.lmdb is at (http://localhost:\S+)", process.stdout.readline())[
                1
            ]
            assert fetch(url)[0] == 200
            assert ask(url, "stats") == {"done": False, "scanned": 0}
            process.send_signal(signal.SIGINT)
            assert last_words(process) == ""
            assert process.returncode == 0
        finally:
            process.kill()


def test_a_taken_port_is_one_line_with_the_cure(demo_file):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run_cli("view", demo_file, "--port", port)
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(rf"error: .*train\.lmdb.*port {port} is taken.*--port 0.*\n", result.stderr)


def test_a_missing_file_is_one_line(tmp_path):
    result = run_cli("view", tmp_path / "absent.lmdb", "--port", 0)
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(r"error: .*absent\.lmdb.*\n", result.stderr)


def test_without_the_extra_it_gives_the_install_command(demo_file):
    code = "import sys; sys.modules['uvicorn'] = None; from captiondb.cli import main; main()"
    result = run_python("-c", code, "view", demo_file)
    assert result.returncode == 1 and re.fullmatch(r"error: uvicorn .*\[view\].*\n", result.stderr)
