"""Queries as people type and paste them, and captions as the web writes them."""

import pytest

import captiondb
from captiondb.store.read.opening import open_store
from captiondb.viewer.cards import cards
from captiondb.viewer.matching import Query
from captiondb.viewer.search import Searches
from tests.support import picture
from tests.viewer.datasets import virtex_file
from tests.viewer.test_search import run

SHALOM = "\u05e9\u05dc\u05d5\u05dd"


@pytest.mark.parametrize(
    ("text", "matching", "others"),
    [
        ("t-shirt", ["A T-shirt", "two t shirts"], ["two men in white shirts", "a shirt, a T"]),
        ("don't", ["Don\u2019t walk", "don\u00b4t", "don`t"], ["a donut on a table", "Don talks"]),
        ("dog's", ["a dog's bed", "a dog 's bed"], ["a dog sits", "a dog on sand"]),
        ("3.5", ["a 3.5 inch disk"], ["3 of 5", "3.55"]),
        ("1,000", ["1,000 birds"], ["1 of 2,000"]),
        ("c++", ["a C++ book"], ["a cat"]),
        ("circ*", ["a circle"], []),
        ("sink,toilet", ["a toilet by a sink"], ["a sink"]),
        ('"nike air"', ["Nike™ Air", "Nike® Air", "NIKE©AIR", "Nike | Air", "Nike℠ Air"], []),
        ("Nike™ air®", ["Nike Air", "Nike® Air™"], []),
        ("™", ["Nike™"], ["TMZ"]),
        ("salt + pepper", ["pepper and salt", "salt+pepper"], ["salt"]),
        ('"salt pepper"', ["salt + pepper", "salt=pepper"], ["salt and pepper"]),
        ("+", ["1+1"], ["one"]),
        ("$5", ["only $5"], ["5 dogs"]),
        ("dog ❤", ["I ❤\ufe0f my dog"], ["my dog"]),
        ("hamburger", ["ham\u00adbur\u00adger", "ham\u200bburger", "ham\u2060burger"], []),
        ("ham\u00adburger", ["a hamburger"], []),
        ("burger", [], ["ham\u00adburger"]),
        ('"red bus"', ["\ufeffred\u200e \u202abus\u202c", "red\x00bus"], []),
        (SHALOM, ["\u05e9\u05b8\u05c1\u05dc\u05d5\u05b9\u05dd", "\ufb2a" + SHALOM[1:]], []),
        ("\u05e9\u05c2\u05dd", ["\u05e9\u05dd"], []),
    ],
)
def test_a_query_finds_and_marks_what_a_reader_would(tmp_path, text, matching, others):
    records = [(-1 - i, picture(8, 8), [one]) for i, one in enumerate(matching + others)]
    captiondb.pack(records, tmp_path / "a.lmdb")
    store = open_store(tmp_path / "a.lmdb")
    found = run(Searches(store), text).positions
    assert found == list(range(len(matching)))
    for card, caption in zip(cards(store, found, Query(text)), matching, strict=True):
        assert "".join(card["caption"]) == caption and card["caption"][1]


@pytest.mark.parametrize(
    ("ids", "typed"),
    [
        ([5, 391895, 3918950], "391895"),
        ([5, -5, 55], "-5"),
        (["a", "val2014_000000391895.jpg", "b"], "391895"),
        (["a", "cats/1.jpg", "b"], "cats/1.jpg"),
    ],
)
def test_a_pasted_id_is_found_among_its_quotes_and_commas(tmp_path, ids, typed):
    records = [(one, picture(8, 8), ["x"]) for one in ids]
    captiondb.pack(records, tmp_path / "a.lmdb")
    for path in (tmp_path / "a.lmdb", virtex_file(tmp_path / "old.lmdb", records)):
        searches = Searches(open_store(path))
        for form in ("{},", '"{}"', "'{}',", "“{}”", "[{}]", "#{}", "{}.", '"{}",'):
            assert run(searches, form.format(typed)).positions == [1], form


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("w00", "w00 w01 w02 w03 w04 w05 w06 w07 w08 …"),
        ("w99", "… w91 w92 w93 w94 w95 w96 w97 w98 w99"),
        (
            "w99 w00",
            "w00 w01 w02 w03 w04 w05 w06 w07 w08 … w91 w92 w93 w94 w95 w96 w97 w98 w99",
        ),
    ],
)
def test_a_long_caption_is_cut_to_whole_words_around_each_term(text, shown):
    assert Query(text).excerpt(" ".join(f"w{i:02}" for i in range(100))) == shown


def test_words_in_quotes_do_not_match_a_part_of_an_id(tmp_path):
    records = [("category/1", picture(8, 8), ["a dog"]), ("category/2", picture(8, 8), ["a cat"])]
    captiondb.pack(records, tmp_path / "a.lmdb")
    assert run(Searches(open_store(tmp_path / "a.lmdb")), '"cat"').positions == [1]


@pytest.mark.parametrize("layout", ["conversations", "prompts"])
def test_questions_are_searched_and_shown_on_the_card(tmp_path, layout):
    turns = [("What colour is the kite?", "Red."), ("Is it windy?", "The kite flies.")]
    with captiondb.LmdbWriter(tmp_path / "a.lmdb") as writer:
        for image_id, (question, answer) in enumerate(turns):
            if layout == "prompts":
                fields = {"captions": [{"prompt": question}]}
                writer.add(image_id, picture(8, 8), [answer], extra=fields)
            else:
                roles = {"user": question, "assistant": answer}
                messages = [{"role": role, "content": text} for role, text in roles.items()]
                writer.add(image_id, picture(8, 8), conversations=[messages])
    store = open_store(tmp_path / "a.lmdb")
    searches = Searches(store)
    for text, positions in {"windy": [1], "kite": [0, 1], "red": [0]}.items():
        assert run(searches, text).positions == positions
    assert cards(store, [1], Query("windy"))[0]["caption"] == ["Is it ", "windy", "?"]


def test_a_question_with_no_answer_is_searched_too(tmp_path):
    with captiondb.LmdbWriter(tmp_path / "a.lmdb") as writer:
        writer.add(1, picture(8, 8), conversations=[{"role": "user", "content": "Is it windy?"}])
    assert run(Searches(open_store(tmp_path / "a.lmdb")), "windy").positions == [0]
