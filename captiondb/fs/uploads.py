"""Sending to a server: for as long as the link needs, and no longer than someone waits."""

import asyncio
import os
import time
from pathlib import Path
from typing import Any

from captiondb.fs import clients, urls
from captiondb.fs.clients import GCS, PART_BYTES, PARTS_AT_ONCE, S3
from captiondb.runtime.extras import require
from captiondb.runtime.memory import fitting
from captiondb.runtime.threads import Stopped, is_done, pause

_MOST_PARTS = 10_000  # of S3's
_GRACE = 3.0  # seconds to finish once its pool is stopped, so that a quick upload is not wasted


def upload(system: Any, url: str, path: str, source: Path | bytes) -> None:
    """An upload that stalls raises `TimeoutError`. One that is interrupted is cancelled."""
    if not system.async_impl:
        if isinstance(source, bytes):
            system.pipe_file(path, source)
        else:
            system.put_file(os.fspath(source), path)
        return
    progress, protocol = require("fsspec.callbacks", "remote").Callback(), urls.protocol_of(url)
    if isinstance(source, bytes):
        in_flight, sending = len(source), system._pipe_file(path, source)
    else:
        in_flight, options = source.stat().st_size, {}
        if protocol in (*S3, *GCS):  # They tell of each part that arrives.
            part = PART_BYTES * (1 + in_flight // (PART_BYTES * _MOST_PARTS))
            at_once = fitting(PARTS_AT_ONCE, 2 * part)
            options = {"chunksize": part} | ({"max_concurrency": at_once} if protocol in S3 else {})
            in_flight = min(in_flight, part * max(at_once, 2))
        sending = system._put_file(os.fspath(source), path, callback=progress, **options)
    _finish(asyncio.run_coroutine_threadsafe(sending, system.loop), progress, in_flight)


def _finish(future: Any, progress: Any, in_flight: int) -> None:
    longest, sent, since = clients.upload_seconds(in_flight), 0, time.monotonic()
    try:
        while not is_done(future):
            if progress.value != sent:
                sent, since = progress.value, time.monotonic()
            if time.monotonic() - since > longest:
                raise TimeoutError(f"the upload made no progress in {longest:.0f} s")
            try:
                pause(0)
            except Stopped:
                if not is_done(future, _GRACE):
                    raise
        future.result()
    finally:
        future.cancel()
