"""`captiondb view`."""

import gc
import os
import signal
import threading
from typing import Annotated

from typer import Option

from captiondb.cli.flags import File
from captiondb.cli.output import AsJson, show
from captiondb.runtime.extras import require

_GRACE = 1.0  # seconds


def view(
    file: File,
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8765,
    host: Annotated[
        str, Option(help="The address to listen on. The viewer has no password.")
    ] = "127.0.0.1",
    as_json: AsJson = False,
) -> None:
    """Browse a dataset on a local page, until Ctrl-C."""
    for module in ("starlette", "uvicorn"):
        require(module, "view")
    from captiondb.store.read.cache_quota import CacheSettings
    from captiondb.store.read.opening import open_store

    store = open_store(file, cache=CacheSettings())
    from captiondb.viewer.server import Viewer  # It may compile, so a bad file is told first.

    viewer = Viewer(store, host, port)
    gc.freeze()  # Or a search's many small lists have every loaded module walked again.
    for number in (signal.SIGINT, signal.SIGTERM):  # A server's ordinary end, and no failure.
        signal.signal(number, viewer.handle_exit)
    show(as_json, {"url": viewer.url}, f"{store.name} is at {viewer.url} (Ctrl-C to stop)")
    viewer.run()
    # Python's exit waits for threads, and one may be stuck on a slow disk or server.
    watchdog = threading.Timer(_GRACE, os._exit, [0])
    watchdog.daemon = True
    watchdog.start()
