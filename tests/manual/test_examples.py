"""Every `python` and `console` block of the manual runs as it is written.

A page gets a process and a folder of its own. `props.py` has the files and objects that examples
may take for granted, and `unrun.py` the few commands that are only checked.
"""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.manual import unrun
from tests.manual.pages import PAGES, examples
from tests.packing.ray.nodes import BUSY, LOOPBACK
from tests.services import aws_environment
from tests.support import ROOT

# What a page needs if its examples match.
MODULES = {
    "accelerate": "accelerate|TrainingArguments",
    "datasets": "to_huggingface",
    "lightning": "lightning",
    "open_clip": "open_clip",
    "pyarrow": "parquet",
    "ray": r"\bray\b",
    "s3fs": "s3://|https://",
    "tensorflow": "tensorflow",
    "torchdata": "torchdata",
    "transformers": "tokenizer|transformers",
    "uvicorn": "captiondb view",
}
PROGRAMS = {"rclone": "s3://"}


def skip_without_its_needs(page):
    code = "\n".join(example.code for example in examples(page))
    for needs, find in (MODULES, find_spec), (PROGRAMS, shutil.which):
        for name, pattern in needs.items():
            if re.search(pattern, code) and not find(name):
                pytest.skip(f"{name} is not installed")


def environment(home, endpoint, ray_folder):
    """None of the user's own clusters, credentials, caches or GPUs."""
    theirs = "AWS_", "RAY_", "RCLONE_", "HF_", "XDG_", "CAPTIONDB_"
    kept = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
    own = {
        "HOME": str(home),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": str(ROOT),
        "PYTHONUNBUFFERED": "1",
        "RAY_TMPDIR": ray_folder,
        "HF_HUB_OFFLINE": "1",
        "no_proxy": "127.0.0.1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    return kept | aws_environment(endpoint) | LOOPBACK | BUSY | own


def run(page, folder):
    """How many examples ran, which is 0 unless all did, and what they printed."""
    log, count = folder / "log", folder / "examples-run"
    with (
        # Ray's sockets lie deep in it, and a socket's path ends at 107 bytes.
        tempfile.TemporaryDirectory(prefix="m", dir="/tmp", ignore_cleanup_errors=True) as short,
        socket.socket() as refusing,  # boto's endpoint, until a page starts a server
        log.open("w") as output,
    ):
        refusing.bind(("127.0.0.1", 0))
        process = subprocess.Popen(
            [sys.executable, "-m", "tests.manual.session", page],
            cwd=folder,
            env=environment(folder, "http://{}:{}".format(*refusing.getsockname()), short),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(260)
        finally:
            stop(process)
    printed = f"{log.read_text()}Status: {process.returncode}"
    return int(count.read_text()) if process.returncode == 0 else 0, printed


def stop(process):
    """Gently first, so that it stops its servers: Ray's leave its process group."""
    process.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        process.wait(30)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


# Ray's page takes as long as the others together, so it starts first.
@pytest.mark.parametrize(
    "page",
    sorted(filter(examples, PAGES), key=lambda page: page.stem != "ray"),
    ids=lambda page: page.name,
)
def test_every_example_of_a_page_runs(page, tmp_path):
    skip_without_its_needs(page)
    count, printed = run(page, tmp_path)
    assert count == len(examples(page)), printed[-6000:]


@pytest.mark.parametrize(
    ("language", "body", "error"),
    [
        ("console", "$ captiondb demo shapes --cuont 1", "No such option"),
        ("console", "$ echo one\ntwo", "'two' is not in ['one']"),
        ("python", "from captiondb import LmdbRaeder", "cannot import name"),
    ],
)
def test_a_wrong_example_fails(language, body, error, tmp_path):
    (page := tmp_path / "page.md").write_text(f"```{language}\n{body}\n```\n")
    count, printed = run(page, tmp_path)
    assert count == 0 and error in printed, printed


@pytest.mark.parametrize(
    ("command", "error"),
    [
        ("make tests", "no tests"),
        ("make bench COCOA=here", "no COCOA"),
        ("python -m benchmarks.nothing", "there is no"),
        (
            "python -m benchmarks.annotations --repeats 1 --with-pictures",
            "take {'--with-pictures'}",
        ),
        ("A=1 python -m tests.images.fuzz gif 10", "has no gif"),
    ],
)
def test_a_wrong_command_fails_though_it_is_not_run(command, error):
    assert unrun.is_unrun(command)
    with pytest.raises(AssertionError, match=re.escape(error)):
        unrun.check(command)
