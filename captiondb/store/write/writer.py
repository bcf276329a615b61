"""`LmdbWriter`: a dataset written record by record."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from captiondb.errors import BadImage, CaptionDBError, UsageError
from captiondb.fs.path import PathLike
from captiondb.images.encode import TURNED, encode_with_fields
from captiondb.images.encoded import Encoded
from captiondb.images.settings import ImageSettings
from captiondb.runtime.arguments import check_choice
from captiondb.store import caption_fields
from captiondb.store.base import ImageId, UnknownId
from captiondb.store.write.builder import FileSink
from captiondb.store.write.editor import Editor
from captiondb.store.write.entry import (
    make_entry,
    plain_captions,
    plain_extra,
    plain_id,
    with_conversations,
)
from captiondb.store.write.inplace import InPlace
from captiondb.store.write.outputs import Writer


class LmdbWriter(Writer):
    """Write a dataset record by record, or edit one in place.

    A new file appears, whole, on `close()` or at the end of a `with` block. An edit's changes take
    effect together, at `flush()` or `close()`. If the block raises, or the process dies, whatever
    has not taken effect is dropped. A call that is refused changes nothing.

    Args:
        path: A file on a disk, or a URL for a new one, which is built locally and then uploaded.
        mode: `"x"` creates a file. `"w"` may also replace a dataset, but never another file. `"a"`
            edits a file that no reader has open, and stores images with its own settings.
        metadata: Any JSON that describes the whole dataset. In mode `"a"` it replaces the file's.
        storage_options: Options for fsspec, such as credentials.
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
            self._editor = FileSink(
                path,
                storage_options,
                replace=mode == "w",
                settings=asdict(ImageSettings()),
                metadata=metadata,
            )
        else:
            self._editor = InPlace(path, metadata)
        self._settings = ImageSettings(**self._editor.header.settings)
        super().__init__(self._editor)

    def add(
        self,
        image_id: ImageId,
        image: Any,
        captions: Iterable[str] | None = None,
        extra: Mapping[str, Any] | None = None,
        *,
        conversations: Sequence[Any] = (),
    ) -> None:
        """Add a record after the last one.

        Args:
            image_id: An int or a str that no other record has. All ids are of one type.
            image: A path, an image file's bytes, a PIL image, or a uint8 array or tensor.
            captions: The record's captions. A lone string is one caption.
            extra: Other fields, as JSON.
            conversations: Lists of messages about the picture, as transformers writes them. Their
                answers become the captions, so give no others.
        """
        captions, extra = with_conversations(captions, extra, conversations)
        encoded, of_image = self._encode(image_id, image)
        entry = make_entry(image_id, encoded, captions, extra, of_image)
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
        remove: str | Iterable[str] = (),
    ) -> None:
        """Change what is named, and keep the rest of the record.

        Args:
            image_id: The record to change.
            image: A new picture, in any form that `add` takes.
            captions: New captions. They drop the conversations, and the old `extra["captions"]`.
            extra: Extra fields to set. The record keeps its others.
            fields: The same as `extra`.
            remove: The names of extra fields to take out. The record need not have them.
        """
        encoded, of_image = (None, {}) if image is None else self._encode(image_id, image)
        texts = None if captions is None else plain_captions(captions)
        given = plain_extra(extra) | plain_extra(fields, "fields")
        removed = {remove} if isinstance(remove, str) else set(remove)
        if both := sorted(removed & given.keys()):
            raise UsageError(f"update cannot both set and remove the field {both[0]!r}.")
        if encoded is not None:
            given, removed = given | of_image, removed | {TURNED}
        with self._lock:
            if texts is not None and encoded is None and not given and not removed:
                if (position := self._editor.position_of(plain_id(image_id))) is None:
                    raise UnknownId(self._editor.name, plain_id(image_id))
                self._editor.set_captions(position, texts)
                return
            old = self._editor.find(plain_id(image_id))
            texts = old.captions if texts is None else texts
            changed = caption_fields.without(old.extra) if texts != old.captions else None
            if given or removed:
                before = old.extra if changed is None else changed
                changed = {name: before[name] for name in before if name not in removed} | given
            self._editor.update(old, texts, changed, encoded)

    def remove(self, image_id: ImageId) -> None:
        """Remove a record. The last record moves into the gap.

        Args:
            image_id: The record to remove.
        """
        with self._lock:
            self._editor.remove(self._editor.find(plain_id(image_id)))

    def flush(self) -> None:
        """Make an edit's changes so far permanent. A new file still appears only on `close()`."""
        with self._lock:
            self._editor.commit()

    def _encode(self, image_id: ImageId, image: Any) -> tuple[Encoded, dict[str, int]]:
        try:
            return encode_with_fields(image, self._settings)
        except BadImage as error:
            source = f" ({image})" if isinstance(image, str | os.PathLike) else ""
            raise CaptionDBError(
                f"{self._editor.name}: image {image_id!r}{source} cannot be stored: {error}. "
                "Replace it or leave it out."
            ) from None
