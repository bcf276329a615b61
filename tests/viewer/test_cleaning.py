"""The Duplicates and Leaks pages, in Chromium. Each test runs the page's own command."""

import shlex

import pytest

import captiondb
from captiondb import CaptionDBError, LmdbReader
from captiondb.cli import app
from captiondb.columns.flags import JoinFlags
from captiondb.runtime.messages import size_text
from tests.audit.datasets import COPIES, damaged, halved, packed
from tests.store.read.test_damage import flip_byte_in
from tests.support import image_bytes, picture, pillow_image
from tests.viewer.support import command, settled

A, B, C, D = (image_bytes(picture(160, 200, seed), quality=90) for seed in range(4))


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def click(page, *selectors):
    for selector in selectors:
        page.click(selector)
        settled(page)


def run(line, *more):
    """The last argument of a command, once it has run."""
    program, *arguments = shlex.split(line)
    assert program == "captiondb"
    app([*arguments, *more], standalone_mode=False)
    return arguments[-1]


def cleaned(page):
    """The ids that remain once the page's list is saved and its command is run."""
    with page.expect_download() as saved:
        page.click(".cleaning a[download]")
    saved.value.save_as(saved.value.suggested_filename)
    return LmdbReader(run(page.inner_text(".command"), "--overwrite")).ids()


def salvaged(line):
    with pytest.raises(CaptionDBError, match=r"is damaged.* Use \S+-salvaged"):
        run(line)
    return shlex.split(line)[-1]


def test_choices_outlast_going_back_a_reload_and_a_look_at_a_record(visit, serve):
    records = [(1, halved(A), []), (2, A, ["a"]), (3, halved(B), ["b"]), (4, B, ["b"])]
    captiondb.pack(records, "it's mine.lmdb")
    page = visit(url := serve("it's mine.lmdb"))
    click(page, "nav >> text=Duplicates")
    assert texts(page, ".stays .id") == ["2", "4"]
    assert texts(page, ".stays .choice") == ["Kepthas a caption", "Kepthas the most detail"]
    assert cleaned(page) == [2, 4]
    first_list = page.get_attribute(".cleaning a", "download")
    click(page, "#keep-0", "#all-2")
    assert page.evaluate("document.activeElement.id") == "all-2"
    click(page, "#record-1")
    page.reload()
    click(settled(page), "nav >> text=Duplicates")
    assert texts(page, ".stays .id") == ["1", "4", "3"]
    for _ in range(3):
        page.go_back()
    assert settled(page).url == url
    assert visit(url + "duplicates").inner_text(".cleaning h2") == "1 record to drop"
    assert page.get_attribute(".cleaning a", "download") != first_list
    assert cleaned(page) == [1, 3, 4]

    second = page.context.new_page()
    second.goto(url + "duplicates")
    click(second, "text=Undo all")
    page.wait_for_selector("text=2 records to drop")
    assert cleaned(settled(page)) == [2, 4]


def test_choices_do_not_pass_to_a_dataset_that_takes_the_name(visit, serve):
    packed("a.lmdb", {1: A, 2: A})
    click(page := visit(serve("a.lmdb") + "duplicates"), "#keep-1")
    captiondb.pack([(3, B, ["b"]), (4, B, ["b"])], "a.lmdb", overwrite=True)
    assert cleaned(visit(page.url)) == [3]


def test_a_chosen_copy_is_in_sight_wherever_it_lies_in_its_group(visit, serve):
    packed("a.lmdb", dict.fromkeys(range(1, 11), A))
    page = visit(serve("a.lmdb") + "duplicates")
    click(page, "text=Show all", "#keep-8", "text=See all groups")
    assert texts(page, ".stays .id") == ["9"] and cleaned(page) == [9]


def test_one_command_drops_both_the_duplicates_and_the_leaks(visit, serve):
    packed("train.lmdb", {1: A, 2: B, 3: C, 4: C, 5: D, 6: A})
    packed("val.lmdb", {"b": halved(B), "a": A})
    page = visit(serve("train.lmdb", "val.lmdb") + "duplicates")
    assert page.inner_text(".cleaning h2") == "4 records to drop: 3 leaked, and 1 duplicate"
    assert texts(page, ".copy > .choice")[:2] == ["Dropped as a leak"] * 2
    assert cleaned(page) == [3, 5]
    run("captiondb duplicates train-clean.lmdb val.lmdb --check")
    click(page, "#keep-3", "nav >> text=Leaks")
    assert texts(page, ".copy .id") == ["a", "1", "6", "b", "2"]
    script = "nodes => nodes.map(node => node.naturalWidth)"
    assert page.eval_on_selector_all(".copy img", script) == [200, 200, 200, 100, 200]
    click(page, "#all-0")
    assert texts(page, ".copy > .choice")[1:3] == ["Keptyour choice", "Dropped as a duplicate"]
    assert cleaned(page) == [1, 4, 5]
    line = page.inner_text(".command")
    click(page, "nav >> text=Duplicates")
    assert page.inner_text(".command") == line
    click(page, "nav >> text=Leaks", ".other .card")
    assert texts(page, "h2.id") == ["a"] and "val.lmdb" in page.inner_text(".origin")
    assert "--against" in visit(serve("val.lmdb") + "leaks").inner_text(".notice")


