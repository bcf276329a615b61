"""Which records a search finds, and how much it reads to find them."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import captiondb
from captiondb.store.read.opening import open_store
from captiondb.store.read.unpickling import Texts
from captiondb.viewer import search
from captiondb.viewer.cards import cards
from captiondb.viewer.matching import Query, Term
from tests.support import image_bytes, make_records, picture
from tests.viewer.datasets import Endless, virtex_file

CAPTIONS = {
    50: ["A man rides a red bus.", "Route 7"],
    51: ["A woman and her CATS", "red"],
    52: ["A bus", "covered in red"],
    53: ["A cat at the Café (1+1) on the Straße"],
    54: ["一只小狗在草地上", "Большая СОБАКА"],
    55: ["الكلبُ يركض"],
    56: [
        "The dog\u2019s black-and-white bowl",
        "Łódź?! Người đàn ông",
    ],
    57: ['A toilet; a sign says "STOP"\u2014by the sink', "男人在玩滑板"],
    7: [],
    -(2**63): ["red\nbus"],
}


@pytest.fixture(scope="module", params=["file", "shards", "virtex"])
def store(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("search") / "a.lmdb"
    records = [(image_id, picture(8, 8), captions) for image_id, captions in CAPTIONS.items()]
    if request.param == "virtex":
        virtex_file(path, records)
    else:
        captiondb.pack(records, path, shard_size=600 if request.param == "shards" else None)
    return open_store(path)


def run(searches, text, stop=100):
    while (found := searches.of(text).advance(0, stop)).scanned < searches.store.count:
        pass
    return found


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("man", [50]),
        ("cat", [51, 53]),
        ('"cat"', [53]),
        ("BUS red", [50, -(2**63)]),
        ('"red bus"', [50, -(2**63)]),
        ('"bus red"', []),
        ('"a man" bus', [50]),
        ("cafe STRASSE", [53]),
        ("(1+1)", [53]),
        (".*", []),
        ("dog's", [56]),
        ("bowl, dog\u2019s.", [56]),
        ('"black and white"', [56]),
        ("a-red-bus", [50]),
        ("?!", [56]),
        ("sink,toilet", [57]),
        ("sink & toilet", [57]),
        ('"says stop"', [57]),
        ("\u201cstop by\u201d", [57]),
        ('"toilet a sign"', [57]),
        ("男人\uff0c滑板", [57]),
        ("滑板\u3001男人", [57]),
        ('"sink 男人"', []),
        ("обака", []),
        ('"больш"', []),
        ("lodz nguoi dan", [56]),
        ('""', []),
        ("小狗", [54]),
        ("собака", [54]),
        ("كلب", [55]),
        ("52", [52]),
        ("000000000052", [52]),
        ("5", []),
        (str(-(2**63)), [-(2**63)]),
        (str(2**64), []),
    ],
)
def test_a_search_finds_words_of_one_caption_or_an_id(store, text, ids):
    found = run(search.Searches(store), text)
    assert [list(CAPTIONS)[position] for position in found.positions] == ids
    assert found.matches == len(ids)


def test_the_record_of_an_id_comes_before_others_that_mention_it(tmp_path):
    image = image_bytes(picture(8, 8))
    records = [("a/Dog.jpg", image, ["x"]), ("b", image, ["a dog"]), ("dog", image, ["a dog"])]
    captiondb.pack(records, tmp_path / "a.lmdb")
    assert run(search.Searches(open_store(tmp_path / "a.lmdb")), "dog").positions == [2, 0, 1]


@pytest.mark.parametrize(
    ("text", "caption", "parts"),
    [
        ("red", "Red, covered, reddish", ["", "Red", ", covered, ", "red", "dish"]),
        ("cafe strasse", "Straße Cafe\u0301!", ["", "Straße", " ", "Cafe\u0301", "!"]),
        ("狗", "小狗跑", ["小", "狗", "跑"]),
        ('do dog "dog bed"', "a dog bed", ["a ", "do", "", "g", "", " bed", ""]),
    ],
)
def test_marks_fall_on_the_captions_own_letters(text, caption, parts):
    assert Query(text).marked(caption) == parts


_SIGNS = st.sampled_from([*'aab  ,"\u2014я狗$\U0001f436\udce9'])


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(_SIGNS, max_size=9).map("".join)), st.data(), st.booleans())
def test_the_compiled_search_finds_what_a_regular_expression_does(texts, data, whole):
    words = data.draw(st.lists(st.text("abя狗$", min_size=1, max_size=3), min_size=1, max_size=2))
    texts = ["$" * 8185, *texts, "--".join(words)]  # across the edge of the kernel's window
    edge = "(?!(?<=[abя])[abя])"
    pattern = edge + '[- ,"\u2014]+'.join(map(re.escape, words)) + edge * whole
    due = [bool(re.search(pattern, text)) for text in texts]
    for unwanted in (0, 20 * len(texts)):  # With few that are wanted, another kernel runs.
        found = np.array([True] * len(texts) + [False] * unwanted)
        Term(words, whole).narrow(Texts.of(texts + [" ".join(words)] * unwanted), found)
        assert found.tolist() == due + [False] * unwanted


def test_a_card_holds_only_the_start_of_a_very_long_captions_marks(tmp_path):
    captiondb.pack([(1, picture(8, 8), ["é " * 9000 + "dog " * 20_000])], tmp_path / "a.lmdb")
    [card] = cards(open_store(tmp_path / "a.lmdb"), [0], Query("dog"))
    assert set(card["caption"][1::2]) == {"dog"} and len("".join(card["caption"])) <= 600


def test_a_records_neighbours_are_the_matches_around_it():
    searches = search.Searches(Endless(2001))
    due = {0: (0, None, 500), 1000: (2, 500, 1500), 1001: (None, 1000, 1500), 2000: (4, 1500, None)}
    for position, neighbours in due.items():
        while not (found := searches.of("note").around(position)):
            pass
        assert found == neighbours


def test_a_shard_that_is_back_is_searched_again(tmp_path):
    captiondb.pack(make_records(24), tmp_path / "shards", shard_size="40kB")
    shard = sorted((tmp_path / "shards").glob("shard-*"))[1]
    shard.rename(tmp_path / "away")
    searches = search.Searches(open_store(tmp_path / "shards"))
    assert run(searches, "picture").unreadable > 0
    (tmp_path / "away").rename(shard)
    for text in ("picture", "pict"):
        assert run(searches, text)[1:] == (24, 24, 24, 0)


def test_damage_is_counted_and_hides_no_other_record(awkward_file):
    found = run(search.Searches(open_store(awkward_file)), "damaged")
    assert (found.positions, found.unreadable) == ([7, 11], 1)


def test_a_full_page_is_answered_from_the_first_batch_of_a_huge_dataset():
    store = Endless()
    found = search.Searches(store).of("even").advance(0, 60)
    assert found.positions == list(range(0, 120, 2)) and store.calls == 1


def test_memory_is_bounded_and_the_count_is_still_right(monkeypatch):
    monkeypatch.setattr(search, "KEPT_BYTES", 1)
    monkeypatch.setattr(search, "KEPT_MATCHES", 70)
    store = Endless(count=3 * search._BLOCK)
    searches = search.Searches(store)
    for text, first, calls in (("even", 0, 3), ("odd", 1, 5)):  # Only one block is kept.
        found = run(searches, text)
        assert found.positions == list(range(first, 140, 2))
        assert (found.matches, found.listed, store.calls) == (store.count // 2, 70, calls)


def test_reading_ahead_leaves_a_search_nothing_to_read(demo_file, monkeypatch):
    searches = search.Searches(open_store(demo_file))
    list(searches.prefetch())
    monkeypatch.delattr(search, "ids_and_captions")
    assert run(searches, "background").matches == 130


def test_a_remote_dataset_is_not_read_ahead():
    store = Endless()
    assert list(search.Searches(store).prefetch()) == [] and store.calls == 0
