"""CSV and its kin, as people save them."""

import csv
import gzip
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.sources.support import A, B, Read, refusal, write

CLEAN = "image,caption\na.jpg,A café in the rain\nb.jpg,Two dogs\na.jpg,“Wet” chairs\n"
EXPECTED = {"a.jpg": (A, ["A café in the rain", "“Wet” chairs"]), "b.jpg": (B, ["Two dogs"])}
BODY = CLEAN.partition("\n")[2]


@pytest.fixture
def table(tmp_path):
    def make(content, name="captions.csv"):
        return write(tmp_path, {"images/a.jpg": A, "images/b.jpg": B, name: content}) / name

    return make


SAVED = {
    "clean": CLEAN,
    **{e: CLEAN.encode(e) for e in ("utf-8-sig", "utf-16", "utf-32")},
    "big-endian": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "gzip": gzip.compress(CLEAN.encode("utf-16")),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN[:-1],
    **{repr(s): CLEAN.replace(",", s) for s in (";", "\t", "|", ", ", " | ")},
    "declared": "sep=;\n" + CLEAN.replace(",", ";"),
    "header case": " Image Name , CAPTION \n" + BODY,
    "unknown name for the image": "foto,caption\n" + BODY,
    "openclip": ("filepath,title\n" + BODY).replace(",", "\t"),
    "title": "Captions, as of May\n\n" + CLEAN,
    "title in brackets": "[draft] captions\n" + CLEAN,
    "padded title": "Captions,\n,\n" + CLEAN,
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,\n  \n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "rows end in a separator": "image,caption\n" + BODY.replace("\n", ",\n"),
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "joined files": CLEAN.replace("b.jpg", "\ufeffimage,caption\nb.jpg"),
    "no header": BODY,
    "title and no header": "My captions\n" + BODY,
    "caption first": "".join("{1}\t{0}\n".format(*r.split(",")) for r in BODY.splitlines()),
    "flickr8k tokens": BODY.replace(",", "#0\t"),
    **{f"name{s}caption": BODY.replace(",", s) for s in (" ", " : ", ": ", ":", " - ", " => ")},
    "colons and a header": CLEAN.replace(",", " : "),
    "flickr8k-cn": BODY.replace(",", "#zhc#0 "),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(table, name):
    path = table(SAVED[name])
    for source in (path, path.parent):
        read = Read(source)
        assert (read.records, read.skips) == (EXPECTED, [])
        assert read.extras == {"a.jpg": {}, "b.jpg": {}}


@pytest.mark.parametrize(
    ("cell", "caption"),
    [
        ('"one\ntwo"', "one\ntwo"),
        ('"one\n\n""two"", three"', 'one\n\n"two", three'),
        ('"one\nsee c.jpg, then"', "one\nsee c.jpg, then"),
        ('"tags:\nc.jpg,d.jpg\nend"', "tags:\nc.jpg,d.jpg\nend"),
        ('"one\nb.jpg,two"', "one\nb.jpg,two"),
        ('"Stop" says the sign', '"Stop" says the sign'),
        ('"never closed', '"never closed'),
        ('a 12" pizza', 'a 12" pizza'),
        ("red, white, and blue", "red, white, and blue"),
        ('he said,"hello"', 'he said,"hello"'),
        ("ends in a comma,", "ends in a comma,"),
        (" spaces of its own ", " spaces of its own "),
        *[(text, text) for text in ("NA", "null", "None", "nan", "007", "[a sign]", "#1 dad")],
    ],
)
def test_a_caption_is_kept_as_written_and_takes_no_other_row_with_it(table, cell, caption):
    read = Read(table(f'image,caption\na.jpg,{cell}\nb.jpg,a sign says "go"\nb.jpg,plain\n'))
    assert read.captions == {"a.jpg": [caption], "b.jpg": ['a sign says "go"', "plain"]}


def test_an_open_quote_does_not_reach_to_the_inch_mark_of_a_later_row(table):
    read = Read(table('a.jpg#0\t"open\nb.jpg#0\tmiddle\nb.jpg#1\ta pizza of 12"\n'))
    assert read.captions == {"a.jpg": ['"open'], "b.jpg": ["middle", 'a pizza of 12"']}


@settings(max_examples=150)
@given(
    st.lists(st.text("ab é,;|\t\"\n'\\", min_size=1).filter(str.strip), min_size=1, max_size=6),
    st.sampled_from(",;|\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_pythons_csv_writes_is_read_back(tmp_path_factory, captions, separator, quoting):
    text = io.StringIO()
    rows = [("image", "caption"), ("b.jpg", "first"), *(("a.jpg", text) for text in captions)]
    csv.writer(text, delimiter=separator, quoting=quoting).writerows(rows)
    root = write(tmp_path_factory.getbasetemp() / "written", {"t.csv": text.getvalue()})
    assert Read(root / "t.csv").captions == {"b.jpg": ["first"], "a.jpg": captions}


@pytest.mark.parametrize("header", ["image_name| comment_number| comment\n", ""])
def test_a_flickr30k_row_that_lacks_its_second_bar(table, header):
    rows = "a.jpg| 0| A dog , wet .\na.jpg| 4   A dog runs across the grass .\nb.jpg| 0| A | B\n"
    read = Read(table(header + rows + "b.jpg| 1| Two\n"))
    expected = ["A dog , wet .", "A dog runs across the grass ."]
    assert read.captions == {"a.jpg": expected, "b.jpg": ["A | B", "Two"]}
    assert [list(note.values()) for note in read.extras["a.jpg"]["captions"]] == [[0], [4]]


def test_a_row_for_a_name_with_a_further_suffix_is_missing_and_not_its_neighbours(table):
    read = Read(table("a.jpg.1#0\tstray\na.jpg#0\town\n", "Flickr8k.token.txt"))
    assert read.records == {"a.jpg.1": (None, ["stray"]), "a.jpg": (A, ["own"])}


def test_seven_captions_stay_seven_and_an_empty_cell_is_none(table):
    captions = [f"caption {number % 6}" for number in range(7)]
    read = Read(table("image,caption\nb.jpg,\n" + "".join(f"a.jpg,{c}\n" for c in captions)))
    assert read.captions == {"b.jpg": [], "a.jpg": captions}


def test_a_row_with_two_readings_is_listed_with_its_line(table):
    read = Read(table("image,author,caption\na.jpg,Ann Lee,A dog\nb.jpg,Lee, Bo,A cat\n,Al,Hi\n"))
    assert read.captions == {"a.jpg": ["A dog"]}
    assert [(skip.where[-6:], skip.reason[:17]) for skip in read.skips] == [
        ("line 3", "it has 4 cells fo"),
        ("line 4", "it names no image"),
    ]


def test_padding_goes_from_a_table_that_quotes_only_some_cells(table):
    for row in ('a.jpg, "x, y"', 'a.jpg," x, y"'):
        read = Read(table(f"image,caption\n{row}\nb.jpg, z\0\n"))
        assert read.captions == {"a.jpg": ["x, y"], "b.jpg": ["z\0"]}


def test_a_total_is_listed_and_changes_no_columns_type(table):
    read = Read(table("image_id,image,caption,n\n7,a.jpg,x,1\n8,b.jpg,y,2\nTotal,,,3\nEnd\n"))
    assert read.extras == {7: {"n": 1}, 8: {"n": 2}}
    assert [skip.where[-6:] for skip in read.skips] == ["line 4", "line 5"]


def test_an_unquoted_comma_before_a_column_of_numbers(table):
    read = Read(table("image,caption,score\na.jpg,A dog,0.5\nb.jpg,red, blue,2\n"))
    assert read.captions["b.jpg"] == ["red, blue"]
    assert read.extras == {"a.jpg": {"score": 0.5}, "b.jpg": {"score": 2.0}}


def test_fields_go_to_the_image_or_to_its_captions(table):
    rows = "a.jpg,x,007,3,en\na.jpg,y,007,3,fr\nb.jpg,z,12,4,en\n"
    assert Read(table("image,caption,zip,label,lang\n" + rows)).extras == {
        "a.jpg": {"zip": "007", "label": 3, "captions": [{"lang": "en"}, {"lang": "fr"}]},
        "b.jpg": {"zip": "12", "label": 4, "captions": [{"lang": "en"}]},
    }


@pytest.mark.parametrize(
    ("column", "cells", "ids"),
    [
        ("image_id", ("7", "8", "7"), [7, 8]),
        ("image_id", ("007", "8", "007"), ["007", "8"]),
        ("image_id", ("7.0", "8.0", "7.0"), [7, 8]),
        ("id", ("7", "8", "7"), [7, 8]),
        ("id", ("1", "2", "3"), ["a.jpg", "b.jpg"]),  # These number the rows.
    ],
)
def test_ids(table, column, cells, ids):
    rows = "{},a.jpg,x\n{},b.jpg,y\n{},a.jpg,z\n".format(*cells)
    read = Read(table(f"{column},image,caption\n{rows}"))
    assert read.captions == dict(zip(ids, (["x", "z"], ["y"]), strict=True))
    assert list(map(type, read.captions)) == list(map(type, ids))


def test_two_images_with_one_id_are_both_named_and_a_flag_settles_it(table):
    path = table("image_id,image,caption\n7,a.jpg,x\n7,b.jpg,y\n")
    assert all(part in refusal(path) for part in ("id 7", "a.jpg and b.jpg", "--id-column"))
    assert list(Read(path, id_column="image").records) == ["a.jpg", "b.jpg"]
    assert Read(path, id_column="@position").records == {0: (A, ["x"]), 1: (B, ["y"])}


def test_several_captions_in_one_row(table):
    numbered = table("image,caption_1,caption_2\na.jpg,x,y\nb.jpg,z,\n")
    assert Read(numbered).captions == {"a.jpg": ["x", "y"], "b.jpg": ["z"]}
    listed = table('filename,raw\na.jpg,"[""x"", ""y, z""]"\nb.jpg,"[\'it\\\'s\']"\n')
    assert Read(listed).captions == {"a.jpg": ["x", "y, z"], "b.jpg": ["it's"]}


def test_ambiguous_columns_are_refused_and_flags_settle_them(table):
    path = table("file,desc_en,desc_fr\na.jpg,A dog,Un chien\n")
    assert "(found: file, desc_en, desc_fr). Name one with --caption-column" in refusal(path)
    read = Read(path, caption_column="DESC FR")
    assert (read.captions, read.extras) == (
        {"a.jpg": ["Un chien"]},
        {"a.jpg": {"desc_en": "A dog"}},
    )
    assert Read(path, caption_column="2,desc_fr").captions == {"a.jpg": ["A dog", "Un chien"]}
    assert "no column 'nope'" in refusal(path, caption_column="nope")

    path = table("before,after,caption\na.jpg,b.jpg,x\n")
    assert "(found: before, after). Name one with --image-column" in refusal(path)
    assert Read(path, image_column="after").records == {"b.jpg": (B, ["x"])}


@pytest.mark.parametrize(
    "content",
    [
        "a very typical bus station\thttp://example.org/a.jpg\nsierra, stunning\thttp://example.org/b",
        "url,caption\nhttps://example.org/a.jpg,x\n",
        "id,image,caption\n1,https://example.org/a.jpg,x\n",
    ],
)
def test_a_table_of_urls_says_to_use_img2dataset(tmp_path, content):
    write(tmp_path, {"Train_GCC-training.tsv": content})
    assert "img2dataset" in refusal(tmp_path / "Train_GCC-training.tsv")
    assert "img2dataset" in refusal(tmp_path)


@pytest.mark.parametrize("mark", ["\t", " "])
def test_a_captions_number_goes_from_a_name_without_a_suffix(tmp_path, mark):
    text = f"p_1#0{mark}A dog\np_1#1{mark}A pup\np_2#0{mark}A cat\n"
    write(tmp_path, {"human-written-caption.txt": text, "all/p_1.jpg": A, "all/p_2.jpg": B})
    assert Read(tmp_path).records == {"p_1": (A, ["A dog", "A pup"]), "p_2": (B, ["A cat"])}


@pytest.mark.parametrize("at", [0, 127, 128, 300])
@pytest.mark.parametrize("odd", ['"two\nlines"', '"open', "a, comma", ""])
def test_an_odd_row_reads_the_same_wherever_it_lies_in_a_long_table(table, at, odd):
    cells = [f'"row, {number}"' for number in range(400)]
    cells[at] = odd
    read = Read(table("image,caption\n" + "".join(f"{n}.jpg,{c}\n" for n, c in enumerate(cells))))
    expected = {f"{number}.jpg": [f"row, {number}"] for number in range(400)}
    expected[f"{at}.jpg"] = [odd[1:-1] if "lines" in odd else odd] if odd else []
    assert (read.captions, read.skips) == (expected, [])


@pytest.mark.parametrize("names", [("my a.jpg", "my b.jpg"), ("1000_a", "1000_b")])
def test_a_name_and_a_colon_before_captions_with_marks_of_their_own(tmp_path, names):
    captions = ["Red, white: and - blue; see c.jpg", "- one | two"]
    text = "".join(f"{name} : {caption}\n" for name, caption in zip(names, captions, strict=True))
    files = {f"{n.removesuffix('.jpg')}.jpg": image for n, image in zip(names, (A, B), strict=True)}
    read = Read(write(tmp_path, files | {"captions.txt": text}))
    assert list(read.records.values()) == [(A, captions[:1]), (B, captions[1:])]


@pytest.mark.parametrize(
    "spell",
    [str, tuple, np.array, lambda c: list(np.array(c)), lambda c: repr(np.array(c, object))],
)
def test_lists_as_python_and_numpy_print_them(table, spell):
    captions = ["It's a dog, 'Rex' " + "and so on " * 6, 'A "cat" [1]', "array \\ np.str_"]
    csv.writer(text := io.StringIO()).writerows([("image", "text"), ("a.jpg", spell(captions))])
    assert Read(table(text.getvalue())).captions == {"a.jpg": captions}


@pytest.mark.parametrize(
    "odd", ["1.10", "007", "1e5", "+3", "-0", "0.1234567890123456789", "9" * 25, "0.00001"]
)
def test_a_column_stays_text_unless_every_number_survives_the_round_trip(table, odd):
    rows = "".join(f"{n}.jpg,x,1.5,{n}\n" for n in range(400))
    extras = Read(table(f"image,caption,v,n\n{rows}b.jpg,y,{odd},0.25\n")).extras
    assert (extras["7.jpg"], extras["b.jpg"]) == ({"v": "1.5", "n": 7}, {"v": odd, "n": 0.25})


@pytest.mark.parametrize("style", [{}, {"doublequote": False, "escapechar": "\\"}])
@pytest.mark.parametrize("header", [[], [("image", "caption")]])
def test_captions_over_several_lines_that_look_like_tables(table, style, header):
    captions = [
        'Say "hi", \\o/\nb.jpg,two',
        "a;b\nc.jpg;d\ne.jpg;f\ng.jpg;h",
        "line\n" * 400 + "end",
    ]
    csv.writer(text := io.StringIO(), **style).writerows(header + [("a.jpg", c) for c in captions])
    assert Read(table(text.getvalue())).captions == {"a.jpg": captions}


def test_a_table_may_open_with_rows_that_have_no_image(table):
    rows = "".join(f"t{number},,Four.\n" for number in range(400))
    read = Read(table(f"id,foto,caption\n{rows}k,a.jpg,x\n"))
    assert (read.records, len(read.skips)) == ({"k": (A, ["x"])}, 400)
