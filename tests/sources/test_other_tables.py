"""Tables as pandas, spreadsheets and Hugging Face save them."""

import sys

import lmdb
import pytest

from tests.sources.support import A, B, Read, hashed, json_lines, refusal, warned, write

COLUMNS = {"file_name": ["a.jpg", "b.jpg"], "caption": ['A "kite",\nred', "=NA"], "n": [1, 2]}
RECORDS = {"a.jpg": (A, ['A "kite",\nred']), "b.jpg": (B, ["=NA"])}


@pytest.fixture
def root(tmp_path):
    return write(tmp_path, {"images/a.jpg": A, "images/b.jpg": B})


@pytest.mark.parametrize("orient", [None, "index", "split", "table", "records", "lists", "by name"])
def test_every_layout_of_pandas_json(root, orient):
    frame = pytest.importorskip("pandas").DataFrame(COLUMNS)
    if orient == "lists":
        content = frame.to_dict("list")
    else:
        by_name = orient == "by name"
        content = (
            frame.set_index("file_name").to_json() if by_name else frame.to_json(orient=orient)
        )
    read = Read(write(root, {"t.json": content}))
    assert (read.records, read.extras["b.jpg"]["n"]) == (RECORDS, 2)


@pytest.mark.parametrize("suffix", ["jsonlines", "ndjson", "jl"])
def test_json_lines_by_their_other_suffixes(root, suffix):
    write(root, {f"t.{suffix}": json_lines({"image": "a.jpg", "text": "x"})})
    assert Read(root).records == {"a.jpg": (A, ["x"])}


def workbook(path, **sheets):
    book = pytest.importorskip("openpyxl").Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
            for cell in sheet[sheet.max_row]:
                cell.data_type = "s" if isinstance(cell.value, str) else cell.data_type
    book.save(path)


def test_a_spreadsheet_with_a_title_and_a_sheet_of_notes(root, logs):
    pytest.importorskip("python_calamine")
    rows = [["My captions"], [None], list(COLUMNS), *zip(*COLUMNS.values(), strict=True)]
    workbook(root / "t.xlsx", Notes=[["Made in May"]], Data=rows)
    write(root, {"~$t.xlsx": b"\x05owner"})
    for source in (root, root / "t.xlsx"):
        read = Read(source)
        assert (read.records, read.extras["b.jpg"]) == (RECORDS, {"n": 2})
    assert warned(logs, "not read: Notes")
    assert Read(write(root, {"t.csv": "a.jpg,x\n"})).captions == {"a.jpg": ["x"]}
    assert warned(logs, "Not read: t.xlsx")


@pytest.mark.parametrize("names", [("Train", "Test"), ("Sheet1", "Sheet2")])
def test_one_of_several_sheets_is_named_with_split(root, names):
    pytest.importorskip("python_calamine")
    workbook(root / "t.xlsx", **{names[0]: [["a.jpg", "x"]], names[1]: [["b.jpg", "y"]]})
    assert "--split" in refusal(root)
    assert Read(root, split=names[1]).captions == {"b.jpg": ["y"]}
    assert Read(root, split="all").captions == {"a.jpg": ["x"], "b.jpg": ["y"]}


def test_a_spreadsheet_that_cannot_be_read_is_not_passed_over(root, monkeypatch):
    assert "t.xlsx" in refusal(write(root, {"t.xlsx": b"PK\x03\x04 cut short"}))
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    assert all(part in refusal(root) for part in ("t.xlsx", "CSV", "[excel]"))


def test_arrow_streams_and_files_with_their_splits(tmp_path):
    pyarrow = pytest.importorskip("pyarrow")
    for name, image, opener in (
        ("train/data-00000-of-00001.arrow", A, pyarrow.ipc.new_stream),
        ("train/cache-1f2e.arrow", B, pyarrow.ipc.new_stream),
        ("test/data.arrow", B, pyarrow.ipc.new_file),
    ):
        table = pyarrow.table({"image": [{"bytes": image, "path": None}], "text": ["x"]})
        with opener(sink := pyarrow.BufferOutputStream(), table.schema) as writer:
            writer.write_table(table)
        write(tmp_path, {name: sink.getvalue().to_pybytes()})
    assert "--split" in refusal(tmp_path)
    assert Read(tmp_path, split="train").records == {hashed(A): (A, ["x"])}
    assert Read(tmp_path, split="test").records == {hashed(B): (B, ["x"])}
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-30])
    assert "cannot be read as Arrow" in refusal(tmp_path / name)


@pytest.mark.parametrize(
    "content",
    [
        {"image_urls": ["http://example.org/1.jpg"], "captions": ["x"]},
        {"https://example.org/1.jpg": "x"},
        [{"images": ["https://example.org/1.jpg"], "text": "x"}],
        {"annotations": [{"image_id": "k", "url": "https://example.org/1", "caption": "x"}]},
        {"images": [{"id": 1, "file_name": "http://example.org/1.jpg"}], "annotations": []},
        "https://example.org/1.jpg\nhttps://example.org/2.jpg\n",
    ],
)
def test_urls_in_any_layout_point_to_img2dataset(tmp_path, content):
    name = "urls.txt" if isinstance(content, str) else "t.json"
    assert "img2dataset" in refusal(write(tmp_path, {name: content}))


@pytest.mark.parametrize("key", [b"image-000000001", b"0"])
def test_another_tools_lmdb_is_called_that(tmp_path, key):
    with lmdb.open(str(tmp_path / "train.lmdb")) as other, other.begin(write=True) as writing:
        writing.put(key, A)
    for source in (tmp_path, tmp_path / "train.lmdb", tmp_path / "train.lmdb/data.mdb"):
        assert all(part in refusal(source) for part in ("is an LMDB file", "its own tool"))


def test_a_folder_of_what_cannot_be_read_names_its_files(tmp_path):
    assert "Not read: a.tfrecord" in refusal(write(tmp_path, {"a.tfrecord": b"\0"}))
