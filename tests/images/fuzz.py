"""Feeds mutated input to the parsers that could crash the process or misread in silence.

    python -m tests.images.fuzz TARGET ROUNDS [FIRST_SEED]

Run it with `NUMBA_BOUNDSCHECK=1`, so that a stray access in a kernel raises `IndexError`. Each
round depends on its seed alone. The tally is printed as JSON; the status is 1 if any round failed,
and each such seed is named.
"""

import faulthandler
import io
import json
import pickle
import random
import shutil
import subprocess
import sys
import traceback
import warnings
from collections import Counter
from functools import cache

import cv2
import numpy as np
from PIL import Image

from captiondb.errors import BadImage
from captiondb.images import lossless
from captiondb.images.decode import decode, decode_stored
from captiondb.images.encode import as_file, encode
from captiondb.images.encoded import TILED_PNG, Blobs, Encoded, ImageFormat
from captiondb.images.settings import ImageSettings
from captiondb.store import pickles
from captiondb.store.base import DamagedRecord
from captiondb.store.read.unpickling import load_many
from captiondb.store.read.virtex import VirtexStore
from tests.images.support import rendered
from tests.support import DATA, image_bytes, picture

SETTINGS = ImageSettings(max_pixels=2_000_000)
EDGES = (0, 1, 2, 3, 4, 0x0F, 0x10, 0x11, 0x22, 0x3F, 0x7F, 0x80, 0xD0, 0xD9, 0xDA, 0xFE, 0xFF)


def mutate(rng, data, start=0, end=None):
    """One to four changes, which begin between `start` and `end`."""
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 1, 2, 4))):
        if len(data) <= start:
            break
        at = rng.randrange(start, min(end or len(data), len(data)))
        length = rng.choice((1, 2, 4, 9, 40))
        match rng.randrange(12):
            case 0 | 1 | 2:
                data[at] ^= 1 << rng.randrange(8)
            case 3 | 4 | 5:
                data[at] = rng.choice(EDGES)
            case 6:
                data[at : at + length] = rng.randbytes(length)
            case 7:
                data[at : at + length] = bytes([rng.choice(EDGES)]) * length
            case 8:
                del data[at : at + length]
            case 9:
                data[at:at] = rng.choice((rng.randbytes(length), bytes([255, rng.randrange(256)])))
            case 10:
                other = rng.randrange(len(data))
                data[at:at] = data[other : other + 8 * length]
            case 11:
                del data[at:]
    return bytes(data)


def overwrite(rng, data, start):
    data = bytearray(data)
    for _ in range(rng.choice((1, 3, 30))):
        data[rng.randrange(start, len(data))] = rng.choice((*EDGES, rng.randrange(256)))
    return bytes(data)


@cache
def jpegs():
    options = [{}, {"optimize": True}, {"quality": 100}, {"restart_marker_blocks": 2}]
    options += [{"restart_marker_rows": 1, "optimize": True}, {"progressive": True}]
    options += [{"progressive": True, "restart_marker_blocks": 3}]
    files = [
        image_bytes(picture(*size), subsampling=sampling, **option)
        for size in ((1, 1), (10, 13), (50, 121), (90, 70))
        for sampling in (0, 1, 2)
        for option in options
    ]
    files += [image_bytes(picture(40, 90)[..., 0], **option) for option in options]
    files += [image_bytes(Image.fromarray(picture()).convert("CMYK"))]
    for sampling in (cv2.IMWRITE_JPEG_SAMPLING_FACTOR_411, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_440):
        flags = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, sampling]
        files.append(cv2.imencode(".jpg", picture(40, 150), flags)[1].tobytes())
    for more in ("", "-progressive", "-restart 2B") if shutil.which("jpegtran") else ():
        command = ["jpegtran", "-arithmetic", *more.split()]
        files += [subprocess.check_output(command, input=file) for file in files[21:63:8]]
    real = [path.read_bytes() for path in sorted(DATA.glob("images/jpeg/*"))]
    return files + [data for data in real if data.startswith(b"\xff\xd8") and len(data) < 30_000]


