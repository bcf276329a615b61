"""The web application: pages, and the JSON behind them, which is private to `static`."""

import json
import threading
import time
from functools import partial
from pathlib import Path

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from captiondb.errors import CaptionDBError, UsageError
from captiondb.runtime.log import logger
from captiondb.viewer.routes import Routes
from captiondb.viewer.settings import BadSettings
from captiondb.viewer.watching import WatchedStore

_STATIC = Path(__file__).parent / "static"
_PAGES = "", "record", "model", "stats", "duplicates", "leaks"
# Every page starts with one of the first kind, so only those look for a change of the dataset.
_LEADING = "dataset", "records", "record", "epoch", "stats", "duplicates", "dropped"
_FOLLOWING = "neighbours", "thumbnails", "picture", "samples", "damage"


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
