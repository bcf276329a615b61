"""Conversations are read whole, as transformers writes messages."""

import csv
import io
import json

import pytest

from captiondb import LmdbReader, pack
from tests.conversations import CALL, CAPTIONS, CONVERSATIONS, IMAGE, says, write_chats
from tests.sources.support import A, B, Read, json_lines, tar_bytes, write
from tests.sources.test_chat import LAYOUTS, TEXTS, llava, turns

SYSTEM, ASKS, ANSWERS = says("system", "S"), says("user", IMAGE, "Q?"), says("assistant", "A")
CALLS, RESULT = says("assistant", tool_calls=[CALL]), says("tool", '{"n": 7}')
ZOOM = json.dumps(CALL["function"])


def sharegpt(*pairs):
    return {"conversations": [{"from": who, "value": what} for who, what in pairs]}


def asking(content, **others):
    return {"messages": [{"role": "user", "content": content, **others}, *turns("A")[1:]]}


ROWS = {
    "a mark after the question": (asking("Q?\n<image>"), [says("user", "Q?", IMAGE), ANSWERS]),
    "no mark": (asking("Q?"), [ASKS, ANSWERS]),
    "qwen's tag": (
        asking("Picture 1: <img>a.jpg</img>\nQ?"),
        [says("user", "Picture 1: ", IMAGE, "Q?"), ANSWERS],
    ),
    "a tag that names no picture": (
        asking("<image>\nFix <img>logo</img>"),
        [says("user", IMAGE, "Fix <img>logo</img>"), ANSWERS],
    ),
    "deepseek's mark": (asking("<image_placeholder>Q?", images=["a.jpg"]), [ASKS, ANSWERS]),
    "a part and a mark": (asking([IMAGE, "<image>Q?"]), [ASKS, ANSWERS]),
    "openai's responses": (
        asking([{"type": "input_text", "text": "Q?"}, {"type": "input_image", "image_url": "a"}]),
        [says("user", "Q?", IMAGE), ANSWERS],
    ),
    "a picture in the second turn": (
        {"messages": turns("Hi", ask="Hello") + asking("Q?", images=["a.jpg"])["messages"]},
        [says("user", "Hello"), says("assistant", "Hi"), ASKS, ANSWERS],
    ),
    "a call without content": (
        {"messages": [ASKS, {"role": "assistant", "tool_calls": [CALL]}, RESULT, ANSWERS]},
        [ASKS, CALLS, RESULT, ANSWERS],
    ),
    "a result that is an object": (
        {"messages": [ASKS, {"role": "tool", "content": {"url": "u", "n": [1, 2]}}, ANSWERS]},
        [ASKS, says("tool", '{"url": "u", "n": [1, 2]}'), ANSWERS],
    ),
    "llama-factory": (
        sharegpt(
            ("human", "<image>Q?"),
            ("function_call", ZOOM),
            ("observation", '{"n": 7}'),
            ("gpt", "A"),
        )
        | {"system": "S"},
        [SYSTEM, ASKS, CALLS, RESULT, ANSWERS],
    ),
    "gemini": (
        {
            "systemInstruction": {"parts": [{"text": "S"}]},
            "contents": [
                {"role": "user", "parts": [{"fileData": {"fileUri": "a.jpg"}}, {"text": "Q?"}]},
                {
                    "role": "model",
                    "parts": [{"functionCall": {"name": "zoom", "args": {"y": 2, "x": 1}}}],
                },
                {"role": "user", "parts": [{"functionResponse": {"response": {"n": 7}}}]},
                {"role": "model", "parts": [{"text": "A"}]},
            ],
        },
        [SYSTEM, ASKS, CALLS, RESULT, ANSWERS],
    ),
    "thoughts": (
        {"messages": [ASKS, says("assistant", {"type": "thinking", "thinking": "Hm"}, "A")]},
        [ASKS, says("assistant", {"type": "thinking", "thinking": "Hm"}, "A")],
    ),
    "pairs": (
        {"texts": [{"system": "S", "user": "Q?", "assistant": "A", "source": "x"}]},
        [SYSTEM, ASKS, says("assistant", "A", source="x")],
    ),
    "ms-swift": (
        {"System": "S", "History": [["Q?", "A"]], "Query": "More?", "Response": "B"},
        [SYSTEM, ASKS, ANSWERS, says("user", "More?"), says("assistant", "B")],
    ),
    "alpaca": (
        {"instruction": "Do this.", "input": "Q?", "output": "A"},
        [says("user", IMAGE, "Do this.\nQ?"), ANSWERS],
    ),
    "prompt and completion": (
        {"prompt": [SYSTEM, ASKS], "completion": [ANSWERS]},
        [SYSTEM, ASKS, ANSWERS],
    ),
    "preferences": (
        {"prompt": "Q?", "chosen": [ASKS, ANSWERS], "rejected": "B"},
        [ASKS, ANSWERS],
    ),
    "an answer alone": ({"messages": [SYSTEM, ANSWERS]}, [SYSTEM, says("user", IMAGE), ANSWERS]),
}


@pytest.fixture
def root(tmp_path):
    return write(tmp_path / "in", {"a.jpg": A, "b.jpg": B})


def records_of(source, tmp_path, **options):
    pack(source, tmp_path / "out.lmdb", overwrite=True, **options)
    return list(LmdbReader(tmp_path / "out.lmdb").records())


