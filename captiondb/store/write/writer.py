"""`LmdbWriter`: a dataset written record by record."""

import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from captiondb.errors import BadImage, CaptionDBError, UsageError
from captiondb.fs.path import PathLike
from captiondb.images.encode import encode
from captiondb.images.encoded import Encoded
from captiondb.images.settings import ImageSettings
from captiondb.runtime.arguments import check_choice
from captiondb.runtime.log import logger
from captiondb.store.base import ImageId, UnknownId
from captiondb.store.write.editor import Editor
from captiondb.store.write.entry import (
    make_entry,
    plain_captions,
    plain_extra,
    plain_id,
    with_notes,
)
from captiondb.store.write.inplace import InPlace
from captiondb.store.write.outputs import open_file


class LmdbWriter:
    """Writes a dataset record by record.

    Mode `"x"` creates a file, and `"w"` may also replace a dataset, but never another file. The
    file appears, whole, on `close()` or at the end of a `with` block. `metadata` is any JSON that
    describes the whole. For a URL, the file is built on a local disk and then uploaded.

    Mode `"a"` edits a file in place, which no reader may have open. New images are stored with the
    settings that it was packed with. Changes take effect together, at `flush()` or `close()`.

    If the block raises, or the process dies, whatever has not taken effect is dropped. A call that
    is refused changes nothing.
    """

    def __init__(
        self,
        path: PathLike,
        mode: str = "x",
        *,
        metadata: Mapping[str, Any] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        check_choice("mode", mode, ("x", "w", "a"))
        self._editor: Editor
        if mode != "a":
            settings = asdict(ImageSettings())
            self._editor = open_file(
                path, storage_options, replace=mode == "w", settings=settings, metadata=metadata
            )
        else:
            self._editor = InPlace(path, metadata)
        self._settings = ImageSettings(**self._editor.header.settings)
        self._lock, self._warned = threading.Lock(), False
        self._abandon = weakref.finalize(self, _abandon, self._editor)

    def add(
        self,
        image_id: ImageId,
        image: Any,
        captions: Iterable[str],
        extra: Mapping[str, Any] | None = None,
    ) -> None:
        entry = make_entry(image_id, self._encode(image_id, image), captions, extra)
        with self._lock:
            self._editor.append(entry)

    def update(
        self,
        image_id: ImageId,
        image: Any = None,
        captions: Iterable[str] | None = None,
        extra: Mapping[str, Any] | None = None,
        *,
        fields: Mapping[str, Any] | None = None,
    ) -> None:
        """Replace the parts that are given. New captions drop the old ones' `extra["captions"]`.

        `fields` sets some extra fields and keeps the others. `extra` replaces them all.
        """
        if extra is not None and fields is not None:
            raise UsageError("Give update extra, to replace all fields, or fields, but not both.")
        encoded = None if image is None else self._encode(image_id, image)
        texts = None if captions is None else plain_captions(captions)
        whole = None if extra is None else plain_extra(extra)
        some = plain_extra(fields, "fields")
        with self._lock:
            if texts is not None and encoded is None and whole is None and not some:
                if (position := self._editor.position_of(plain_id(image_id))) is None:
                    raise UnknownId(self._editor.name, plain_id(image_id))
                self._editor.set_captions(position, texts)
                return
            old = self._editor.find(plain_id(image_id))
            texts = old.captions if texts is None else texts
            noteless = with_notes(old.extra, []) if texts != old.captions else None
            kept = old.extra if noteless is None else noteless
            if whole is None:
                whole = kept | some if some else noteless
            elif whole:  # An empty one can only be meant to erase.
                self._warn_of_erased(old.image_id, kept.keys() - whole)
            self._editor.update(old, texts, whole, encoded)

    def _warn_of_erased(self, image_id: ImageId, names: set[str]) -> None:
        if names and not self._warned:
            self._warned = True
            logger.warning(
                "{}: update(extra=...) replaces all of a record's fields, so image_id {!r} loses "
                "{}. update(fields=...) keeps the others.",
                *(self._editor.name, image_id, ", ".join(map(repr, sorted(names)))),
            )

    def remove(self, image_id: ImageId) -> None:
        """The last record moves into the gap."""
        with self._lock:
            self._editor.remove(self._editor.find(plain_id(image_id)))

    def flush(self) -> None:
        """Make an edit's changes so far permanent. A new file still appears only on `close()`."""
        with self._lock:
            self._editor.commit()

    def close(self) -> None:
        with self._lock:
            if self._abandon.detach():
                self._editor.finish()

    def _encode(self, image_id: ImageId, image: Any) -> Encoded:
        try:
            return encode(image, self._settings)
        except BadImage as error:
            source = f" ({image})" if isinstance(image, str | os.PathLike) else ""
            raise CaptionDBError(
                f"{self._editor.name}: image {image_id!r}{source} cannot be stored: {error}. "
                "Replace it or leave it out."
            ) from None

    def __enter__(self) -> "LmdbWriter":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.close()
        elif self._abandon.detach():
            self._editor.discard()


def _abandon(editor: Editor) -> None:
    if not (editor.closed or editor.is_inherited):
        editor.discard()
        logger.warning("{}: changes are dropped, as its LmdbWriter was never closed.", editor.name)
