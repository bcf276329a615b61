"""Nothing stands in for a table that cannot be read, and no mark of a split or a mask is missed."""

import io

import pytest
from PIL import Image

from captiondb import LmdbReader, pack
from tests.sources.support import Read, jpeg, json_lines, refusal, write

PICTURES = {f"{n}.jpg": jpeg(n) for n in range(6)}


def caption(n):
    return f"Un café sur la table numéro {n}"


def table(numbers, header="caption", text=caption, **columns):
    lines = [",".join(["image", header, *columns])]
    for n in numbers:
        cells = [str(values[n % len(values)]) for values in columns.values()]
        lines.append(",".join([f"{n}.jpg", text(n), *cells]))
    return "\n".join(lines) + "\n"


def captions(*numbers):
    return {f"{n}.jpg": [caption(n)] for n in numbers}


@pytest.mark.parametrize(
    ("train", "cure"),
    [(table(range(4)).encode("cp1252"), "--encoding"), (table(range(4), "Légende"), "--caption")],
)
def test_a_split_that_cannot_be_read_is_not_passed_over(tmp_path, train, cure):
    write(tmp_path, PICTURES | {"train.csv": train, "test.csv": table([4, 5])})
    assert "has the splits train, test" in refusal(tmp_path)
    assert cure in refusal(tmp_path, split="train") and cure in refusal(tmp_path, split="all")
    assert Read(tmp_path, split="test").captions == captions(4, 5)


@pytest.mark.parametrize(
    "others",
    [
        {"old.csv": table(range(6), "title", "An old title number {}".format)},
        {f"{n}.txt": f"Text that a scanner saw {n}" for n in range(6)},
    ],
)
def test_no_other_text_stands_in_for_captions_that_do_not_decode(tmp_path, others):
    write(tmp_path, PICTURES | others | {"captions.csv": table(range(6)).encode("cp1252")})
    assert "captions.csv" in refusal(tmp_path)
    assert Read(tmp_path / "captions.csv", encoding="cp1252").captions == captions(*range(6))


def test_files_that_plainly_hold_no_captions_are_passed_over(tmp_path):
    urls = "".join(f"http://localhost/{name}\n" for name in PICTURES)
    others = {"labels.csv": table(range(6), "label", str), "urls.txt": urls}
    others["notes.txt"] = "Données à voir".encode("cp1252")
    write(tmp_path / "a", PICTURES | others | {"mine.csv": table(range(6))})
    assert Read(tmp_path / "a").captions == captions(*range(6))
    assert "--no-captions" in refusal(write(tmp_path / "b", PICTURES | {"urls.txt": urls}))


@pytest.mark.parametrize(
    "tables",
    [
        {"labels.csv": table(range(6), "label", str, split=["train", "test"])},
        {"train.csv": table([0, 2, 4], "label", str), "test.csv": table([1, 3, 5], "label", str)},
    ],
)
def test_pictures_alone_keep_the_splits_of_their_tables(tmp_path, tables):
    write(tmp_path, PICTURES | tables)
    assert "has the splits" in refusal(tmp_path, no_captions=True)
    alone = Read(tmp_path, no_captions=True, split="train")
    assert alone.captions == {"0.jpg": [], "2.jpg": [], "4.jpg": []}


@pytest.mark.parametrize(
    "column",
    [
        {"dataset": ["train2014", "val2014"]},
        {"type": ["train", "test", "train", "val", "train", "unused"]},
        {"mode": ["train", "testA", "train", "testB"]},
        {"is_test": ["F", "T"]},
        {"in_train": [True, False]},
        {"test_set": [0, 1]},
    ],
)
def test_a_column_of_splits_is_known_by_what_it_holds(tmp_path, column):
    write(tmp_path, PICTURES | {"a.csv": table(range(6), **column)})
    assert f"marked in {next(iter(column))!r}" in refusal(tmp_path)
    assert Read(tmp_path, split="train").captions == captions(0, 2, 4)


@pytest.mark.parametrize("column", [{"valid": [True, True, False]}, {"kind": ["train", "bus"]}])
def test_a_flag_of_quality_or_a_class_is_no_split(tmp_path, column):
    write(tmp_path, PICTURES | {"a.csv": table(range(6), **column)})
    assert Read(tmp_path).captions == captions(*range(6))


