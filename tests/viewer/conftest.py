import shutil
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from urllib.parse import urlsplit

import pytest

import captiondb
from captiondb.sources.demo import draw_dataset
from captiondb.store.base import Store
from captiondb.store.read.cache_quota import CacheSettings
from captiondb.store.read.opening import open_store
from captiondb.viewer.watching import WatchedStore
from tests.viewer import datasets
from tests.viewer.support import chromium, settled


@pytest.fixture(scope="session")
def view_extra():
    for module in ("starlette", "uvicorn"):
        pytest.importorskip(module, reason="the view extra is not installed")


def _opened(source):
    return source if isinstance(source, Store) else open_store(source, cache=CacheSettings())


@contextmanager
def _serving(*sources, joins=None):
    """On a thread, which starts much sooner than the command does."""
    from captiondb.viewer.server import Viewer

    first, *others = (partial(_opened, one) for one in sources)
    viewer = Viewer([WatchedStore(first, joins), *map(WatchedStore, others)], "127.0.0.1", 0)
    thread = threading.Thread(target=viewer.run)
    thread.start()
    try:
        yield viewer.url
    finally:
        viewer.should_exit = True
        thread.join()


@pytest.fixture
def serve(view_extra):
    """Takes a path or a store, and perhaps a second for leaks, and gives the URL of a viewer."""
    with ExitStack() as stack:
        yield lambda *sources, joins=None: stack.enter_context(_serving(*sources, joins=joins))


@pytest.fixture(scope="session")
def demo_file(tmp_path_factory):
    """130 demo records: two pages and a bit. Do not change it."""
    folder = tmp_path_factory.mktemp("demo")
    draw_dataset(folder / "coco", {"train": 130})
    captiondb.pack(folder / "coco", folder / "train.lmdb", split="train")
    return folder / "train.lmdb"


@pytest.fixture(scope="session")
def awkward_file(tmp_path_factory):
    return datasets.awkward_file(tmp_path_factory.mktemp("awkward") / "awkward.lmdb")


@pytest.fixture(scope="module")
def demo(view_extra, demo_file):
    with _serving(demo_file) as url:
        yield url


@pytest.fixture(scope="module")
def awkward(view_extra, awkward_file):
    with _serving(awkward_file) as url:
        yield url


@pytest.fixture(scope="module")
def browser():
    pytest.importorskip("playwright", reason="Playwright is not installed")
    if not shutil.which("chromium"):
        pytest.skip("there is no chromium on PATH")
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Opens a URL. A console error fails the test, as does a request to another origin.

    A test that expects errors takes them out of `visit.errors`.
    """
    origins, errors = set(), []

    def on_request(request):
        if not request.url.startswith("data:") and urlsplit(request.url).netloc not in origins:
            errors.append(f"a request left for {request.url}")

    def visit(url, wait=True):
        origins.add(urlsplit(url).netloc)
        page.goto(url)
        return settled(page) if wait else page

    with browser.new_context() as context:
        context.on("request", on_request)
        context.on("console", lambda entry: entry.type == "error" and errors.append(entry.text))
        context.on("weberror", lambda error: errors.append(error.error))
        page = context.new_page()
        visit.errors = errors
        yield visit
    assert not errors
