"""Users' text stays text in a terminal."""

import pytest

import captiondb
from captiondb import CaptionDBError, LmdbReader, LmdbWriter
from captiondb.cli import app
from captiondb.errors import printable
from tests.support import ROOT, make_records, picture, run_cli

TEXT, SHOWN = "a\x1b]0;b\x07\x9b2J\r\u202e", r"a\x1b]0;b\x07\x9b2J\r\u202e"


def test_only_what_a_terminal_would_obey_is_escaped():
    assert printable(f"{TEXT}\n") == SHOWN + r"\n"
    assert printable(plain := "é 猫 👩\u200d🚀 שלום C:\\new\tx") == plain


def test_results_show_names_as_text(tmp_path, capsys):
    with LmdbWriter(path := tmp_path / f"{TEXT}.lmdb", metadata={f"{TEXT}\ncount: 9": 1}) as writer:
        writer.add(TEXT, picture(), [TEXT], {TEXT: 1})
    for arguments in (
        ["info", path],
        ["pack", path, "-o", f"{path}2"],
        ["export", path, "--format", "coco", "-o", f"{path}3"],
    ):
        app(list(map(str, arguments)), standalone_mode=False)
        shown = capsys.readouterr().out
        assert SHOWN in shown and shown.replace("\n", "").isprintable()
        assert "\ncount: 9" not in shown


def test_errors_and_logs_of_the_library_show_names_as_text(tmp_path, logs):
    with pytest.raises(CaptionDBError) as caught:
        LmdbReader(tmp_path / TEXT)
    captiondb.pack([*make_records(1), (7, b"no image", ["x"])], tmp_path / TEXT)
    for message in (str(caught.value), logs[-1]):
        assert SHOWN in message and message.isprintable()


def test_every_module_logs_through_the_logger_that_escapes():
    direct = [f for f in (ROOT / "captiondb").rglob("*.py") if "loguru import" in f.read_text()]
    assert direct == [ROOT / "captiondb/cli/output.py"]  # It only sets up the sink.


def test_a_wrong_flag_is_shown_as_text():
    assert run_cli("info", "a", TEXT).stderr.rstrip("\n").isprintable()
