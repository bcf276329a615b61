"""Which column is taken, and how a flag reaches any other."""

import base64
import json

import pytest

from tests.sources.support import A, B, Read, json_lines, refusal, tar_bytes, warned, write

ONE, TWO = "A red kite over a beach.", "Two dogs asleep on a porch."
OTHERS = ["Written by someone else entirely.", "And so was this other one."]
RECORDS = [(A, [ONE]), (B, [TWO])]


@pytest.fixture
def table(tmp_path):
    def make(content, name="t.json"):
        return write(tmp_path, {"a.jpg": A, "b.jpg": B, name: content}) / name

    return make


def rows(**columns):
    columns = {"image": ["a.jpg", "b.jpg"]} | columns
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        *[("blip_caption", name) for name in ("title", "prompt", "alt", "description", "comment")],
        *[(name, "title") for name in ("caption_en", "caption_1", "longCaption", "recaption")],
        *[(name, "prompt") for name in ("response", "completion", "answer", "output")],
        *[("description", name) for name in ("negative_caption", "caption_prompt")],
        ("answer", "question"),
        ("prompt", "negative_prompt"),
    ],
)
def test_a_caption_is_stronger_than_a_title_or_a_prompt(table, right, wrong, logs):
    columns = {wrong: OTHERS, right: [ONE, TWO], "caption_model": ["blip", "git"]}
    assert list(Read(table(rows(**columns))).records.values()) == RECORDS
    assert warned(logs, "Not taken as captions", repr(wrong))


@pytest.mark.parametrize(
    "names",
    [("title", "summary"), ("prompt", "gpt4v"), ("old_caption", "new_caption"), ("answer", "alt")],
)
def test_two_likely_columns_are_refused(table, names):
    path = table(rows(**dict(zip(names, (OTHERS, [ONE, TWO]), strict=True))))
    assert f"(found: {', '.join(names)}). Name one with --caption-column" in refusal(path)
    assert list(Read(path, caption_column=names[1]).records.values()) == RECORDS


def test_a_title_is_not_taken_over_a_caption_inside_another_column(table):
    path = table(rows(title=OTHERS, result=[{"caption": ONE}, {"caption": TWO}]))
    assert "(found: title, result.caption)" in refusal(path)


def test_urls_inside_objects_point_to_img2dataset(table):
    photos = [{"url": f"https://example.invalid/{name}.jpg"} for name in "ab"]
    assert "img2dataset" in refusal(table(rows(image=photos, caption=[ONE, TWO])))


@pytest.mark.parametrize("column", ["caption_column", "image_column", "id_column"])
@pytest.mark.parametrize("dotted", [False, True])
def test_a_flag_wins_wherever_its_column_first_appears(table, column, dotted):
    value = {"caption_column": TWO, "image_column": "b.jpg", "id_column": "k"}[column]
    early = [{"image": "a.jpg", "text": "x", "meta": {"n": 1}}] * 500
    late = {"image": "b.jpg", "text": TWO, "late": value, "meta": {"late": value}}
    flags = {column: "meta.late" if dotted else "late"}
    path = table(json_lines(*early, late), "t.jsonl")
    assert list(Read(path, **flags).records.values())[-1] == (B, [TWO])
    assert "no column 'never'" in refusal(path, **{column: "never"})


def test_so_it_does_in_a_stream():
    stream = iter([{"jpg": A, "txt": "x"}] * 50 + [{"jpg": B, "txt": "y", "late": TWO}])
    assert Read(stream, caption_column="late").items[-1].captions == [TWO]


