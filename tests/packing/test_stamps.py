"""What tells a stopped pack whether it may go on."""

import numpy as np
import pytest

from captiondb import CaptionDBError, pack
from captiondb.packing.progress import stamp_of
from captiondb.sources.base import Item
from tests.sources.support import A, B, write
from tests.support import run_python


def test_a_stamp_is_the_same_in_every_process():
    program = (
        "from captiondb.packing.progress import Item, stamp_of\n"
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
