"""Stores for the tests of statistics and duplicates."""

import pickle

import captiondb
from captiondb.store.read.opening import open_store
from tests.store.read.test_damage import flip_byte_in
from tests.store.read.test_virtex import write_lmdb
from tests.support import image_bytes, pillow_image, pillow_pixels


def packed(path, records, **settings):
    """From `(image_id, image, captions)`, or from a dict of images by id."""
    if isinstance(records, dict):
        records = [(image_id, image, ["a picture"]) for image_id, image in records.items()]
    assert captiondb.pack(records, path, **settings).count == len(records)
    return open_store(path)


def virtex(path, records):
    values = [pickle.dumps((key, pillow_pixels(image), texts)) for key, image, texts in records]
    return open_store(write_lmdb(path, values))


def damaged(path, records, *contents):
    """Packed as they are, with a bit changed in each of these images or captions."""
    packed(path, records, codec="copy")
    for content in contents:
        flip_byte_in(path, content)
    return open_store(path)


def halved(image):
    whole = pillow_image(image)
    return image_bytes(whole.resize((whole.width // 2, whole.height // 2)), quality=60)


_DETAIL = "has the most detail"
# By its kind: what makes a copy of a picture, its number of captions beside an original's five,
# and the reasons for which the original may be kept.
COPIES = {
    "poor": (lambda whole: image_bytes(whole, quality=15), 6, {_DETAIL}),
    "poor PNG": (
        lambda whole: image_bytes(pillow_image(image_bytes(whole, quality=15)), "PNG"),
        6,
        {_DETAIL},
    ),
    "enlarged": (
        lambda whole: image_bytes(whole.resize((whole.width * 2, whole.height * 2)), quality=95),
        5,
        {_DETAIL, "has as much detail in fewer pixels"},
    ),
    "a pixel wider": (
        lambda whole: image_bytes(whole.resize((whole.width + 1, whole.height)), quality=95),
        1,
        {"has the most captions"},
    ),
    "reduced": (lambda whole: image_bytes(whole.reduce(2), quality=95), 6, {_DETAIL}),
}
