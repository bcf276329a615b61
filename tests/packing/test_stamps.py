"""What tells a stopped pack whether it may go on."""

import os

import numpy as np
import pytest

from captiondb import CaptionDBError, pack
from captiondb.packing.checkpoint import PackCheckpoint, stamp_of
from captiondb.packing.settings import make_settings
from captiondb.sources.base import Item
from captiondb.sources.detect import open_source
from captiondb.sources.tables.columns import Roles
from captiondb.sources.tables.records import Earlier
from tests.sources.support import A, B, tar_bytes, write
from tests.support import run_python


def test_a_stamp_is_the_same_in_every_process():
    program = (
        "from captiondb.packing.checkpoint import Item, stamp_of\n"
        "print(*(stamp_of(Item(1, image, [])) for image in (None, object(), [{}])))"
    )
    stamps = [stamp_of(Item(1, image, [])) for image in (None, object(), [{}])]
    assert run_python("-c", program).stdout.split() == stamps
    assert stamp_of(Item(1, np.zeros((2, 2), np.uint8), [])) not in stamps


def test_a_pack_starts_afresh_with_other_images(tmp_path, logs):
    files = {f"one/{n}.jpg": A for n in range(4)} | {f"two/{n}.jpg": B for n in range(5)}
    write(
        tmp_path, files | {"a.csv": "image,caption\n" + "".join(f"{n}.jpg,a\n" for n in range(5))}
    )
    arguments = tmp_path / "a.csv", tmp_path / "out"
    with pytest.raises(CaptionDBError, match="missing file"):
        pack(*arguments, images=tmp_path / "one", shard_size=1, strict=True)
    assert pack(*arguments, images=tmp_path / "two", shard_size=1).resumed == 0
    assert any("the settings changed" in message for message in logs)


STOPPED = {
    "a.csv": "image,caption,score\na.jpg,one,1.5\nb.jpg,two,2.5\na.jpg,three,3.5\n,four,1.5\n",
    "a.jsonl": '{"image": "a.jpg", "text": "one", "id": 7}\n{"image": "b.jpg", "text": "two"}\n',
    "a.tar": tar_bytes({"a.jpg": "a", "a.txt": "one", "b.jpg": "b", "b.json": {"caption": "two"}}),
}


@pytest.mark.parametrize(
    ("name", "hashes"),
    [
        ("a.csv", "9b5f57bc2e0c 2d5969d7195f 256ca5c9600f"),
        ("a.jsonl", "9b5f57bc2e0c c74a71030810 47702274184b"),
        ("a.tar", "9b5f57bc2e0c 856502f7aaed 4962656edd22"),
    ],
)
def test_a_pack_that_the_first_release_left_has_the_same_hashes(tmp_path, name, hashes):
    for file in write(tmp_path, STOPPED | {"a.jpg": "a", "b.jpg": "b"}).iterdir():
        os.utime(file, (1, 1))
    settings = make_settings()
    source = open_source(tmp_path / name, settings.source)
    checkpoint = PackCheckpoint(source, settings, None)
    for item in source.items:
        checkpoint.count(stamp_of(item), None)
    note = checkpoint.note()
    found = note["job"]["settings"], note["job"]["source"], note["tally"]["chain"]
    assert " ".join(value[:12] for value in found) == hashes


def test_a_partition_of_a_table_is_marked_as_the_first_release_marked_it():
    assert repr((Earlier(), Roles("image", ("text",)))) == (
        "(Earlier(items=0, kind=None, ids=()), Roles(image='image', captions=('text',), "
        "image_id=None, name=None, split=None, folder=None, id_may_be_per_row=False, "
        "spare_captions=(), embedded=False))"
    )
