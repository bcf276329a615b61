"""From a name in a table to its file."""

import json
import unicodedata

import pytest

import captiondb
from tests.sources.support import A, B, C, Read, refusal, write, zip_bytes


def listing(*names):
    return "image,caption\n" + "".join(f"{name},caption {i}\n" for i, name in enumerate(names))


@pytest.mark.parametrize(
    "spelling",
    [
        "images/{}",
        "./images//{}",
        "images\\{}",
        "IMAGES/{}",
        "../set/images/{}",
        "ROOT/images/{}",
        "/ROOT/images/{}",
        "file://ROOT/images/{}",
        "/home/someone/else/images/{}",
        "C:\\Users\\me\\set\\images\\{}",
        "data/set/images/{}",
    ],
)
def test_every_spelling_of_a_path_gives_the_same_records(tmp_path, spelling):
    root = tmp_path / "set"
    names = [spelling.replace("ROOT", str(root)).format(name) for name in ("a.jpg", "b.jpg")]
    write(root, {"images/a.jpg": A, "images/b.jpg": B, "t.csv": listing(*names)})
    records = {name.lower(): image for name, (image, _) in Read(root / "t.csv").records.items()}
    assert records == {"images/a.jpg": A, "images/b.jpg": B}


@pytest.mark.parametrize(("on_disk", "written"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_accents_and_the_case_of_a_suffix_do_not_matter(tmp_path, on_disk, written):
    name = unicodedata.normalize(on_disk, "été/café.JPG")
    write(tmp_path, {name: A, "t.csv": listing(unicodedata.normalize(written, "été/café.jpg"))})
    assert Read(tmp_path).records == {"été/café.jpg": (A, ["caption 0"])}


def test_two_spellings_of_one_file_are_one_record(tmp_path):
    write(tmp_path, {"a.jpg": A, "t.csv": listing("a.jpg", "./a.JPG", f"{tmp_path}/a.jpg")})
    assert Read(tmp_path).records == {"a.jpg": (A, ["caption 0", "caption 1", "caption 2"])}


def test_a_missing_image_is_not_replaced_by_its_namesake(tmp_path):
    write(tmp_path, {"cats/1.jpg": A, "1.jpg": C, "t.csv": listing("cats/1.jpg", "dogs/1.jpg")})
    assert [image for image, _ in Read(tmp_path).records.values()] == [A, None]
    flat = Read(tmp_path, images=tmp_path / "cats")
    assert [image for image, _ in flat.records.values()] == [None, None]


def test_two_folders_that_both_fit_are_refused_unless_one_is_named(tmp_path):
    write(tmp_path, {"photos/a.jpg": A, "masks/a.jpg": B, "t.csv": listing("a.jpg")})
    assert all(part in refusal(tmp_path) for part in ("photos/a.jpg", "masks/a.jpg", "--images"))
    assert Read(tmp_path, images=tmp_path / "photos").records["a.jpg"][0] == A
    assert Read((tmp_path / "t.csv").rename(tmp_path / "masks.csv")).records["a.jpg"][0] == B


def test_images_may_be_spread_over_folders_or_lie_beside_the_annotations_folder(tmp_path):
    files = {"images/part1/a.jpg": A, "images/part2/b.jpg": B}
    write(tmp_path, files | {"annotations/t.csv": listing("a.jpg", "b.jpg")})
    assert [image for image, _ in Read(tmp_path / "annotations/t.csv").records.values()] == [A, B]


def test_a_few_images_of_a_long_table_are_found(tmp_path):
    write(tmp_path, {"some/501.jpg": A, "t.csv": listing(*(f"{i}.jpg" for i in range(1000)))})
    assert Read(tmp_path).records["501.jpg"][0] == A


def test_a_dataset_in_one_zip_as_macos_makes_it(tmp_path):
    files = {"set/Images/a.jpg": A, "set/captions.txt": listing("a.jpg"), "set/.DS_Store": b"\0"}
    write(tmp_path, {"set.zip": zip_bytes(files | {"__MACOSX/set/._captions.txt": b"\0"})})
    for source in (tmp_path / "set.zip", tmp_path):
        assert Read(source).records == {"a.jpg": (A, ["caption 0"])}


def test_whatever_is_not_packed_is_counted_and_listed(tmp_path):
    files = {"a.jpg": A, "page.jpg": "<html>404</html>", "other.jpg": B, "._a.jpg": b"\0"}
    root = write(tmp_path / "set", files | {"t.csv": listing("a.jpg", "page.jpg", "gone.jpg", "")})
    report = captiondb.pack(root, tmp_path / "out.lmdb")
    assert (report.count, report.skipped, report.unlisted_files) == (1, 3, 1)

    def listed(kind):
        lines = (tmp_path / f"out.lmdb.{kind}.jsonl").read_text().splitlines()
        return sorted(json.loads(line)["source"].rpartition("/")[2] for line in lines)

    assert listed("skipped") == ["gone.jpg", "page.jpg", "t.csv, line 5"]
    assert listed("unlisted") == ["other.jpg"]


@pytest.mark.parametrize("file", ["{:012}.jpg", "COCO_val2014_{:012}.jpg", "img_{}.png", "{}.jpg"])
@pytest.mark.parametrize("spell", [int, "{:04}".format])
def test_ids_that_the_files_pad_or_prefix(tmp_path, file, spell):
    rows = [{"image_id": spell(number), "caption": "x"} for number in (1, 21, 2)]
    files = {f"images/{file.format(number)}": image for number, image in ((1, A), (21, B), (12, C))}
    read = Read(write(tmp_path, files | {"t.json": rows}))
    assert [image for image, _ in read.records.values()] == [A, B, None]


def test_an_exact_name_is_never_given_up_for_a_prefixed_one(tmp_path):
    files = {"thumb_1.jpg": B, "thumb_2.jpg": B, "full/1.jpg": A}
    read = Read(write(tmp_path, files | {"t.csv": listing("1", "2")}))
    assert [image for image, _ in read.records.values()] == [A, None]


def test_cocos_layout_with_no_file_names_goes_by_its_ids(tmp_path):
    coco = {"images": [{"id": 9}], "annotations": [{"image_id": 9, "caption": "x"}]}
    write(tmp_path, {"t.json": coco, "val2014/COCO_val2014_000000000009.jpg": A})
    assert Read(tmp_path).records == {9: (A, ["x"])}
