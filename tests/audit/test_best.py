"""Of the copies of a real photograph, the original is kept."""

import json

import numpy as np
import pytest
from PIL import Image

from captiondb.audit.duplicates import find_duplicates
from captiondb.cli import app
from tests.audit.datasets import COPIES, packed
from tests.support import image_bytes, pillow_image


@pytest.fixture(scope="module")
def originals(data):
    folders = "coco/val2017", "flickr30k/flickr30k_images", "llava/images"
    paths = [path for name in folders for path in sorted((data / name).rglob("*.jpg"))[:3]]
    return [path.read_bytes() for path in paths]


@pytest.mark.parametrize("kind", COPIES)
def test_the_original_is_kept(originals, kind, tmp_path):
    make, captions, reasons = COPIES[kind]
    records = []
    for number, original in enumerate(originals):
        records.append((f"copy {number}", make(pillow_image(original)), ["a"] * captions))
        records.append((f"original {number}", original, ["a"] * 5))
    found = find_duplicates(packed(tmp_path / "a.lmdb", records))
    assert len(found.groups) >= len(originals) - 2  # A quality of 15 can spoil the colours.
    assert {member.image_id.split()[0] for member, _ in found.kept} == {"original"}
    assert {reason for _, reason in found.kept} <= reasons


def test_the_command_keeps_the_original_among_all_its_copies(originals, tmp_path, monkeypatch):
    whole = pillow_image(originals[0])
    records = [(kind, make(whole), ["a"] * count) for kind, (make, count, _) in COPIES.items()]
    packed(tmp_path / "a.lmdb", [*records, ("original", originals[0], ["a"] * 5)])
    monkeypatch.chdir(tmp_path)
    app(["duplicates", "a.lmdb", "-o", "drop.json"], standalone_mode=False)
    assert json.loads((tmp_path / "drop.json").read_text()) == list(COPIES)


def test_of_pictures_too_smooth_to_judge_the_larger_is_kept(tmp_path):
    coarse = Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 4, 3), np.uint8))
    images = {side: image_bytes(coarse.resize((side, side)), "PNG") for side in (200, 400)}
    [(member, reason)] = find_duplicates(packed(tmp_path / "a.lmdb", images)).kept
    assert (member.image_id, reason) == (400, "has the most pixels")
