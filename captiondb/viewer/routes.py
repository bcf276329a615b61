"""The pages, and the JSON behind them, which is private to the files in `static`."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from loguru import logger
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from captiondb.errors import CaptionDBError, UsageError
from captiondb.runtime.arguments import check_int, parse_int
from captiondb.runtime.text import count_text, size_text
from captiondb.store.base import Store
from captiondb.viewer import cards, scans
from captiondb.viewer.cards import Json
from captiondb.viewer.model import EpochPreview, Subsets, crop_options
from captiondb.viewer.records import whole_png
from captiondb.viewer.scans import BackgroundScan
from captiondb.viewer.search import Searches

QueryParameters = Mapping[str, str]
RouteHandler = Callable[[QueryParameters], Json | list[Json] | Response]

_MOST = 100  # records in one answer
_STATIC = Path(__file__).parent / "static"
_PAGES = ("", "record", "model", "stats", "duplicates")


class Routes:
    """One store's handlers. None writes, and a wrong parameter gets a 400 that names it."""

    def __init__(self, store: Store) -> None:
        self._store, self.searches = store, Searches(store)
        self._subsets = Subsets(store)
        self._statistics = BackgroundScan(partial(scans.find_statistics, store))
        self._groups = BackgroundScan(partial(scans.find_groups, store))

    def app(self) -> Starlette:
        handlers: list[RouteHandler] = [
            self.dataset, self.records, self.thumbnails, self.record, self.picture,
            self.epoch, self.samples, self.stats, self.duplicates,
        ]  # fmt: skip
        app = Starlette(
            routes=[
                *(Route(f"/{page}", _page) for page in _PAGES),
                *(Route(f"/api/{each.__name__}", partial(_answer, each)) for each in handlers),
                Mount("/static", StaticFiles(directory=_STATIC, follow_symlink=True)),
            ]
        )
        app.router.redirect_slashes = False  # Its redirects are absolute, which a proxy breaks.
        return app

    def stop(self) -> None:
        self._statistics.stop()
        self._groups.stop()

    def dataset(self, parameters: QueryParameters) -> Json:
        store = self._store
        info = store.info()
        facts = [count_text(store.count, "record"), size_text(info["size"])]
        facts += [count_text(info["shards"], "shard")] if "shards" in info else []
        facts += ["VirTex"] if info["format"] == "virtex" else []
        return {"name": store.name, "count": store.count, "facts": facts, "crops": crop_options()}

    def records(self, parameters: QueryParameters) -> Json:
        store, wanted = self._store, _range(parameters)
        if not (text := parameters.get("q", "").strip()):
            positions = range(store.count)[wanted.start : wanted.stop]
            counts = {"matches": store.count, "listed": store.count}
            return {"cards": cards.cards(store, list(positions)), **counts, "done": True}
        search = self.searches.of(text)
        found = search.advance(wanted.start, wanted.stop)
        return found._asdict() | {
            "cards": cards.cards(store, found.positions, search.query),
            "done": found.scanned == store.count,
        }

    def thumbnails(self, parameters: QueryParameters) -> list[Json]:
        texts = parameters.get("positions", "").split(",")
        check_int("the number of positions", len(texts), 1, _MOST)
        side = check_int("side", parse_int("side", parameters.get("side", "")), 1, 1024)
        return cards.thumbnails(self._store, list(map(self._position, texts)), side)

    def record(self, parameters: QueryParameters) -> Json:
        return cards.details(self._store, self._position(parameters.get("position", "")))

    def picture(self, parameters: QueryParameters) -> Response:
        position = self._position(parameters.get("position", ""))
        return Response(whole_png(self._store, position), media_type="image/png")

    def epoch(self, parameters: QueryParameters) -> Json:
        epoch = EpochPreview(self._subsets, parameters)
        return {"count": epoch.count, "code": epoch.code, "digest": epoch.digest}

    def samples(self, parameters: QueryParameters) -> list[Json]:
        wanted = _range(parameters)
        return EpochPreview(self._subsets, parameters).samples(wanted.start, wanted.stop)

    def stats(self, parameters: QueryParameters) -> Json:
        if (found := self._statistics.result()) is None:
            return {"done": False, "scanned": self._statistics.scanned}
        return {"done": True, **found}

    def duplicates(self, parameters: QueryParameters) -> Json:
        numbers, members = _range(parameters), _range(parameters, ("member_start", "member_stop"))
        if (groups := self._groups.result()) is None:
            return {"done": False, "scanned": self._groups.scanned}
        return {"done": True, **scans.shown_groups(self._store, groups, numbers, members)}

    def _position(self, text: str) -> int:
        store, position = self._store, parse_int("position", text)
        if not 0 <= position < store.count:
            raise UsageError(
                f"{store.name} has {count_text(store.count, 'record')}, numbered from 0, and so "
                f"none at position {position}."
            )
        return position


def _range(parameters: QueryParameters, names: tuple[str, str] = ("start", "stop")) -> range:
    """Part of a list, and no more of it than one answer should hold."""
    start, stop = (parse_int(name, parameters.get(name, "")) for name in names)
    return range(check_int(names[0], start, 0), check_int(names[1], stop, start, start + _MOST))


async def _page(request: Request) -> Response:
    return FileResponse(_STATIC / "index.html")


def _answer(handler: RouteHandler, request: Request) -> Response:
    """It runs on a thread. A failure is a line of text for the page, and a bug is logged too."""
    try:
        result = handler(request.query_params)
    except UsageError as error:
        return _failure(str(error), 400)
    except (CaptionDBError, OSError) as error:
        return _failure(str(error), 503)
    except Exception as error:
        logger.exception("{} failed: {!r}", request.url.path, error)
        return _failure(f"The viewer failed: {error!r}", 500)
    if isinstance(result, Response):
        return result
    # As ASCII, since UTF-8 has no lone surrogates.
    return Response(json.dumps(result), media_type="application/json")


def _failure(message: str, status: int) -> Response:
    return PlainTextResponse(message.encode(errors="backslashreplace"), status)
