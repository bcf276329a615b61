"""The web server: listening and stopping, who may ask, and the pages and JSON that it serves."""

import errno
import ipaddress
import json
import re
import secrets
import socket
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from captiondb.errors import CaptionDBError, UsageError
from captiondb.fs.retries import usual_patience
from captiondb.runtime.messages import logger
from captiondb.viewer.routes import Routes
from captiondb.viewer.settings import BadSettings
from captiondb.viewer.watching import WatchedStore

_PORT_ERRORS = {errno.EADDRINUSE: "taken", errno.EACCES: "reserved"}
_IDLE = 0.02  # seconds
_PATIENCE = 2.0  # seconds for which a page waits for a failing server. Scans wait longer.

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^\[\]:]+))(?::[0-9]*)?")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-cache",  # The next viewer on this port may show another file.
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}

_STATIC = Path(__file__).parent / "static"
_PAGES = "", "record", "model", "stats", "duplicates", "leaks"
# Every page starts with one of the first kind, so only those look for a change of the dataset.
_LEADING = "dataset", "records", "record", "epoch", "stats", "duplicates", "dropped"
_FOLLOWING = "neighbours", "thumbnails", "picture", "samples", "damage"


class Viewer(uvicorn.Server):
    """It listens at `url` once it is made, and `run` answers until Ctrl-C."""

    def __init__(self, datasets: list[WatchedStore], host: str, port: int) -> None:
        store = datasets[0].store
        self._listener, self._site = _listen(store.name, host, port), Site(datasets)
        bound, port, *_ = self._listener.getsockname()
        address = ipaddress.ip_address(bound)
        if not address.is_loopback:
            logger.warning("The viewer has no password: whoever can reach it sees {}.", store.name)
        name = socket.gethostname() if address.is_unspecified else host
        self.url = f"http://[{name}]:{port}/" if ":" in name else f"http://{name}:{port}/"
        config = uvicorn.Config(
            RequestGuard(self._site.app(), host, address.is_loopback),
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
        threading.Thread(target=self._prefetch).start()
        try:
            super().run([self._listener])
        finally:
            self._stopped.set()
            self._site.routes.stop()
            self._listener.close()

    def _prefetch(self) -> None:
        """Only while no request has come for a moment, so that no page waits for it."""
        state, answered = self.server_state, 0
        with suppress(CaptionDBError, OSError):  # A search will meet it again, and report it.
            for _ in self._site.routes.searches.prefetch():
                while state.tasks or state.total_requests > answered:
                    answered = state.total_requests
                    if self._stopped.wait(_IDLE):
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


class RequestGuard:
    """Refuses a Host that is not this machine, which is how DNS rebinding would reach the data.

    Any port passes, since a tunnel's may differ from the server's.
    """

    def __init__(self, app: ASGIApp, host: str, loopback: bool) -> None:
        self._app, self._loopback = app, loopback
        self._names = {"localhost", host.lower()}
        if not loopback:
            own = socket.gethostname().lower()
            self._names |= {own, own.partition(".")[0]}
        # By this, a page that is left open sees that the server is now another.
        self._headers = _HEADERS | {"Viewer-Run": secrets.token_hex(8)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(self._headers)
            await send(message)

        await (self._refusal(scope) or self._app)(scope, receive, send_with_headers)

    def _refusal(self, scope: Scope) -> ASGIApp | None:
        headers = Headers(scope=scope)
        if not self._is_own(headers.get("host", "")):
            return PlainTextResponse(
                "The viewer does not answer to this host name. Open the address that it printed, "
                "or start it with --host and this name.",
                403,
            )
        if scope["method"] not in ("GET", "HEAD"):
            return PlainTextResponse("The viewer only reads.", 405, {"Allow": "GET, HEAD"})
        foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if foreign and scope["path"].startswith("/api/"):
            return PlainTextResponse("Only the viewer's own page may ask for this.", 403)
        return None

    def _is_own(self, header: str) -> bool:
        if not (match := _HOST.fullmatch(header.lower())):
            return False
        name = match[1] or match[2]
        try:
            return ipaddress.ip_address(name).is_loopback or not self._loopback
        except ValueError:
            return name in self._names


class Site:
    """Answers from a dataset as it is now. Each answer names the datasets that it came from."""

    def __init__(self, datasets: list[WatchedStore]) -> None:
        """The first is shown, and a second is what leaks are looked for in."""
        self._datasets, self._lock = datasets, threading.Lock()
        self.routes = Routes([dataset.store for dataset in datasets])

    def app(self) -> Starlette:
        names = _LEADING + _FOLLOWING
        app = Starlette(
            routes=[
                *(Route(f"/{page}", _page) for page in _PAGES),
                *(Route(f"/api/{name}", partial(self._answer, name)) for name in names),
                Mount("/static", StaticFiles(directory=_STATIC, follow_symlink=True)),
            ]
        )
        app.router.redirect_slashes = False  # Its redirects are absolute, which a proxy breaks.
        return app

    def _refreshed(self) -> Routes:
        with self._lock:
            for dataset in self._datasets:
                dataset.refresh()
            stores, old = [dataset.store for dataset in self._datasets], self.routes
            if stores != old.stores:
                old.stop()
                new = Routes(stores)
                is_same = new.version == old.version
                new.replaced_at = old.replaced_at if is_same else time.time()
                self.routes = new
            return self.routes

    def _answer(self, name: str, request: Request) -> Response:
        """It runs on a thread. A failure is text for the page, and a bug is logged too."""
        routes = self.routes
        usual_patience.set(_PATIENCE)
        try:
            routes = self._refreshed() if name in _LEADING else routes
            result = getattr(routes, name)(request.query_params)
            response = result if isinstance(result, Response) else _json(result)
        except BadSettings as error:
            response = _json({"problems": error.problems}, 400)
        except UsageError as error:
            response = _failure(str(error), 400)
        except (CaptionDBError, OSError) as error:
            response = _failure(str(error), 503)
        except Exception as error:
            logger.exception("{} failed: {!r}", request.url.path, error)
            response = _failure(f"The viewer failed: {error!r}", 500)
        response.headers["Dataset-Version"] = routes.version
        return response


async def _page(request: Request) -> Response:
    return FileResponse(_STATIC / "index.html")


def _json(value: object, status: int = 200) -> Response:
    """As ASCII, since UTF-8 has no lone surrogates."""
    return Response(json.dumps(value), status, media_type="application/json")


def _failure(message: str, status: int) -> Response:
    return PlainTextResponse(message.encode(errors="backslashreplace"), status)
