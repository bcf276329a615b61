"""The JSON that the pages ask for."""

from collections.abc import Callable, Mapping
from functools import partial

from starlette.responses import Response
from xxhash import xxh3_64_hexdigest

from captiondb.columns.flags import flags_of
from captiondb.errors import UsageError
from captiondb.runtime.arguments import check_choice, check_int, parse_int
from captiondb.runtime.messages import count_text, size_text
from captiondb.store.base import Store
from captiondb.viewer import cards, scans, settings
from captiondb.viewer.cards import Json
from captiondb.viewer.cleaning import Cleaning
from captiondb.viewer.details import details
from captiondb.viewer.model import EpochPreview, Subsets
from captiondb.viewer.records import whole_png
from captiondb.viewer.remainder import remainders_in
from captiondb.viewer.scans import BackgroundScan, Result
from captiondb.viewer.search import Searches

QueryParameters = Mapping[str, str]

_MOST = 100  # records in one answer


class Routes:
    """The handlers of one store, and perhaps of another that it is compared with.

    None writes, and a wrong parameter raises a `UsageError` that names it.
    """

    def __init__(self, stores: list[Store]) -> None:
        self.stores, self._store = stores, stores[0]
        self.version = xxh3_64_hexdigest(" ".join(one.fingerprint for one in stores).encode())
        self.replaced_at: float | None = None
        self.searches, self._subsets = Searches(self._store), Subsets(self._store)
        self._statistics = BackgroundScan(partial(scans.find_statistics, self._store))
        self._damage = BackgroundScan(partial(scans.find_damage, self._store))
        self._cleaning = BackgroundScan(partial(Cleaning, stores))

    def stop(self) -> None:
        self._statistics.stop()
        self._damage.stop()
        self._cleaning.stop()

    def dataset(self, parameters: QueryParameters) -> Json:
        store, *others = self.stores
        info = store.info()
        facts = [count_text(store.count, "record"), size_text(info["size"])]
        facts += [count_text(info["shards"], "shard")] if "shards" in info else []
        facts += flags_of(store)
        facts += ["VirTex"] if info["format"] == "virtex" else []
        return {
            "name": store.name,
            "count": store.count,
            "facts": facts,
            "remote": store.is_remote,
            "left_out": [one.note for one in remainders_in(store)],
            "fingerprint": store.fingerprint,
            "version": self.version,
            "replaced_at": self.replaced_at,
            "other": next(({"name": one.name, "count": one.count} for one in others), None),
            **settings.offered(),
        }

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

    def neighbours(self, parameters: QueryParameters) -> Json:
        position = _position(self._store, parameters.get("position", ""))
        found = self.searches.of(parameters.get("q", "").strip()).around(position)
        return {"done": False} if found is None else {"done": True, **found._asdict()}

    def thumbnails(self, parameters: QueryParameters) -> list[Json]:
        store, texts = self._chosen(parameters), parameters.get("positions", "").split(",")
        check_int("the number of positions", len(texts), 1, _MOST)
        side = check_int("side", parse_int("side", parameters.get("side", "")), 1, 1024)
        return cards.thumbnails(store, [_position(store, text) for text in texts], side)

    def record(self, parameters: QueryParameters) -> Json:
        store = self._chosen(parameters)
        return details(store, _position(store, parameters.get("position", "")))

    def picture(self, parameters: QueryParameters) -> Response:
        store = self._chosen(parameters)
        position = _position(store, parameters.get("position", ""))
        return Response(whole_png(store, position), media_type="image/png")

    def epoch(self, parameters: QueryParameters) -> Json:
        epoch = EpochPreview(self._subsets, parameters)
        return {"count": epoch.count, "code": epoch.code, "digest": epoch.digest}

    def samples(self, parameters: QueryParameters) -> list[Json]:
        wanted = _range(parameters)
        return EpochPreview(self._subsets, parameters).samples(wanted.start, wanted.stop)

    def stats(self, parameters: QueryParameters) -> Json:
        return _so_far(self._statistics, lambda found: found)

    def damage(self, parameters: QueryParameters) -> Json:
        return _so_far(self._damage, lambda found: found)

    def duplicates(self, parameters: QueryParameters) -> Json:
        numbers, members = _range(parameters), _range(parameters, ("member_start", "member_stop"))
        kinds = ("duplicates", "leaks")[: len(self.stores)]
        check_choice("kind", kind := parameters.get("kind", "duplicates"), kinds)
        self._check_version(parameters)
        return _so_far(
            self._cleaning, lambda found: found.shown(kind, numbers, members, parameters)
        )

    def dropped(self, parameters: QueryParameters) -> Response:
        self._check_version(parameters)
        if (found := self._cleaning.result()) is None:
            raise UsageError("The pictures are still being compared. Reload the page.")
        return Response(found.listed(parameters), media_type="application/json")

    def _check_version(self, parameters: QueryParameters) -> None:
        if parameters.get("version", self.version) != self.version:
            raise UsageError("These choices were made for another dataset. Reload the page.")

    def _chosen(self, parameters: QueryParameters) -> Store:
        if "other" in parameters and len(self.stores) == 1:
            raise UsageError("There is no other dataset. Start the viewer with --against.")
        return self.stores["other" in parameters]


def _so_far(scan: BackgroundScan[Result], shown: Callable[[Result], Json]) -> Json:
    if (found := scan.result()) is None:
        return {"done": False, "scanned": scan.scanned}
    return {"done": True, **shown(found)}


def _position(store: Store, text: str) -> int:
    position = parse_int("position", text)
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
