import pytest
from PIL import Image

import captiondb
from tests.support import image_bytes, picture

AWKWARD_IDS = [
    *("../../outside", "/tmp/absolute", "a/b", "a\\b", "a_b", "a-b", "cat", "CAT", "cat.jpg"),
    *("cat.png", "photo.v2.jpg", ".", "..", "", " ", "007", "7", "x" * 5000, "x" * 5000 + "y"),
    *("caf\u00e9", "cafe\u0301", "\u732b", "nul\0", "line\nbreak", "test-1", "val_2", "metadata"),
]
CAPTIONS = [
    ["a cat", "a cat"],
    [],
    ['two\r\nlines, "quoted"\n', "  spaces  ", ""],
    ["\u4e00\u53ea\u732b \U0001f408", "NA", "null", "line\u2028separator"],
    [f"caption {number}" for number in range(7)],
]
EXTRAS = [
    {"url": "a.example/1", "score": 0.5, "mixed": 1, "split": "train", "seen": "2020-01-01"},
    {"url": None, "score": 0.25, "mixed": "one", "split": "val", "seen": "never", "tags": ["a"]},
    {"url": "", "score": 1.0, "text": "other", "image_id": 9, "file_name": "b.jpg", "image": 1},
    {"url": "u", "score": 2.0, "id": 3, "width": 1, "extra": {"a": 1}, "mask_file_name": "m.png"},
    {"url": "v", "score": 3.0, "caption": "x", "captions": [{"id": 1, "caption": "y"}] * 7},
]


def images():
    pixels = picture(24, 40)
    yield image_bytes(Image.fromarray(pixels).convert("P"), "PNG")  # Other PNGs get tiles.
    yield from (image_bytes(pixels, name) for name in ("WEBP", "TIFF", "BMP", "GIF", "AVIF"))
    yield from (image_bytes(pixels, name, 6) for name in ("JPEG", "PNG", "WEBP", "TIFF", "AVIF"))
    yield image_bytes(Image.fromarray(pixels).convert("CMYK"))
    yield from (image_bytes(picture(24, 40, seed)) for seed in range(len(AWKWARD_IDS)))


@pytest.fixture(scope="session")
def awkward():
    """`(image_id, file, captions, extra)` that strain an export in every way."""
    return [
        (image_id, image, CAPTIONS[i % 5], EXTRAS[i % 5])
        for i, (image_id, image) in enumerate(zip(AWKWARD_IDS, images(), strict=False))
    ]


@pytest.fixture(scope="session")
def awkward_file(awkward, tmp_path_factory):
    path = tmp_path_factory.mktemp("awkward") / "awkward.lmdb"
    with captiondb.LmdbWriter(path) as writer:
        for record in awkward:
            writer.add(*record)
    return path


@pytest.fixture
def load_dataset(tmp_path, monkeypatch):
    """Hugging Face's, on local files only."""
    for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "1")
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return lambda *names, **options: datasets.load_dataset(
        *names, cache_dir=str(tmp_path / "cache"), **options
    )
