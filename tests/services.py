"""Real servers for the tests and benchmarks, on loopback only."""

import http.client
import os
import shutil
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY, SECRET = "test-access-key", "test-secret-do-not-show"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for_port(port, process, seconds=60):
    deadline = time.monotonic() + seconds
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.02)
    raise RuntimeError(f"{process.args[0]} did not start to listen on port {port}")


def aws_environment(endpoint):
    """Without keys, and unless told not to, boto asks the cloud's metadata address."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


class S3Server:
    """`rclone serve s3` over a folder. Each folder in `root` is a bucket."""

    program = shutil.which("rclone")

    def __init__(self, root, *flags):
        self.root, self.port, self.flags, self.process = root, free_port(), flags, None
        self.endpoint = f"http://127.0.0.1:{self.port}"

    def start(self):
        if self.process is None:
            self.process = subprocess.Popen(
                [
                    *(self.program, "serve", "s3", self.root, "--addr", f"127.0.0.1:{self.port}"),
                    *("--auth-key", f"{KEY},{SECRET}", "--config", "/dev/null", *self.flags),
                ],
                stderr=subprocess.DEVNULL,
            )
            wait_for_port(self.port, self.process)

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()
            self.process = None


class Scripted(ThreadingHTTPServer):
    """Answers with `answer(request)`: a status, headers and a body. `log` has each request.

    A body may be an iterator of pieces, if the headers have its `Content-Length`.
    """

    daemon_threads, request_queue_size = True, 256

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), _Answer)
        self.answer, self.endpoint = answer, f"http://127.0.0.1:{self.server_port}"
        self.log = []  # (method, path with its query, headers, bytes sent)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients hang up."""

    def __exit__(self, *details):
        self.shutdown()
        self.server_close()


class _Answer(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def reply(self):
        status, headers, body = self.server.answer(self)
        if isinstance(body, bytes):
            headers, body = {"Content-Length": len(body)} | headers, [body]
        has_body = self.command != "HEAD"
        self.server.log.append(
            (self.command, self.path, self.headers, headers["Content-Length"] * has_body)
        )
        self.send_response_only(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        for piece in body if has_body else ():
            self.wfile.write(piece)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = reply

    def log_message(self, *details):
        pass


def file_answer(request, path):
    """A file, or the range of it that the request asks for."""
    if not path.is_file():
        return 404, {}, b""
    status = path.stat()
    size, headers = status.st_size, {"ETag": f'"{status.st_mtime_ns}-{status.st_ino}"'}
    if "Range" not in request.headers:
        return 200, headers, path.read_bytes()
    first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
    if first >= size:
        return 416, {"Content-Range": f"bytes */{size}"}, b""
    with path.open("rb") as file:
        body = os.pread(file.fileno(), min(last + 1, size) - first, first)
    return 206, headers | {"Content-Range": f"bytes {first}-{first + len(body) - 1}/{size}"}, body


class Meter(ThreadingHTTPServer):
    """A proxy before a server of the tests' own, which counts what passes and can spoil it.

    `fault(method, path, number)` may return a status to answer with, "short" to send half of the
    body and hang up, or "garbled" to change a byte of it.
    """

    daemon_threads, request_queue_size = True, 256

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.upstream, self.endpoint = port, f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda method, path, number: None
        self.log = []  # (method, path, bytes sent)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    @property
    def bytes_sent(self):
        return sum(size for _, _, size in self.log)

    def handle_error(self, request, client_address):
        """Clients hang up, and tests stop the server behind."""

    def stop(self):
        self.shutdown()
        self.server_close()


class _Forward(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def forward(self):
        meter, path = self.server, self.path.partition("?")[0]
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = meter.fault(self.command, path, len(meter.log))
        if isinstance(fault, int):
            status, headers, body = fault, [("Content-Length", "0")], b""
        else:
            upstream = http.client.HTTPConnection("127.0.0.1", meter.upstream)
            upstream.request(self.command, self.path, sent, dict(self.headers))
            response = upstream.getresponse()
            status, headers, body = response.status, response.getheaders(), response.read()
            upstream.close()
            if response.chunked:
                headers = [item for item in headers if item[0] != "Transfer-Encoding"]
                headers.append(("Content-Length", str(len(body))))
        middle = len(body) // 2
        if fault == "short":
            body, self.close_connection = body[:middle], True
        elif fault == "garbled" and body:
            body = body[:middle] + bytes([body[middle] ^ 1]) + body[middle + 1 :]
        meter.log.append((self.command, path, len(body)))
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *details):
        pass
