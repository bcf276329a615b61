"""From bytes to text: by the byte order mark or --encoding, or else as UTF-8."""

import json

import pytest

from captiondb import CaptionDBError, LmdbReader, pack
from tests.sources.support import A, B, Read, refusal, tar_bytes, write

TEXTS = {
    "cp1252": "Ça a été créé à Noël, pour €3.",
    "cp1250": "Červený drak létá nad pláží.",
    "cp1254": "Yağmurda giden bir tramvay.",
    "cp1251": "Собака бежит по полю.",
    "gbk": "一只小狗在草地上跑。",
    "shift_jis": "小さな犬がいる",
    "utf-16-le": "A dog in plain letters.",
    "utf-16-be": "A dog in plain letters.",
}


def sources(root, caption, encoding):
    """A long table in which only the last row has the caption, a JSON file, and a sidecar."""
    rows = "image,url,caption\n" + f"b.jpg,{'u' * 200},plain\n" * 1500 + f'a.jpg,u,"{caption}"\n'
    texts = {
        "table/t.csv": rows,
        "json/t.json": json.dumps({"a.jpg": caption}, ensure_ascii=False),
        "sidecars/a.txt": caption,
    }
    write(root, {name: text.encode(encoding) for name, text in texts.items()})
    return [write(root / name.partition("/")[0], {"a.jpg": A}) for name in texts]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_needs_no_flag_and_its_mark_wins_over_one(tmp_path, encoding):
    caption = " ".join(TEXTS.values())
    for source in sources(tmp_path, caption, encoding):
        assert Read(source).captions["a.jpg"] == [caption]
        if encoding != "utf-8":
            assert Read(source, encoding="cp1252").captions["a.jpg"] == [caption]


@pytest.mark.parametrize("encoding", TEXTS)
def test_other_text_is_refused_and_the_flag_reads_it(tmp_path, encoding):
    table, document, sidecars = sources(tmp_path, TEXTS[encoding], encoding)
    for source in (table, document / "t.json", sidecars):
        with pytest.raises(CaptionDBError, match="--encoding"):
            pack(source, tmp_path / "a.lmdb")
        assert Read(source, encoding=encoding).captions["a.jpg"] == [TEXTS[encoding]]


def test_the_refusal_shows_the_line_however_late_it_comes(tmp_path):
    message = refusal(sources(tmp_path, "Un café noir", "cp1252")[0])
    parts = "t.csv", "line 1502 is not UTF-8", "Un caf\ufffd noir", "--encoding cp1252"
    assert all(part in message for part in parts)


def test_one_stray_byte_among_utf8_is_refused_too(tmp_path):
    text = '{"a.jpg": "A café, and the owner'.encode() + b'\x92s old dog"}'
    assert "the owner\ufffds old dog" in refusal(write(tmp_path, {"t.json": text, "a.jpg": A}))


@pytest.mark.parametrize("as_tar", [False, True])
def test_one_such_sidecar_stops_the_pack_and_max_skipped_skips_it(tmp_path, as_tar):
    files = {"a.jpg": A, "a.txt": "Un café noir", "b.jpg": B, "b.txt": "Un thé".encode("cp1252")}
    source = write(tmp_path / "set", {"s.tar": tar_bytes(files)} if as_tar else files)
    with pytest.raises(CaptionDBError, match=r"b\.txt cannot be decoded.*--max-skipped"):
        pack(source, tmp_path / "a.lmdb")
    assert pack(source, tmp_path / "a.lmdb", max_skipped=1).skipped == 1
    assert [one.captions for one in LmdbReader(tmp_path / "a.lmdb").records()] == [["Un café noir"]]
