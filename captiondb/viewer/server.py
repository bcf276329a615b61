"""Listening, and stopping."""

import errno
import ipaddress
import socket
import threading
from contextlib import suppress

import uvicorn
from loguru import logger

from captiondb.errors import CaptionDBError
from captiondb.store.base import Store
from captiondb.viewer.guard import Guard
from captiondb.viewer.routes import Routes

_PORT_ERRORS = {errno.EADDRINUSE: "taken", errno.EACCES: "reserved"}
_LULL = 0.2  # seconds


class Viewer(uvicorn.Server):
    """It listens at `url` once it is made, and `run` answers until Ctrl-C."""

    def __init__(self, store: Store, host: str, port: int) -> None:
        self._listener, self._routes = _listen(store.name, host, port), Routes(store)
        bound, port, *_ = self._listener.getsockname()
        address = ipaddress.ip_address(bound)
        if not address.is_loopback:
            logger.warning("The viewer has no password: whoever can reach it sees {}.", store.name)
        name = socket.gethostname() if address.is_unspecified else host
        self.url = f"http://[{name}]:{port}/" if ":" in name else f"http://{name}:{port}/"
        config = uvicorn.Config(
            Guard(self._routes.app(), host, address.is_loopback),
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            log_config=None,
            log_level="critical",
            timeout_graceful_shutdown=1,
        )
        config.load()
        super().__init__(config)
        self._stopped = threading.Event()

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        threading.Thread(target=self._read_ahead).start()
        try:
            super().run([self._listener])
        finally:
            self._stopped.set()
            self._routes.stop()
            self._listener.close()

    def _read_ahead(self) -> None:
        """Only in lulls between requests, so that no page waits for it."""
        state, answered = self.server_state, 0
        with suppress(CaptionDBError, OSError):  # A search will meet it again, and report it.
            for _ in self._routes.searches.read_ahead():
                while state.tasks or state.total_requests > answered:
                    answered = state.total_requests
                    if self._stopped.wait(_LULL):
                        return
                if self._stopped.is_set():
                    return


def _listen(name: str, host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        cause = f"{host} is not an address of this machine. Give --host one that is"
        if state := _PORT_ERRORS.get(getattr(error, "errno", 0)):
            cause = f"port {port} is {state}. Choose another with --port, or --port 0 for any"
        raise CaptionDBError(f"{name} cannot be shown: {cause}.") from None
    # Connections inherit it. Without it, a small answer waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