FRAMES = [{"file": "a.jpg", "said": ONE}, {"file": "b.jpg", "said": TWO}]
NESTED = {
    "objects": (
        [{"of": {"file": one["file"]}, "meta": {"en": {"long": one["said"]}}} for one in FRAMES],
        "of.file",
        "meta.en.long",
    ),
    "lists": (
        rows(regions=[[{"phrase": t}, {"x": 1}] for t in (ONE, TWO)]),
        None,
        "regions.phrase",
    ),
    "json in a cell": (rows(meta=[json.dumps({"en": t}) for t in (ONE, TWO)]), None, "meta.en"),
    "a dot in a name": (rows(**{"v1.5": [{"en": ONE}, {"en": TWO}]}), None, "v1.5.en"),
    "rows inside a row": ([{"video": 1, "frames": FRAMES}], "frames.file", "frames.said"),
    "a wrapper": ({"data": {"items": FRAMES}}, "data.items.file", "data.items.said"),
    "one of two lists": ({"images": [{"id": 1}], "notes": FRAMES}, "file", "said"),
    "a map": ({one["file"]: {"m": {"en": one["said"]}} for one in FRAMES}, None, "m.en"),
    "coco": (
        {
            "images": [{"id": i, "of": {"file": one["file"]}} for i, one in enumerate(FRAMES)],
            "annotations": [{"image_id": i, "m": {"en": t}} for i, t in enumerate((ONE, TWO))],
        },
        "of.file",
        "m.en",
    ),
}


@pytest.mark.parametrize("layout", NESTED)
def test_a_dotted_name_reaches_into_objects_and_lists(table, layout):
    content, image, caption = NESTED[layout]
    read = Read(table(content), image_column=image, caption_column=caption)
    assert (list(read.records.values()), read.skips) == (RECORDS, [])


def test_it_does_so_in_a_csv_and_in_a_tar(table):
    path = table('image,meta\na.jpg,"{""en"": ""x"", ""n"": 1}"\n', "t.csv")
    assert Read(path, caption_column="meta.en").captions == {"a.jpg": ["x"]}
    path = table(tar_bytes({"a.jpg": A, "a.json": {"meta": {"en": "x", "id": 7}}}), "s.tar")
    assert Read(path, caption_column="meta.en", id_column="meta.id").captions == {7: ["x"]}


def test_a_refusal_lists_the_dotted_names(table):
    assert "(found: image, regions.phrase)" in refusal(table(NESTED["lists"][0]))


def test_textcaps_repeats_are_taken_once(table):
    path = table(
        {"data": [{"image": "a.jpg", "caption_str": t, "refs": [ONE, TWO]} for t in (ONE, TWO)]}
    )
    for column in (None, "refs"):
        assert Read(path, caption_column=column).captions == {"a.jpg": [ONE, TWO]}


@pytest.mark.parametrize(
    "spell",
    [
        lambda data: base64.b64encode(data).decode(),
        lambda data: base64.urlsafe_b64encode(data).decode().rstrip("="),
        lambda data: str(base64.b64encode(data)),
        lambda data: base64.encodebytes(data).decode(),
        lambda data: "data:image/jpeg;base64," + base64.b64encode(data).decode(),
        lambda data: str({"bytes": data, "path": None}),
    ],
)
@pytest.mark.parametrize("name", ["t.jsonl", "t.csv", "headless.tsv"])
def test_pictures_written_into_a_table(tmp_path, spell, name):
    cells = [(1, ONE, spell(A)), (2, TWO, spell(B))]
    content = json_lines(*(dict(zip(("id", "text", "b64"), row, strict=True)) for row in cells))
    if name != "t.jsonl":
        mark = "," if name == "t.csv" else "\t"
        lines = [mark.join([str(i), t, '"' + p.replace('"', '""') + '"']) for i, t, p in cells]
        content = "\n".join(["id,caption,image", *lines] if name == "t.csv" else lines)
    assert list(Read(write(tmp_path, {name: content})).records.values()) == RECORDS


def test_a_column_of_questions_is_not_taken_for_its_name_alone(table):
    path = table(rows(text=["Describe this picture."] * 2, label=[ONE, TWO]))
    assert "(found: text, label)" in refusal(path)


