"""From bytes to text."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from captiondb.sources.decoding import Decoder
from tests.sources.support import A, Read, refusal, warned, write

WESTERN = ["café", "It\u2019s a dog", "Ça a été créé à Noël", "Größe 5 m², 20 °C", "¿Qué? ½ por €3"]
WESTERN += ["£5", "½", "±5°"]


def sources(root, caption, encoding):
    """A long table in which only the last row is not ASCII, a JSON file, and a sidecar."""
    rows = "image,url,caption\n" + "b.jpg,u,plain\n" * 6000 + f'a.jpg,{"u" * 200},"{caption}"\n'
    texts = {
        "table/t.csv": rows,
        "json/t.json": json.dumps({"a.jpg": caption}, ensure_ascii=False),
        "sidecars/a.txt": caption,
    }
    write(root, {name: text.encode(encoding) for name, text in texts.items()})
    return [write(root / name.partition("/")[0], {"a.jpg": A}) for name in texts]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be"])
def test_western_text_needs_no_flag_and_only_a_guess_is_said_aloud(tmp_path, encoding, logs):
    for number, caption in enumerate(WESTERN):
        for source in sources(tmp_path / str(number), caption, encoding):
            logs.clear()
            assert Read(source).captions["a.jpg"] == [caption]
            assert warned(logs, "Windows-1252", "--encoding") == (encoding == "cp1252")


@pytest.mark.parametrize(
    ("encoding", "caption"),
    [
        ("cp1250", "Mały chłopiec gra w piłkę na plaży."),
        ("cp1251", "Собака бежит по полю."),
        ("gbk", "一只小狗在草地上跑。"),
    ],
)
def test_other_text_is_declined_and_the_flag_reads_it(tmp_path, encoding, caption):
    *tables, sidecars = sources(tmp_path, caption, encoding)
    assert all("--encoding" in refusal(table) for table in tables)
    assert "--encoding" in Read(sidecars).skips[0].reason
    for source in (*tables, sidecars):
        assert Read(source, encoding=encoding).captions["a.jpg"] == [caption]


def test_the_flag_wins_over_a_guess(tmp_path):
    for source in sources(tmp_path, "Žlutý kůň", "cp1250"):
        assert Read(source, encoding="cp1250").captions["a.jpg"] == ["Žlutý kůň"]
    assert "not utf-8" in refusal(tmp_path / "table", encoding="utf-8")


def test_a_stray_byte_leaves_the_utf8_around_it_as_it_is(tmp_path):
    text = '{"a.jpg": "A café by the sea, and the owner'.encode() + b'\x92s old dog"}'
    source = write(tmp_path, {"t.json": text, "a.jpg": A})
    assert Read(source).captions == {"a.jpg": ["A café by the sea, and the owner\u2019s old dog"]}


@settings(max_examples=200)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff")))
def test_valid_utf8_is_never_declined(text):
    assert Decoder(None).decode(text.encode(), "a.txt") == text
