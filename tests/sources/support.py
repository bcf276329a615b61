"""Small datasets on disk, and sources read into plain values."""

import io
import json
import os
import tarfile
import zipfile
from functools import cache
from pathlib import Path

import pytest
import xxhash

from captiondb import CaptionDBError
from captiondb.sources.base import Item, Skip, SourceOptions
from captiondb.sources.detect import open_source
from captiondb.sources.limits import with_image_read
from tests.support import image_bytes, picture


@cache
def jpeg(seed):
    return image_bytes(picture(16, 24, seed))


A, B, C = jpeg(1), jpeg(2), jpeg(3)


def hashed(data):
    """The id of a picture that has no other."""
    return xxhash.xxh3_64_intdigest(data) >> 1


def _content(value):
    if isinstance(value, dict | list):
        value = json.dumps(value)
    return value.encode() if isinstance(value, str) else value


def write(root, files):
    """Bytes, text or JSON values, by relative path. Returns `root`."""
    for name, value in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(_content(value))
    return root


def tar_bytes(files, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, value in files.items() if isinstance(files, dict) else files:
            member = tarfile.TarInfo(name)
            member.size = len(_content(value))
            archive.addfile(member, io.BytesIO(_content(value)))
    return buffer.getvalue()


def zip_bytes(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, value in files.items():
            archive.writestr(zipfile.ZipInfo(name), _content(value), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def json_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


class Read:
    """A source, read to its end. `records` is `{id: (the image's bytes or None, captions)}`."""

    def __init__(self, source, opener=open_source, **options):
        self.source = opener(source, SourceOptions(**options))
        everything = [with_image_read(item, SourceOptions(**options)) for item in self.source.items]
        self.format = self.source.spec.format
        self.items = [item for item in everything if isinstance(item, Item)]
        self.skips = [item for item in everything if isinstance(item, Skip)]
        self.captions = {item.image_id: item.captions for item in self.items}
        self.extras = {item.image_id: item.extra for item in self.items}

    @property
    def records(self):
        return {item.image_id: (_bytes(item.image), item.captions) for item in self.items}


def _bytes(image):
    if isinstance(image, os.PathLike):
        return Path(image).read_bytes() if Path(image).exists() else None
    return image


def warned(logs, *words):
    """Whether one message has all the words."""
    return any(all(word in message for word in words) for message in logs)


def refusal(source, **options):
    with pytest.raises(CaptionDBError) as caught:
        Read(source, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)
