"""Python's own web server, which serves no ranges, with and without its indexes of folders."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from tests.services import Meter


class _Server(ThreadingHTTPServer):
    daemon_threads, request_queue_size, lists = True, 256, True

    def handle_error(self, request, client_address):
        """Clients hang up."""


class _Files(SimpleHTTPRequestHandler):
    def list_directory(self, path):
        return super().list_directory(path) if self.server.lists else self.send_error(403)

    def log_message(self, *details):
        pass


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The files of `folder` at `url`. `meter` sees each request."""
    pytest.importorskip("aiohttp")
    monkeypatch.setenv("CAPTIONDB_RETRY_SECONDS", "5")
    (folder := tmp_path / "site").mkdir()
    server = _Server(("127.0.0.1", 0), partial(_Files, directory=folder))
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    meter = Meter(server.server_port)
    yield SimpleNamespace(url=meter.endpoint, folder=folder, server=server, meter=meter)
    meter.stop()
    server.shutdown()
    server.server_close()
