"""Conversations. Only the answer is a caption."""

import base64
import csv
import io
import json

import numpy as np
import pytest

import captiondb
from tests.sources.support import A, B, Read, json_lines, refusal, tar_bytes, warned, write

ASK = "<image>\nDescribe this picture."
TEXTS = {"a.jpg": "A kite, red.", "b.jpg": "It's a tram."}
RECORDS = [(A, ["A kite, red."]), (B, ["It's a tram."])]


def turns(answer, asker="user", answerer="assistant", who="role", what="content", ask=ASK):
    return [{who: asker, what: ask}, {who: answerer, what: answer}]


def llava(answer):
    return turns(answer, "human", "gpt", "from", "value")


def parts(text, *others):
    return [*others, {"type": "text", "text": text}]


def data_url(name):
    return "data:image/jpeg;base64," + base64.b64encode({"a.jpg": A, "b.jpg": B}[name]).decode()


def inside(part):
    return lambda name, text: {"messages": turns(parts(text), ask=parts(ASK, part(name)))}


LAYOUTS = {
    "llava": lambda name, text: {"id": name[0], "image": name, "conversations": llava(text)},
    "a list of one image": lambda name, text: {"messages": turns(text), "images": [name]},
    **{
        f"{asker} and {answerer}": lambda name, text, roles=(asker, answerer): {
            "image": name,
            "dialog": [{"role": "system", "content": "Be brief."}, *turns(text, *roles)],
        }
        for asker, answerer in [
            ("user", "model"),
            ("<|User|>", "<|Assistant|>"),
            ("HUMAN", "llama"),
        ]
    },
    "parts, with thoughts": lambda name, text: {
        "image": name,
        "messages": turns(parts(text, {"type": "thinking", "text": "Hmm."}), ask=parts(ASK)),
    },
    "qwen's part": inside(lambda name: {"type": "image", "image": name, "text": None}),
    "openai's part": inside(lambda name: {"type": "image_url", "image_url": {"url": name}}),
    "a data url": inside(lambda name: {"type": "image_url", "image_url": {"url": data_url(name)}}),
    "a tag": lambda name, text: {
        "id": f"identity_{name[0]}",
        "conversations": turns(text, ask=f"Picture 1: <img>{name}</img>\nWhat is it?"),
    },
    "gemini": lambda name, text: {
        "contents": [
            {"role": "user", "parts": [{"fileData": {"fileUri": name}}, {"text": ASK}]},
            {"role": "model", "parts": [{"text": text}]},
        ]
    },
    "an object of lists": lambda name, text: {
        "image": name,
        "conversations": {"from": ["human", "gpt"], "value": [ASK, text]},
    },
    "langchain": lambda name, text: {"image": name, "chat": turns(text, "human", "ai", "type")},
    "senders": lambda name, text: {"image": name, "messages": turns(text, who="sender")},
    "pairs": lambda name, text: {"images": [name], "texts": [{"user": ASK, "assistant": text}]},
    "json in a cell": lambda name, text: {"image": name, "messages": json.dumps(turns(text))},
    "wrapped": lambda name, text: {"image": name, "text": json.dumps({"messages": turns(text)})},
    "parts as text": lambda name, text: {"image": name, "messages": turns(json.dumps(parts(text)))},
    "prompt and completion": lambda name, text: {
        "prompt": turns("", ask=parts(ASK, {"type": "image", "image": name}))[:1],
        "completion": turns(text)[1:],
    },
    "preferences": lambda name, text: {"image": name, "prompt": ASK, "chosen": text, "n": 1},
    "turns that only ask": lambda name, text: {
        "image": name,
        "messages": turns("")[:1],
        "answer": text,
    },
    "a question called text": lambda name, text: {"image": name, "text": "What?", "answer": text},
    "alpaca": lambda name, text: {"image": name, "instruction": ASK, "input": "", "output": text},
}


@pytest.fixture
def root(tmp_path):
    return write(tmp_path, {"a.jpg": A, "b.jpg": B})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_the_answer_is_a_caption(root, layout):
    rows = [LAYOUTS[layout](name, text) for name, text in TEXTS.items()]
    read = Read(write(root, {"rows.jsonl": json_lines(*rows)}))
    assert (list(read.records.values()), read.skips) == (RECORDS, [])


@pytest.mark.parametrize("spell", [json.dumps, str, lambda value: str(np.array(value))])
def test_turns_as_pandas_writes_them_into_a_cell(root, spell):
    csv.writer(text := io.StringIO()).writerows(
        [("images", "conversations"), *((str([n]), spell(llava(t))) for n, t in TEXTS.items())]
    )
    assert list(Read(write(root, {"rows.csv": text.getvalue()})).records.values()) == RECORDS


def test_turns_in_a_tars_json_and_in_a_map(root):
    write(root, {"s.tar": tar_bytes({"a.jpg": A, "a.json": {"messages": turns("x")}})})
    assert Read(root / "s.tar").captions == {"a": ["x"]}
    assert Read(write(root, {"m.json": {"a": llava("x")}}) / "m.json").records == {"a": (A, ["x"])}