@cache
def tiled_jpegs():
    return [image for image in (encode(data, SETTINGS) for data in jpegs()) if image.format.tiles]


@cache
def other_files():
    rgb = Image.fromarray(picture(20, 30))
    modes = [rgb, rgb.convert("RGBA"), rgb.convert("P"), rgb.convert("L")]
    kinds = [(name, {}) for name in ("PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF")]
    kinds += [("WEBP", {"lossless": True}), ("TIFF", {"compression": "tiff_lzw"})]
    turned = [image_bytes(image, name, 6, **options) for image in modes for name, options in kinds]
    return turned + [image_bytes(image, name) for image in modes for name in ("PNG", "WEBP")]


def reference_pixels(data):
    try:
        return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
    except Exception:  # Pillow gives up on some headers that libjpeg reads.
        flags = cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION
        return cv2.imdecode(np.frombuffer(data, np.uint8), flags)[..., ::-1]


def random_box(rng, height, width):
    top, left = rng.randrange(height), rng.randrange(width)
    return top, rng.randint(top + 1, height), left, rng.randint(left + 1, width)


def stored_format(format):
    return ImageFormat(format.codec, *format.stored_size, format.original_size, 1, format.tiles)


def fuzz_jpeg(rng):
    """A JPEG is refused, or its whole picture and its tiles are what Pillow decodes."""
    data = rng.choice(jpegs())
    scan = rng.choice((data.rindex, data.index))(b"\xff\xda")
    span = rng.choice(((2, scan + 14), (scan, None), (len(data) - 8, None)))
    data = mutate(rng, data, *span)
    try:
        image = encode(data, SETTINGS)
    except BadImage:
        return "refused"
    expected = reference_pixels(data)
    assert np.array_equal(decode_stored(image), expected), "the whole picture differs"
    if image.format.tiles:
        top, bottom, left, right = random_box(rng, *expected.shape[:2])
        crop = rendered(
            image._replace(format=stored_format(image.format)), top, bottom, left, right
        )
        assert np.array_equal(crop, expected[top:bottom, left:right]), "a crop differs"
    return "accepted"


def fuzz_tiles(rng):
    """Any index, tables and stream give pixels or `BadImage`, and no stray access."""
    image = rng.choice(tiled_jpegs())
    file, index = bytes(image.file), image.data[len(image.file) :]
    match rng.randrange(7):
        case 0:
            file = mutate(rng, file, file.rindex(b"\xff\xda"))
        case 1:
            index = mutate(rng, index)
        case 2:  # the entries
            index = mutate(rng, index, index.rindex(b"\xff\xda"))
        case 3:  # the Huffman tables
            index = mutate(rng, index, index.index(b"\xff\xc4"), index.rindex(b"\xff\xda"))
        case 4:  # Both at once, with every length kept, get furthest into the decoder.
            file = overwrite(rng, file, file.rindex(b"\xff\xda"))
            index = overwrite(rng, index, 72)
        case _:  # the leading numbers, one or more
            numbers = np.frombuffer(index, "<u4", 18).astype(np.int64)
            for at in rng.sample(range(18), rng.choice((1, 1, 2, 3))):
                near = numbers[at] + rng.randint(-17, 17)
                numbers[at] = rng.choice((near, near, rng.choice(EDGES), 65535, len(file), -1))
            index = numbers.astype("<u4").tobytes() + index[72:]
    length = rng.choice([len(index)] * 9 + [rng.randint(-1, len(file) + len(index) + 1)])
    box = random_box(rng, image.format.height, image.format.width)
    if rng.random() < 0.05:
        box = [side + rng.randint(0, 99) for side in box[::2] for side in (side, side + 100)]
    image = Encoded(image.format._replace(tiles=length), file + index)
    try:
        if rng.random() < 0.5:
            decode_stored(image, rng.choice((1, 2, 4, 8)))
        else:
            rendered(image, *box, (rng.randint(1, 40), rng.randint(1, 40)))
    except BadImage:
        return "refused"
    return "accepted"


