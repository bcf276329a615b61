"""A relay before a server on loopback, which holds back each request as a distant one would."""

import os
import socket
import threading
import time
from contextlib import suppress


class Delayed:
    """Answers pass through the kernel without a copy, so the relay takes little of the cores."""

    def __init__(self, port: int, seconds: float) -> None:
        self._upstream, self._seconds = ("127.0.0.1", port), seconds
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.endpoint = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        while True:
            threading.Thread(
                target=self._relay, args=self._listener.accept()[:1], daemon=True
            ).start()

    def _relay(self, client: socket.socket) -> None:
        with client, socket.create_connection(self._upstream) as server, suppress(OSError):
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_pass_on, args=(server, client), daemon=True).start()
            while request := client.recv(1 << 16):
                time.sleep(self._seconds)
                server.sendall(request)
            server.shutdown(socket.SHUT_RDWR)


def _pass_on(server: socket.socket, client: socket.socket) -> None:
    out, into = os.pipe()
    with suppress(OSError):
        while left := os.splice(server.fileno(), into, 1 << 20):
            while left:
                left -= os.splice(out, client.fileno(), left)
        client.shutdown(socket.SHUT_RDWR)
    os.close(out)
    os.close(into)
