"""A record's conversations and scores, and a card's matches, in Chromium."""

import numpy as np

import captiondb
from captiondb.columns.flags import JoinFlags
from tests.support import picture
from tests.viewer.datasets import CHINESE, MARKUP
from tests.viewer.test_pages import fields, texts

CALL = {"function": {"name": "count", "arguments": "{}"}}
CHATS = [
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": f"<image>\n{MARKUP}"},
        {"role": "assistant", "content": "Markup."},
        {"role": "user", "content": "How many?"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "3"},
        {"role": "assistant", "content": "Three."},
    ],
    [{"role": "user", "content": "And now?"}, {"role": "assistant", "content": "Four."}],
]


def scored(folder, where=(), **values):
    """The one record of a.lmdb, with these values for its captions."""
    source = captiondb.LmdbReader(folder / "a.lmdb")
    with captiondb.ColumnWriter(folder / "c.lmdb", source=source, per_caption=[*values]) as writer:
        writer.add(1, **values)
    return JoinFlags([str(folder / "c.lmdb")], where).open(str(folder / "a.lmdb"))


def items(page):
    script = """nodes => nodes.map(node =>
        [...node.querySelectorAll("p, dt, dd")].map(part => part.textContent))"""
    return page.eval_on_selector_all(".captions li", script)


def test_a_conversation_shows_in_its_order_with_each_answers_score(visit, serve, tmp_path):
    with captiondb.LmdbWriter(tmp_path / "a.lmdb") as writer:
        writer.add(1, picture(), conversations=CHATS)
    page = visit(serve(scored(tmp_path, score=[1, 2, 3])) + "record?position=0")
    assert items(page) == [
        ["system", "Be brief."],
        ["user", "The picture", MARKUP],
        ["assistant", "Markup.", "score", "1"],
        ["user", "How many?"],
        ["assistant", "tool_calls", '[{"function": {"name": "count", "arguments": "{}"}}]'],
        ["tool", "3"],
        ["assistant", "Three.", "score", "2"],
        ["user", "The picture", "And now?"],
        ["assistant", "Four.", "score", "3"],
    ]
    assert texts(page, "h3") == ["2 conversations", "Image"]
    assert not page.locator("main :is(script, b, [onerror])").count()


def test_an_answer_that_where_keeps_still_follows_its_question(visit, serve, tmp_path):
    with captiondb.LmdbWriter(tmp_path / "a.lmdb") as writer:
        writer.add(1, picture(), conversations=CHATS)
    url = serve(scored(tmp_path, ["score=2"], score=[1, 2, 3]))
    due = [["user", "The picture", "How many?"], ["assistant", "Three.", "score", "2"]]
    assert items(visit(url + "record?position=0")) == due
    assert texts(visit(url + "?q=many"), ".caption") == ["How many?"]


def test_each_captions_values_are_beside_it_and_floats_are_rounded(visit, serve, tmp_path):
    extra = {"box": [1 / 3, 1234.56789], "tiny": 1 / 3e9, "text": "0.123456789"}
    captiondb.pack([(1, picture(), ["one", "two"], extra)], tmp_path / "a.lmdb")
    rows = {"score": [0.1 + 0.2, 2 / 3], "rank": np.float32([0.1, 0.7]), "vector": np.eye(2)}
    page = visit(serve(scored(tmp_path, **rows)) + "record?position=0")
    vector = "float64[2] from 0 to 1, mean 0.5"
    assert items(page) == [
        ["one", "rank", "0.1", "score", "0.3", "vector", vector],
        ["two", "rank", "0.7", "score", "0.6667", "vector", vector],
    ]
    due = {"box": "[0.3333, 1234.5679]", "tiny": "3.333e-10", "text": "0.123456789"}
    assert fields(page).items() >= due.items() and "score" not in fields(page)
    assert page.get_attribute(".rounded >> text=0.3", "title") == "0.30000000000000004"


def test_every_terms_match_is_in_sight_on_a_narrow_card(visit, serve, tmp_path):
    captions = [
        "Wonderful mammoth women wander homeward among meadows, red bus",
        "red " + "WWW " * 300 + "bus " + "WWW " * 300,
        CHINESE * 2 + " bus " + CHINESE * 9 + " red",
    ]
    records = [(i, picture(90, 30), [caption]) for i, caption in enumerate(captions * 2)]
    captiondb.pack(records, tmp_path / "a.lmdb")
    page = visit(serve(tmp_path / "a.lmdb") + "?q=red+bus")
    script = """nodes => nodes.map(node =>
        node.getBoundingClientRect().bottom <= node.parentNode.getBoundingClientRect().bottom)"""
    for width in (1280, 760, 360):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.eval_on_selector_all("mark", script) == [True] * 12