def test_the_command_keeps_to_the_records_that_are_shown(visit):
    packed("a.lmdb", {1: A, 2: A, 3: B})
    with captiondb.ColumnWriter("scores.lmdb") as writer:
        writer.add_batch([1, 2, 3], score=[9, 9, 1])
    with command("a.lmdb", "--join", "scores.lmdb", "--where", "score > 5") as (_, url):
        page = visit(url + "duplicates")
        assert "--where=score > 5" in page.inner_text("#facts")
        assert cleaned(page) == [1]


def test_a_photograph_is_kept_over_its_copies_and_the_cards_say_why(visit, serve, data):
    original = min((data / "coco/val2017").iterdir()).read_bytes()
    whole = pillow_image(original)
    records = [(kind, make(whole), ["a"] * count) for kind, (make, count, _) in COPIES.items()]
    captiondb.pack([*records, ("original", original, ["a"] * 5)], "a.lmdb", codec="copy")
    page = visit(serve("a.lmdb") + "duplicates")
    assert texts(page, ".stays .id") == ["original"] and cleaned(page) == ["original"]
    facts = texts(page, ".card .detail + .detail span")
    assert facts[:4] == [
        *("5 captions", f"{size_text(len(original))} jpeg"),
        *("6 captions", f"{size_text(len(records[0][1]))} jpeg"),
    ]


def test_a_damaged_dataset_is_to_be_salvaged_first(visit, serve, tmp_path):
    records = [(i, image, ["a"], {"note": f"of {i}."}) for i, image in enumerate([A, A, A, B, C])]
    damaged(path := tmp_path / "a.lmdb", records, b"of 0.", B[-200:])
    page = visit(serve(path) + "duplicates")
    assert texts(page, ".cleaning h2") == ["Salvage it first"]
    assert not page.locator("a[download], .choice input:enabled").count()
    assert cleaned(visit(serve(salvaged(page.inner_text(".command"))) + "duplicates")) == [1, 4]


def test_the_file_to_salvage_may_be_a_joined_one(visit, serve, tmp_path):
    packed("a.lmdb", {1: A, 2: A, 3: B})
    with captiondb.ColumnWriter("notes.lmdb") as writer:
        writer.add_batch([1, 2, 3], note=["first", "second", "to be damaged"])
    flip_byte_in(tmp_path / "notes.lmdb", b"to be damaged")
    for where in [], ["note!=x"]:
        page = visit(serve("a.lmdb", joins=JoinFlags(["notes.lmdb"], where)) + "duplicates")
        [line] = texts(page, ".command")
        assert line == "captiondb verify notes.lmdb --salvage notes-salvaged.lmdb"
    joins = JoinFlags([salvaged(line)], missing="drop")
    assert cleaned(visit(serve("a.lmdb", joins=joins) + "duplicates")) == [1]


def test_a_dataset_that_has_lost_a_shard_is_to_be_salvaged_too(visit, serve, tmp_path):
    packed("shards", {1: B, 2: A, 3: A, 4: C}, shard_size=1)
    min((tmp_path / "shards").glob("shard-*")).unlink()
    advice = visit(serve("shards") + "duplicates").inner_text("[role=alert] p")
    assert "is missing" in advice and "503" in visit.errors.pop()
    path = salvaged(advice.rpartition(": ")[2])
    assert cleaned(visit(serve(path) + "duplicates")) == [2, 4]


def test_datasets_on_s3_are_cleaned(visit, serve, s3):
    packed(s3.folder / "train", {1: A, 2: B, 3: halved(C), 4: C}, shard_size="50kB")
    packed(s3.folder / "val.lmdb", {"a": halved(A)})
    assert cleaned(visit(serve(f"{s3.url}/train", f"{s3.url}/val.lmdb") + "leaks")) == [2, 4]