@cache
def tiled_pngs():
    sizes = (1, 1), (33, 31), (96, 97), (100, 200), (200, 40)
    return [
        Encoded(ImageFormat(TILED_PNG, *size, size), lossless.tiled(picture(*size)))
        for size in sizes
    ]


def fuzz_lossless(rng):
    """Any tiles, of any size, give pixels or `BadImage`, and no stray access."""
    format, data = rng.choice(tiled_pngs())
    data = mutate(rng, data, 0, rng.choice((40, None)))
    if rng.random() < 0.2:
        size = [max(side + rng.choice((-96, -32, -1, 0, 1, 32, 96)), 1) for side in format[1:3]]
        format = format._replace(height=size[0], width=size[1])
    box = random_box(rng, format.height, format.width)
    try:
        if rng.random() < 0.5:
            assert decode(
                as_file(Encoded(format, data)) if rng.random() < 0.1 else Encoded(format, data)
            ).shape == (*format[1:3], 3)
        else:
            rendered(Encoded(format, data), *box, (rng.randint(1, 40), rng.randint(1, 40)))
    except BadImage:
        return "refused"
    return "accepted"


def fuzz_formats(rng):
    """A file of another format is refused, or reads back at the size noted."""
    data = mutate(rng, rng.choice(other_files()), 0, rng.choice((200, None)))
    try:
        image = encode(data, SETTINGS)
    except BadImage:
        return "refused"
    pixels = decode(image)
    assert (pixels.shape, pixels.dtype) == ((image.format.height, image.format.width, 3), np.uint8)
    return "accepted"


def fuzz_record(rng):
    """A record's pickle is refused, or has fields of the right kinds."""
    format = ImageFormat("jpeg", 480, 640, (960, 1280), 6, 900)
    data = pickles.dump(rng.choice((17, "a/b.jpg")), ["a cat", "un café"], format, 2**63, 5)
    data = mutate(rng, data)
    quick = load_many(Blobs.of([data]))
    if quick is not None:  # Kernels trust these numbers.
        assert min(*quick.heights, *quick.widths, *quick.orientations) >= 1, "a size is 0"
        assert quick.orientations[0] <= 8, "the orientation is none of the eight"
    try:
        image_id, captions, format, digest, _ = pickles.load(data)
    except ValueError:
        return "refused"
    assert type(image_id) in (int, str) and type(digest) is int, "the id or digest is wrong"
    assert all(type(caption) is str for caption in captions), "a caption is not text"
    assert type(format.codec) is str and type(format.orientation) is int, "the form is wrong"
    assert [type(side) for side in format.original_size] == [int, int], "the size is not a size"
    return "accepted"


class OneValue(VirtexStore):
    def __init__(self, value):
        self.name, self.value = "fuzz.lmdb", value

    def _value(self, position):
        return self.value


def fuzz_virtex(rng):
    """A VirTex pickle is refused, or gives an id, RGB pixels and captions."""
    pixels = picture(2, 3)
    pixels = rng.choice((pixels, np.asfortranarray(pixels), pixels.transpose(1, 0, 2)))
    item = rng.choice((17, np.int64(17), "a")), pixels, ["a cat", np.str_("a dog")]
    store = OneValue(mutate(rng, pickle.dumps(item, rng.randint(2, 5))))
    try:
        header = store.header(0)
    except DamagedRecord:
        return "refused"
    assert type(header.image_id) in (int, str), "the id is neither an int nor a str"
    assert all(type(caption) is str for caption in header.captions)
    assert decode(store.image(header)).shape == (header.format.height, header.format.width, 3)
    return "accepted"


def main(target, rounds, first_seed=0):
    faulthandler.enable()
    warnings.simplefilter("ignore")
    tally = Counter()
    for seed in range(int(first_seed), int(first_seed) + int(rounds)):
        try:
            tally[globals()[f"fuzz_{target}"](random.Random(seed))] += 1
        except Exception:
            tally["failed"] += 1
            print(f"seed {seed}: {traceback.format_exc(-1)}", file=sys.stderr)
    print(json.dumps(tally))
    return int("failed" in tally)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
