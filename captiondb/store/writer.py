"""`LmdbWriter`: a dataset written record by record."""

import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from loguru import logger

from captiondb.arguments import check_choice
from captiondb.errors import BadImage, CaptionDBError
from captiondb.images.encode import encode
from captiondb.images.settings import ImageSettings
from captiondb.store.base import ImageId
from captiondb.store.builder import Builder
from captiondb.store.entry import make_entry
from captiondb.store.opening import PathLike


class LmdbWriter:
    """Writes a dataset, with images stored as `--codec auto` stores them.

    The file appears at `path`, whole, on `close()` or at the end of a `with` block. If the block
    raises, or the process dies, whatever was at `path` stays as it was.

    Mode `"x"` creates a file. Mode `"w"` may also replace a dataset, but never another file.
    `metadata` is any JSON that describes the whole.
    """

    def __init__(
        self, path: PathLike, mode: str = "x", *, metadata: Mapping[str, Any] | None = None
    ) -> None:
        check_choice("mode", mode, ("x", "w"))
        self._settings = ImageSettings()
        self._builder = Builder(
            path, replace=mode == "w", settings=asdict(self._settings), metadata=metadata
        )
        self._lock = threading.Lock()
        self._abandon = weakref.finalize(self, _abandon, self._builder, os.getpid())

    def add(
        self,
        image_id: ImageId,
        image: Any,
        captions: Iterable[str],
        extra: Mapping[str, Any] | None = None,
    ) -> None:
        """Append a record. One that is refused leaves the writer as it was."""
        try:
            encoded = encode(image, self._settings)
        except BadImage as error:
            source = f" ({image})" if isinstance(image, str | os.PathLike) else ""
            raise CaptionDBError(
                f"{self._builder.name}: image {image_id!r}{source} cannot be stored: {error}. "
                "Replace it or leave it out."
            ) from None
        entry = make_entry(image_id, encoded, captions, extra)
        with self._lock:
            self._open_builder().append(entry)

    def flush(self) -> None:
        """Move the records held in memory to disk. A new file still appears only on `close()`."""
        with self._lock:
            self._open_builder().commit()

    def close(self) -> None:
        with self._lock:
            if self._abandon.detach():
                self._open_builder().finish()

    def _open_builder(self) -> Builder:
        if self._builder.closed:
            raise CaptionDBError(
                f"{self._builder.name}: the writer is closed, or a write failed. Make a new one."
            )
        return self._builder

    def __enter__(self) -> "LmdbWriter":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.close()
        elif self._abandon.detach():
            self._builder.discard()


def _abandon(builder: Builder, owner: int) -> None:
    if os.getpid() == owner and not builder.closed:
        builder.discard()
        logger.warning("{} was not written: its LmdbWriter was never closed.", builder.name)
