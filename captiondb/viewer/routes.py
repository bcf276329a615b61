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
from captiondb.runtime.arguments import check_int
from captiondb.runtime.text import count_text, size_text
from captiondb.store.base import Store
from captiondb.viewer import cards, findings
from captiondb.viewer.cards import Json
from captiondb.viewer.jobs import Job
from captiondb.viewer.model import Epoch
from captiondb.viewer.parameters import MOST, span, whole_number
from captiondb.viewer.pictures import whole_png
from captiondb.viewer.search import Searches

Parameters = Mapping[str, str]
Handler = Callable[[Parameters], Json | list[Json] | Response]

_STATIC = Path(__file__).parent / "static"
_PAGES = ("", "record", "model", "stats", "duplicates")


class Routes:
    def __init__(self, store: Store) -> None:
        self._store, self.searches = store, Searches(store)
        self._statistics = Job(partial(findings.find_statistics, store))
        self._groups = Job(partial(findings.find_groups, store))

    def app(self) -> Starlette:
        handlers: list[Handler] = [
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

    def dataset(self, parameters: Parameters) -> Json:
        store = self._store
        info = store.info()
        facts = [count_text(store.count, "record"), size_text(info["size"])]
        facts += [count_text(info["shards"], "shard")] if "shards" in info else []
        facts += ["VirTex"] if info["format"] == "virtex" else []
        return {"name": store.name, "count": store.count, "facts": facts}

    def records(self, parameters: Parameters) -> Json:
        store, wanted = self._store, span(parameters)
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

    def thumbnails(self, parameters: Parameters) -> list[Json]:
        texts = parameters.get("positions", "").split(",")
        check_int("the number of positions", len(texts), 1, MOST)
        side = check_int("side", whole_number("side", parameters.get("side", "")), 1, 1024)
        return cards.thumbnails(self._store, list(map(self._position, texts)), side)

    def record(self, parameters: Parameters) -> Json:
        return cards.details(self._store, self._position(parameters.get("position", "")))

    def picture(self, parameters: Parameters) -> Response:
        position = self._position(parameters.get("position", ""))
        return Response(whole_png(self._store, position), media_type="image/png")

    def epoch(self, parameters: Parameters) -> Json:
        epoch = Epoch(self._store, parameters)
        return {"count": epoch.count, "code": epoch.code}

    def samples(self, parameters: Parameters) -> list[Json]:
        wanted = span(parameters)
        return Epoch(self._store, parameters).samples(wanted.start, wanted.stop)

    def stats(self, parameters: Parameters) -> Json:
        if (found := self._statistics.result()) is None:
            return {"done": False, "scanned": self._statistics.scanned}
        return {"done": True, **found}

    def duplicates(self, parameters: Parameters) -> Json:
        numbers, members = span(parameters), span(parameters, ("member_start", "member_stop"))
        if (groups := self._groups.result()) is None:
            return {"done": False, "scanned": self._groups.scanned}
        return {"done": True, **findings.shown_groups(self._store, groups, numbers, members)}

    def _position(self, text: str) -> int:
        store, position = self._store, whole_number("position", text)
        if not 0 <= position < store.count:
            raise UsageError(
                f"{store.name} has {count_text(store.count, 'record')}, numbered from 0, and so "
                f"none at position {position}."
            )
        return position


async def _page(request: Request) -> Response:
    return FileResponse(_STATIC / "index.html")


def _answer(handler: Handler, request: Request) -> Response:
    """It runs on a thread. A failure is a line of text, which the page shows."""
    try:
        result = handler(request.query_params)
    except ValueError as error:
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
