"""Datasets with all that could trouble a page."""

import io
import pickle
import threading

import numpy as np
from PIL import Image

import captiondb
from captiondb.store.base import Store, raw_header
from tests.store.read.test_damage import flip_byte_in
from tests.store.read.test_virtex import write_lmdb
from tests.support import image_bytes, picture

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script> & <b>bold</b>'
CHINESE = "一只棕色的小狗在草地上追着红色的皮球奔跑"
ARABIC = "كلبٌ بنيّ صغير يركض خلف الكرة الحمراء، في الحديقة!"

# Positions in `awkward_file`.
BROKEN_IMAGE, BROKEN_CAPTIONS, BROKEN_EXTRA = 7, 9, 11
COPIES = [[2, 12, 13], [3, 14]]


def _photo(seed, height=120, width=160):
    return image_bytes(picture(height, width, seed), quality=92)


def _halved(data):
    return image_bytes(Image.open(io.BytesIO(data)).reduce(2), quality=75)


AWKWARD = [
    ("a/b/../c?d=e#f", _photo(0), [MARKUP], {"<i>key</i>": "<u>value</u>", "big": 2**63 - 1}),
    (MARKUP, _photo(1, 160, 120), ["An id that is markup"], {"score": float("nan")}),
    ("狗", _photo(2, 240, 320), [CHINESE, "A dog"], {"captions": [{"lang": "zh"}, {}]}),
    ("كلب", _photo(3), [ARABIC], {}),
    ("lone \udce9", _photo(4, 100, 300), ["Half a pair: \ud83d, and $5 or $6"], {}),
    ("x" * 900, _photo(5), ["unbroken" * 200, "", "two\nlines"], {"url": "y" * 500}),
    ("bare", _photo(6, 300, 60), [], {}),
    ("broken image", _photo(7), ["Its picture is damaged"], {}),
    ("dot", image_bytes(picture(1, 1, 8), "PNG"), ["Un café très serré"], {}),
    ("broken captions", _photo(9), ["These very words are damaged"], {}),
    ("sound", _photo(10), ["A dog"], {}),
    ("broken extra", _photo(11), ["Its fields are damaged"], {"note": "a field to damage"}),
    ("same", _photo(2, 240, 320), ["A dog"], {}),
    ("half", _halved(_photo(2, 240, 320)), ["Half the size"], {}),
    ("again", _photo(3), [ARABIC], {}),
]


def awkward_file(path):
    captiondb.pack(AWKWARD, path, codec="copy")
    for content in (AWKWARD[BROKEN_IMAGE][1], b"These very words", b"a field to damage"):
        flip_byte_in(path, content)
    return path


def virtex_file(path, records):
    return write_lmdb(path, map(pickle.dumps, records))


class Endless(Store):
    """As a vast remote dataset is. Reads from `held_from` on wait for `gate`, or raise `fault`."""

    name = path = fingerprint = "endless"
    is_remote = True

    def __init__(self, count=500_000_000, held_from=None):
        self.count, self.calls, self.fault = count, 0, None
        self.gate, self._held_from = threading.Event(), count if held_from is None else held_from

    def _header(self, position):
        if position >= self._held_from:
            assert self.gate.wait(60)
        if self.fault:
            raise self.fault
        caption = f"an {('even', 'odd')[position % 2]} record" + " of note" * (position % 500 == 0)
        return raw_header(position, position, [caption], np.zeros((4, 4, 3), np.uint8))

    def headers(self, positions, *, images=True, extras=False):
        self.calls += not images and not extras and len(positions) > 1
        return list(map(self._header, positions))

    def position_of(self, image_id):
        return image_id if isinstance(image_id, int) and 0 <= image_id < self.count else None

    def info(self):
        return {"format": "captiondb", "size": 100 * self.count, "extra_fields": {}}
