"""What tells a stopped pack whether it may go on."""

from collections import deque
from collections.abc import Mapping

import numpy as np
import pytest

from captiondb import CaptionDBError, pack
from captiondb.packing.checkpoint import stamp_of
from captiondb.sources.base import Item
from tests.sources.support import A, B, write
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


class Ordered(Mapping):
    """Its `repr` has its name and its address."""

    def __init__(self, **fields):
        self.fields = fields

    def __getitem__(self, name):
        return self.fields[name]

    def __iter__(self):
        return iter(self.fields)

    def __len__(self):
        return len(self.fields)


def test_a_stamp_goes_by_values_and_not_by_their_classes():
    class Renamed(Ordered):
        pass

    plain = stamp_of(Item(1, A, ["a"], {"n": 2}))
    assert stamp_of(Item(np.int64(1), A, ("a",), Ordered(n=2))) == plain
    assert stamp_of(Item(1, A, deque("a"), Renamed(n=np.int8(2)))) == plain
    assert stamp_of(Item(1, A, ["a"], Ordered(n=2.0))) != plain


def test_a_stamp_changes_with_the_middle_of_a_long_array():
    values = np.zeros(5000)
    before = stamp_of(Item(1, A, [], {"values": values}))
    values[2500] = 1
    assert stamp_of(Item(1, A, [], {"values": values})) != before


def test_captions_that_can_be_read_only_once_never_pass_for_the_same():
    item = Item(1, A, iter(["a"]))
    assert stamp_of(item) != stamp_of(item)
    assert list(item.captions) == ["a"]