def test_turns_as_text_in_a_sidecar(root):
    write(
        root, {f"{n[0]}.json": {"messages": json.dumps(turns(text))} for n, text in TEXTS.items()}
    )
    assert list(Read(root).records.values()) == RECORDS


def test_each_answer_keeps_its_own_question(root):
    chat = [*turns("x", ask="One?"), {"role": "tool", "content": "7"}, *turns("y", ask="Two?")]
    read = Read(write(root, {"rows.json": [{"image": "a.jpg", "messages": chat}]}))
    assert read.captions == {"a.jpg": ["x", "y"]}
    assert read.extras["a.jpg"]["captions"] == [{"prompt": "One?"}, {"prompt": "Two?"}]


@pytest.mark.parametrize("speakers", [("ann", "bo"), ("A", "B")])
def test_unknown_speakers_are_not_guessed_and_a_flag_names_the_turn(root, speakers):
    write(root, {"rows.json": [{"image": "a.jpg", "conversations": turns("x", *speakers)}]})
    assert "--caption-column" in Read(root).skips[0].reason
    assert Read(root, caption_column="conversations.-1.content").captions == {"a.jpg": ["x"]}


def test_a_captions_author_is_no_speaker(root):
    captions = [{"caption": "x", "from": "human"}, {"caption": "y", "from": "blip"}]
    write(root, {"rows.json": [{"image": "a.jpg", "captions": captions}]})
    assert Read(root).captions == {"a.jpg": ["x", "y"]}


@pytest.mark.parametrize("layout", ["llava", "a list of one image", "qwen's part"])
def test_a_mixture_may_open_with_rows_that_have_no_image(root, layout):
    rows = [LAYOUTS[layout](name, text) for name, text in TEXTS.items()]
    key = "conversations" if layout == "llava" else "messages"
    plain = [{"id": f"t{number}", key: turns("Four.")} for number in range(300)]
    read = Read(write(root, {"mix.json": plain + rows}))
    assert (list(read.records.values()), len(read.skips)) == (RECORDS, 300)


def test_a_row_with_several_pictures_is_reported(root, logs):
    both = [{"type": "image", "image": name} for name in TEXTS]
    rows = [LAYOUTS["qwen's part"]("a.jpg", "x"), {"messages": turns("y", ask=both)}]
    read = Read(write(root, {"rows.json": rows}))
    assert read.captions == {"a.jpg": ["x"]} and "2 images" in read.skips[0].reason

    write(root, {"rows.json": [{"images": list(TEXTS), "text": "x"}]})
    assert Read(root, image_column="images.1").records == {"b.jpg": (B, ["x"])}
    write(root, {"rows.json": [{"image": "a.jpg", "edited": "b.jpg", "text": "x"}]})
    assert Read(root).extras == {"a.jpg": {"edited": "b.jpg"}}
    assert warned(logs, "more pictures", "'edited'", "--image-column")


def test_turns_with_links_to_their_images_point_to_img2dataset(root):
    link = {"type": "image_url", "image_url": {"url": "https://example.org/a.jpg"}}
    write(root, {"rows.json": [{"messages": turns("x", ask=[link])}]})
    assert "img2dataset" in refusal(root / "rows.json")


@pytest.mark.parametrize("history", [[["One?", "x"]], turns("x", ask="One?"), '[["One?", "x"]]'])
def test_the_turns_under_history_come_first(root, history):
    rows = [{"images": ["b.jpg"], "query": "Two?", "response": "z"}] * 300
    rows += [{"images": ["a.jpg"], "query": "Two?", "response": "y", "history": history}]
    read = Read(write(root, {"rows.json": rows}))
    assert read.captions["a.jpg"] == ["x", "y"]
    assert read.extras["a.jpg"]["captions"] == [{"prompt": "One?"}, {"prompt": "Two?"}]
    assert read.extras["a.jpg"].keys() == {"query", "captions", "@conversations"}


def test_a_row_may_name_its_picture_twice(root):
    write(root, {"rows.json": [{"images": ["a.jpg"] * 2, "messages": turns("x") + turns("y")}]})
    assert Read(root).records == {"a.jpg": (A, ["x", "y"])}


def test_conversations_whose_answers_agree_are_all_kept(root, tmp_path):
    chats = [turns("Yes", ask=one) + turns("No", ask=two) for one, two in ("ab", "cd")]
    write(root, {"rows.json": [{"image": "a.jpg", "messages": chat} for chat in chats]})
    assert captiondb.pack(root / "rows.json", tmp_path / "a.lmdb").captions == 4


def test_an_answer_that_is_json_stays_as_it_is(root):
    answers = ["A kite.", "A tram.", '[{"bbox_2d": [1, 2, 3, 4]}]']
    write(root, {"rows.json": [{"image": "a.jpg", "response": answer} for answer in answers]})
    assert Read(root).captions == {"a.jpg": answers}
