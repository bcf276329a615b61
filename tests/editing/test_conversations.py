"""Conversations survive whatever keeps the captions, and nothing that changes them."""

import json
from itertools import chain

import pytest

from captiondb import CaptionDBError, ColumnWriter, LmdbReader, LmdbWriter, export, pack
from captiondb.errors import UsageError
from captiondb.exports import FORMATS
from tests.conversations import (
    CAPTIONS,
    CONVERSATIONS,
    IMAGE,
    PICTURES,
    TOOLS,
    conversations_in,
    says,
    write_chats,
)

NEW = [says("user", IMAGE, "New?"), says("assistant", "Yes")]


@pytest.fixture
def chats(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return pack(write_chats(tmp_path / "in"), "chats.lmdb")


def found(path):
    with LmdbReader(path) as reader:
        return conversations_in(reader)


def assert_left_out(reader):
    for record in reader.records():
        assert record.conversations == [] and "@conversations" not in record.extra


@pytest.mark.parametrize(
    "command",
    [
        "subset chats.lmdb --percentage 100 -o out",
        "merge chats.lmdb chats.lmdb --on-clash first -o out",
        "merge chats.lmdb --shard-size 1MB -o out",
        "edit chats.lmdb --fields scores.csv -o out",
        "pack chats.lmdb --short-edge-size 8 -o out",
    ],
)
def test_they_survive_a_command(cli, chats, tmp_path, command):
    (tmp_path / "scores.csv").write_text("image_id,score\na.jpg,1\n")
    assert cli(*command.split())
    assert found("out") == CONVERSATIONS


def test_they_survive_their_own_dataframe_as_a_table_of_fields(cli, chats):
    pytest.importorskip("pandas")
    with LmdbReader("chats.lmdb") as reader:
        reader.to_dataframe().assign(score=1).to_csv("frame.csv", index=False)
    cli("edit", "chats.lmdb", "--fields", "frame.csv", "--in-place")
    assert found("chats.lmdb") == CONVERSATIONS


@pytest.mark.parametrize("format", [name for name in FORMATS if name != "virtex"])
def test_they_survive_an_export(chats, format):
    pytest.importorskip("pyarrow")
    export("chats.lmdb", "out", format=format)
    report = pack("out", "back.lmdb")
    assert json.dumps(found("back.lmdb")) == json.dumps(CONVERSATIONS)
    assert report.fingerprint == chats.fingerprint or format == "coco"


def test_messages_are_plain_lines_that_may_be_edited(chats, tmp_path):
    export("chats.lmdb", "out", format="messages")
    path = tmp_path / "out/messages.jsonl"
    lines = list(map(json.loads, path.read_text().splitlines()))
    assert [line["messages"] for line in lines] == [*chain(*CONVERSATIONS.values())]
    assert [line.get("tools") for line in lines] == [TOOLS, None, None, None]
    assert [(path.parent / name).read_bytes() for name in lines[2]["images"]] == [
        PICTURES["b.jpg"]
    ] * 2

    path.write_text(json.dumps(lines[1] | {"messages": NEW}))
    pack("out", "back.lmdb")
    record = LmdbReader("back.lmdb").record(0)
    assert (record.conversations, record.extra["captions"]) == ([NEW], [{"prompt": "New?"}])


def test_llavas_prompts_and_row_ids_come_back_from_messages(data, tmp_path):
    first = pack(data / "llava", tmp_path / "a.lmdb")
    export(first.output, tmp_path / "out", format="messages")
    assert pack(tmp_path / "out", tmp_path / "b.lmdb").fingerprint == first.fingerprint


@pytest.mark.parametrize("target", [["--in-place"], ["-o", "out"]])
@pytest.mark.parametrize(
    ("row", "flags", "expected"),
    [
        ({"caption": "Yes"}, [], []),
        ({"messages": NEW}, [], [NEW]),
        ({"messages": NEW}, ["--append"], [*CONVERSATIONS["a.jpg"], NEW]),
        (
            {"caption": "Yes"},
            ["--append"],
            [*CONVERSATIONS["a.jpg"], [says("user", IMAGE), NEW[1]]],
        ),
    ],
)
def test_new_captions_bring_their_own_or_none(cli, chats, tmp_path, target, row, flags, expected):
    (tmp_path / "new.json").write_text(json.dumps([{"image_id": "a.jpg"} | row]))
    command = "edit", "chats.lmdb", "--captions", "new.json", *flags, *target
    if not expected and "--in-place" in target:  # The questions would be lost for good.
        with pytest.raises(CaptionDBError, match="write a copy with -o"):
            cli(*command)
        expected = CONVERSATIONS["a.jpg"]
    else:
        cli(*command)
    reader = LmdbReader("out" if "out" in target else "chats.lmdb")
    assert conversations_in(reader) == CONVERSATIONS | {"a.jpg": expected}
    assert ("@conversations" in reader.record(0).extra) == bool(expected)


def test_views_of_other_captions_leave_them_out(chats):
    reader = LmdbReader("chats.lmdb")
    with ColumnWriter("new.lmdb") as writer:
        for image_id in CAPTIONS:
            writer.add(image_id, captions=["New."])
    for view in reader.pairs(), reader.subset(100, captions=1), reader.join("new.lmdb"):
        assert_left_out(view)
    assert reader.pairs().record(2).extra["captions"][0]["prompt"] == "Blue?"


def test_code_that_changes_the_captions_leaves_them_out(chats):
    pack("chats.lmdb", "same.lmdb", transform=lambda record: record)
    assert found("same.lmdb") == CONVERSATIONS
    pack("chats.lmdb", "other.lmdb", transform=lambda record: record | {"captions": ["New."]})
    assert_left_out(LmdbReader("other.lmdb"))
    with LmdbWriter("chats.lmdb", "a") as writer:
        writer.update("a.jpg", captions=["New."])
        writer.update("b.jpg", captions=["New."], extra={"n": 1})
        writer.update("c.jpg", captions=["New."])
    assert_left_out(LmdbReader("chats.lmdb"))


def test_copied_extra_fields_bring_them_only_to_the_same_captions(chats):
    record = LmdbReader("chats.lmdb").record(0)
    with LmdbWriter("copy.lmdb") as writer:
        writer.add(1, PICTURES["a.jpg"], record.captions, record.extra)
        writer.add(2, PICTURES["a.jpg"], ["New."], record.extra)
        writer.add(3, PICTURES["a.jpg"], ["New."], {"@conversations": "[1]"})
    assert found("copy.lmdb") == {1: CONVERSATIONS["a.jpg"], 2: [], 3: []}


def test_a_writer_takes_them_and_makes_captions_of_the_answers(tmp_path):
    plain = [{"role": "user", "content": "New?"}, {"role": "assistant", "content": "Yes"}]
    with LmdbWriter(tmp_path / "a.lmdb") as writer:
        for name, own in CONVERSATIONS.items():
            writer.add(name, PICTURES[name], conversations=own)
        writer.add("lone", PICTURES["a.jpg"], ["Yes"], {"n": 1}, conversations=plain)
    reader = LmdbReader(tmp_path / "a.lmdb")
    assert conversations_in(reader) == CONVERSATIONS | {"lone": [NEW]}
    assert [record.captions for record in reader.records()] == [*CAPTIONS.values(), ["Yes"]]
    assert reader.record(3).extra["captions"] == [{"prompt": "New?"}]


@pytest.mark.parametrize(
    ("captions", "given", "error", "words"),
    [
        (["Other."], [NEW], UsageError, "not the conversations' answers"),
        (None, [[{"from": "gpt", "value": "x"}]], UsageError, "captiondb.pack"),
        (
            None,
            [[says("user", *({"type": "image", "url": u} for u in "ab"))]],
            UsageError,
            "several",
        ),
        (None, [[says("user", {"text": "x"})]], TypeError, "parts with a type"),
        (None, [[says("user", "x", when=object())]], TypeError, "JSON"),
        (None, "Hello", TypeError, "lists of messages"),
        (None, [], TypeError, "captions must be"),
    ],
)
def test_a_writer_refuses_what_it_would_garble(tmp_path, captions, given, error, words):
    with LmdbWriter(tmp_path / "a.lmdb") as writer:
        with pytest.raises(error, match=words):
            writer.add(1, PICTURES["a.jpg"], captions, conversations=given)
        writer.add(1, PICTURES["a.jpg"], conversations=[NEW])
