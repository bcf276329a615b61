"""A page of LMDB's tree that is all zeros, as a failed disk or a torn copy leaves it."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import captiondb
from captiondb import CaptionDBError, LmdbWriter
from captiondb.store.base import each_or_damage
from captiondb.store.read.opening import open_store
from tests.support import ROOT, run_python

IDS = range(0, 600, 2)
PAGE = 4096


def look_up_and_edit(path):
    with suppress(CaptionDBError):
        store = open_store(path)
        for image_id, read in zip(IDS, each_or_damage(store.captions, range(300)), strict=True):
            assert isinstance(read, CaptionDBError) or read == (image_id, [f"caption {image_id}"])
        for image_id in range(-1, 601):
            with suppress(CaptionDBError):
                assert store.position_of(image_id) == (image_id // 2 if image_id in IDS else None)
        del store
    with suppress(CaptionDBError), LmdbWriter(path, "a") as writer:
        for image_id in range(1, 600, 2):
            with suppress(KeyError):
                writer.update(image_id, captions=[])
                raise AssertionError(f"{image_id} was found")


def zero_each_page(path):
    """Prints the pages whose loss ended the process, or gave a wrong value."""
    pixels = np.zeros((1, 1, 3), np.uint8)
    captiondb.pack([(i, pixels, [f"caption {i}"]) for i in IDS], path, workers=0, codec="raw")
    content = path.read_bytes()
    assert open_store(path).headers([0])  # The children need not load the kernels.
    for start in range(2 * PAGE, len(content), PAGE):
        path.unlink()
        path.write_bytes(content[:start] + bytes(PAGE) + content[start + PAGE :])
        if not (child := os.fork()):
            look_up_and_edit(path)
            os._exit(0)
        if status := os.waitpid(child, 0)[1]:
            print(start // PAGE, status)
    print("done")


@pytest.mark.integration
def test_scans_look_ups_and_edits_give_the_right_value_or_an_error(tmp_path):
    result = run_python("-m", "tests.store.read.test_lost_pages", tmp_path / "a.lmdb", cwd=ROOT)
    assert result.stdout == "done\n", result.stderr


if __name__ == "__main__":
    zero_each_page(Path(sys.argv[1]))
