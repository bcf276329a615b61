"""Runs a page's examples in order, in the current folder: `python -m tests.manual.session PAGE`.

When all have passed, it writes their number into the file `examples-run`.
"""

import inspect
import io
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from pathlib import Path
from urllib.request import urlopen

from captiondb import cli
from tests.manual import props, unrun
from tests.manual.pages import examples
from tests.services import free_port, wait_for_port

_PORT = re.compile(r"(127\.0\.0\.1:|--port[ =])(\d+)")
_ELSEWHERE = re.compile(r"\b(?:https?|gs)://(?!127\.0\.0\.1:)\S+")
_VIEWER_PORT = inspect.signature(cli.inspect.view).parameters["port"].default
# Ray's own command, less the server that calls the cloud's metadata addresses and Ray's makers.
_RAY = """
from ray._private.node import Node
from ray.scripts.scripts import main

Node.start_api_server = lambda *arguments, **keywords: None
main()
"""


class Session:
    def __init__(self, page, stack):
        self.page, self.stack = page, stack
        self.names = {"__name__": "__main__"}
        self.urls = {}  # the test's own, in place of the examples'
        self._ports = defaultdict(free_port)

    def run(self, example):
        if example.language == "python":
            code = "\n" * (example.line - 1) + self._on_loopback(example.code)
            exec(compile(code, self.page, "exec"), self.names)
        elif unrun.is_unrun(example.code):
            unrun.check(example.code)
        else:
            printed = self._command(example.code).splitlines()
            for line in map(self._on_loopback, example.output):
                assert line in printed, f"{line!r} is not in {printed}"

    def _on_loopback(self, text):
        text = text.replace("HEAD:", "127.0.0.1:")
        text = _PORT.sub(lambda port: f"{port[1]}{self._ports[port[2]]}", text)
        for url, own in self.urls.items():
            text = text.replace(url, own)
        assert not _ELSEWHERE.search(text), f"no server of the test's stands in for {text!r}"
        return text

    def _command(self, command):
        if command.startswith("captiondb view") and "--port" not in command:
            command += f" --port {_VIEWER_PORT}"
        command = self._on_loopback(command)
        match words := shlex.split(command):
            case ["captiondb", "view", *_]:
                return self._view(words)
            case ["ray", "start", *flags]:
                own = ["--node-ip-address=127.0.0.1", f"--ray-client-server-port={free_port()}"]
                own += ["--min-worker-port=0", "--max-worker-port=0", "--block"]
                return self._serve([sys.executable, "-c", _RAY, "start", *flags, *own], "--block")
            case ["ray", *_]:
                raise AssertionError("it could reach or stop a Ray that is not the test's")
            case [*program, "&"]:
                port = int(_PORT.search(command)[2])
                wait_for_port(port, self._start(program, subprocess.DEVNULL))
                return ""
            case ["export", *_]:
                show = "python -c 'import json, os; print(json.dumps(dict(os.environ)))'"
                os.environ.update(json.loads(_shell(f"{command} && {show}")))
                return ""
            # Ray would outlive the command, in this process.
            case ["captiondb", *arguments] if not re.search(r"[|<>;&$*]|--ray", command):
                return _captiondb(arguments)
        return _shell(command)

    def _view(self, words):
        printed = self._serve(words, "http://")
        with urlopen(re.search(r'http://[^\s"]+', printed)[0]) as response:
            assert b"<html" in response.read()
        return printed

    def _serve(self, words, ready):
        """What the server prints, once that holds `ready`."""
        log = self.stack.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
        process = self._start(words, log)
        while ready not in (printed := Path(log.name).read_text()):
            assert process.poll() is None, printed
            time.sleep(0.05)
        assert process.poll() is None, printed
        return printed

    def _start(self, words, log):
        process = subprocess.Popen(words, stdout=log, stderr=log)
        self.stack.callback(process.wait)
        self.stack.callback(process.terminate)
        return process


def _captiondb(arguments):
    """In this process, which saves its imports."""
    printed, sys.argv = io.StringIO(), ["captiondb", *arguments]
    try:
        with redirect_stdout(printed), redirect_stderr(printed):
            cli.main()
    except SystemExit as stop:
        assert not stop.code, printed.getvalue()
    return printed.getvalue()


def _shell(command):
    result = subprocess.run(
        ["bash", "-o", "pipefail", "-c", command], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def main(page):
    found, done = examples(page), 0
    with ExitStack() as stack:
        session = Session(page, stack)
        props.prepare(session, "\n".join(example.code for example in found))
        for example in found:
            print(f"{page.name}:{example.line}: {example.code.splitlines()[0]}", flush=True)
            session.run(example)
            done += 1
    Path("examples-run").write_text(str(done))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