def packed(root, *rows, **options):
    write(root, {"rows.json": [{"image": "a.jpg"} | row for row in rows]})
    (record,) = records_of(root / "rows.json", root.parent, **options)
    return record


@pytest.mark.parametrize("name", ROWS)
def test_a_row_gives_its_whole_conversation(root, name):
    row, messages = ROWS[name]
    assert packed(root, row).conversations == [messages]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_picture_the_question_and_the_answer(root, tmp_path, layout):
    rows = [LAYOUTS[layout](name, text) for name, text in TEXTS.items()]
    records = records_of(write(root, {"rows.jsonl": json_lines(*rows)}), tmp_path)
    for record, text in zip(records, TEXTS.values(), strict=True):
        ((*_, question, answer),) = record.conversations
        assert (question["role"], question["content"].count(IMAGE)) == ("user", 1)
        assert question["content"][-1]["text"] in ("Describe this picture.", "What is it?", "What?")
        assert (answer["role"], answer["content"][-1]["text"]) == ("assistant", text)


def test_nothing_is_lost_and_not_even_the_order_of_keys(tmp_path):
    records = records_of(write_chats(tmp_path / "in"), tmp_path)
    assert json.dumps({r.image_id: r.conversations for r in records}) == json.dumps(CONVERSATIONS)
    assert {record.image_id: record.captions for record in records} == CAPTIONS


@pytest.mark.parametrize("container", ["parquet", "frame", "csv", "tar", "dicts"])
def test_any_container_keeps_them(root, tmp_path, container):
    """Arrow gives each message the keys of the others, and pandas makes arrays of the lists."""
    messages = CONVERSATIONS["a.jpg"][0]
    source = rows = [{"image": A, "messages": messages}]
    if container in ("parquet", "frame"):
        pandas, source = pytest.importorskip("pandas"), root / "rows.parquet"
        pandas.DataFrame(rows).to_parquet(source)
        source = pandas.read_parquet(source) if container == "frame" else source
    elif container == "csv":
        csv.writer(text := io.StringIO()).writerows([("image", "messages"), ("a.jpg", messages)])
        source = write(root, {"rows.csv": text.getvalue()}) / "rows.csv"
    elif container == "tar":
        members = {"a.jpg": A, "a.json": {"messages": messages}}
        source = write(root, {"rows.tar": tar_bytes(members)}) / "rows.tar"
    assert [record.conversations for record in records_of(source, tmp_path)] == [[messages]]


def test_a_cell_may_hold_several_conversations(root):
    record = packed(root, {"conversations": CONVERSATIONS["a.jpg"]})
    assert record.conversations == CONVERSATIONS["a.jpg"]


@pytest.mark.parametrize(("question", "second"), [("Q?", "Q?"), (["Q?", "More?"], "More?")])
def test_a_list_of_answers_gives_a_conversation_for_each(root, question, second):
    record = packed(root, {"question": question, "answers": ["A", "B"]})
    other = [says("user", IMAGE, second), says("assistant", "B")]
    assert record.conversations == [[ASKS, ANSWERS], other]
    assert record.extra["captions"] == [{"prompt": "Q?"}, {"prompt": second}]


def test_a_plain_caption_beside_a_conversation_is_not_lost_to_training(root):
    record = packed(root, {"messages": [ASKS, ANSWERS]}, {"caption": "A kite."})
    plain = [says("user", IMAGE), says("assistant", "A kite.")]
    assert (record.captions, record.conversations) == (["A", "A kite."], [[ASKS, ANSWERS], plain])


def test_a_field_called_conversations_is_the_users_own(root):
    record = packed(root, {"caption": "A kite.", "conversations": llava("x")})
    assert (record.conversations, record.extra) == ([], {"conversations": llava("x")})
    record = packed(
        root, {"messages": [ASKS, ANSWERS], "conversations": 3}, caption_column="messages"
    )
    assert (record.conversations, record.extra["conversations"]) == ([[ASKS, ANSWERS]], 3)


@pytest.mark.parametrize("option", ["no_captions", "caption_lines"])
def test_flags_that_change_the_captions_leave_them_out(root, option):
    record = packed(root, {"messages": turns("x\ny")}, **{option: True})
    assert record.conversations == [] and "@conversations" not in record.extra


def test_turns_that_show_other_pictures_are_skipped_and_listed(root):
    both = asking([{"type": "image", "image": name} for name in TEXTS])
    rows = [{"image": "b.jpg"} | asking("Q?"), {"image": "a.jpg"} | both, asking("No picture?")]
    read = Read(write(root, {"rows.json": rows}) / "rows.json")
    assert list(read.captions) == ["b.jpg"]
    assert sorted(skip.reason[:17] for skip in read.skips) == [
        "it holds 2 images",
        "it names no image",
    ]


def test_the_real_llava_sample_asks_what_its_file_asks(data, tmp_path):
    rows = json.loads((data / "llava/blip_laion_cc_sbu_558k.json").read_text())
    for row, record in zip(rows, records_of(data / "llava", tmp_path), strict=True):
        question, answer = (turn["value"] for turn in row["conversations"])
        parts = [IMAGE if line == "<image>" else line for line in question.split("\n")]
        assert record.conversations == [[says("user", *parts), says("assistant", answer)]]