def in_folders(root, folders):
    files = {f"{folder}/{n}.jpg": jpeg(n) for n, folder in enumerate(folders)}
    return write(root, files | {f"{name[:-4]}.txt": caption(0) for name in files})


@pytest.mark.parametrize(
    "folders", [("traindata", "testdata"), ("trainimages", "valimages"), ("1_train", "2_holdout")]
)
def test_folders_of_splits_are_not_joined(tmp_path, folders):
    assert "has the splits" in refusal(in_folders(tmp_path, folders))
    assert list(Read(tmp_path, split="train").captions) == [f"{folders[0]}/0.jpg"]


@pytest.mark.parametrize("concept", ["20_test", "10_flux dev style", "10_val kilmer"])
def test_kohyas_concepts_are_no_splits(tmp_path, concept):
    assert len(Read(in_folders(tmp_path, [concept, "1_reg"])).items) == 2


def test_the_hubs_shards_name_their_splits_in_any_words(tmp_path):
    pandas = pytest.importorskip("pandas")
    pytest.importorskip("pyarrow")
    for n, split in enumerate(["train", "unseen"]):
        frame = pandas.DataFrame({"image": [jpeg(n)], "caption": [caption(n)]})
        frame.to_parquet(tmp_path / f"{split}-00000-of-00001.parquet")
    assert "has the splits train, unseen" in refusal(tmp_path)
    assert list(Read(tmp_path, split="train").captions.values()) == [[caption(0)]]


def test_the_suggested_split_keeps_what_has_no_mark(tmp_path):
    write(tmp_path, PICTURES | {"a.csv": table(range(6), split=["train", "", "test"])})
    assert "--split train+unmarked," in refusal(tmp_path)
    assert Read(tmp_path, split="train+unmarked").captions == captions(0, 1, 3, 4)


def test_a_captions_licence_is_no_caption(tmp_path):
    licences = [f"Creative Commons Attribution {n}.0 Generic licence" for n in (2, 4)]
    write(tmp_path, PICTURES | {"a.csv": table(range(6), "description", caption_license=licences)})
    assert Read(tmp_path).captions == captions(*range(6))


def png(mode):
    file = io.BytesIO()
    Image.new(mode, (24, 16)).save(file, "PNG")
    return file.getvalue()


@pytest.mark.parametrize("mask", ["images/{}.png", "images/mask_{}.png", "annotations/{}.png"])
def test_masks_are_no_records_however_they_lie(tmp_path, mask):
    files = {f"images/{name}": data for name, data in PICTURES.items()}
    for n in range(6):
        files |= {f"images/{n}.txt": caption(n), mask.format(n): png("L")}
    assert list(Read(write(tmp_path, files)).captions) == [f"images/{name}" for name in PICTURES]


def test_a_class_that_is_called_masks_is_kept(tmp_path):
    files = {"hats/1.jpg": jpeg(1), "masks/1.jpg": jpeg(2)}
    assert list(Read(write(tmp_path, files)).captions) == list(files)


def test_a_dry_runs_settings_keep_captions_under_two_names(tmp_path):
    rows = ({"image": f"{n}.jpg", "text" if n % 2 else "caption": caption(n)} for n in range(6))
    source = write(tmp_path / "in", PICTURES | {"a.jsonl": json_lines(*rows)})
    write(tmp_path, {"a.toml": str(pack(source, dry_run=True))})
    pack(source, tmp_path / "a.lmdb", config=tmp_path / "a.toml")
    packed = {one.image_id: one.captions for one in LmdbReader(tmp_path / "a.lmdb").records()}
    assert packed == captions(*range(6))


def test_positions_keep_apart_the_dicts_of_one_file(tmp_path):
    write(tmp_path, PICTURES)
    rows = [{"image": str(tmp_path / f"{n % 2}.jpg"), "caption": caption(n)} for n in range(4)]
    assert Read(rows, id_column="@position").captions == {n: [caption(n)] for n in range(4)}
