"""Part of an export never passes for a dataset."""

import pytest

from tests.sources.support import A, refusal, tar_bytes, write


@pytest.mark.parametrize("name", ["", "a/b/*.tar"])
def test_an_unfinished_export_is_refused_at_any_depth(tmp_path, name):
    write(tmp_path, {"a/b/0.tar": tar_bytes({"a.jpg": A}), "a/b/.0.captiondb-unfinished": ""})
    assert refusal(tmp_path / name).startswith(f"{tmp_path}/a/b holds an export that has not fin")