def as_source(kind, root, fields):
    """The fields of two pictures, as each kind of source holds them."""
    pictures = {"a": A, "b": B}
    named = dict(zip(pictures, fields, strict=True))
    files = {f"{name}.jpg": image for name, image in pictures.items()}
    sidecars = files | {f"{name}.json": own for name, own in named.items()}
    if kind == "python":
        return [{"image": pictures[name]} | own for name, own in named.items()]
    if kind == "coco":
        images = [{"id": name, "file_name": f"{name}.jpg"} for name in named]
        notes = [{"image_id": name} | own for name, own in named.items()]
        return write(root, files | {"t.json": {"images": images, "annotations": notes}})
    table = json_lines(*({"image": f"{name}.jpg"} | own for name, own in named.items()))
    contents = {"table": files | {"t.jsonl": table}, "tar": {"s.tar": tar_bytes(sidecars)}}
    return write(root, contents.get(kind, sidecars))


@pytest.fixture(params=["table", "sidecars", "tar", "coco", "python"])
def every_kind(request, tmp_path):
    return lambda *fields: as_source(request.param, tmp_path, fields)


def captions_of(source, **options):
    return list(Read(source, **options).captions.values())


@pytest.mark.parametrize("name", ["license", "summary", "Beschreibung"])
def test_a_lone_column_of_text_is_not_taken_for_the_captions(every_kind, name):
    source = every_kind({name: ONE}, {name: TWO})
    assert warned([refusal(source)], name, "--caption-column", "--no-captions")
    assert captions_of(source, caption_column=name) == [[ONE], [TWO]]
    assert captions_of(source, no_captions=True) == [[], []]


def test_two_kinds_of_caption_are_refused_and_a_description_is_not_taken_for_them(every_kind):
    fields = {"short_caption": ONE, "long_caption": TWO, "description": OTHERS[0]}
    assert "(found: short_caption, long_caption)" in refusal(every_kind(fields, fields))


def test_another_caption_field_is_named_and_never_fills_in_for_a_null(every_kind, logs):
    first, second = {"caption": ONE, "long_caption": TWO}, {"caption": None, "text": OTHERS[0]}
    assert captions_of(every_kind(first, second)) == [[ONE], []]
    assert warned(logs, "Not taken as captions", "long_caption")


def test_a_numbered_caption_joins_the_first(every_kind):
    source = every_kind({"caption": ONE, "caption_2": TWO}, {"caption": TWO})
    assert captions_of(source) == [[ONE, TWO], [TWO]]


def test_so_does_one_that_first_appears_late(table):
    late = {"image": "b.jpg", "caption": ONE, "caption_2": TWO}
    assert Read(table([{"image": "a.jpg", "caption": "x"}] * 300 + [late])).captions["b.jpg"] == [
        ONE,
        TWO,
    ]


@pytest.mark.parametrize("empty", ["", " ", [""], "[]"])
def test_an_empty_string_is_no_caption(every_kind, empty):
    assert captions_of(every_kind({"caption": ONE}, {"caption": empty})) == [[ONE], []]


@pytest.mark.parametrize("rare", [json.dumps({"text": [ONE, TWO]}), str([ONE, TWO, float("nan")])])
def test_a_rare_list_or_object_in_a_cell_is_not_packed_as_text(table, rare):
    plain = [{"image": "a.jpg", "caption": "x"}] * 300
    odd = [{"image": "b.jpg", "caption": cell} for cell in (rare, '{"box": [1, 2]}')]
    read = Read(table(plain + odd))
    assert read.captions["b.jpg"] == [ONE, TWO]
    assert ["--caption-column" in skip.reason for skip in read.skips] == [True]


def test_a_flag_finds_the_file_that_has_its_field(table):
    path = table([{"image_hash": "a", "comment": ONE}, {"image_hash": "b", "comment": TWO}])
    assert list(Read(path.parent, image_column="image_hash").records.values()) == RECORDS
