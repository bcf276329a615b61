"""Splits, however a dataset tells them apart. They are joined only on request."""

import pytest

from tests.sources.support import A, B, C, Read, json_lines, refusal, tar_bytes, warned, write

PICTURES = {"a": A, "b": B, "c": C}
SPLITS = {"a": "train", "b": "train", "c": "val"}
FLAT = {f"images/{name}.jpg": image for name, image in PICTURES.items()}
NESTED = {f"{SPLITS[name]}/{name}.jpg": image for name, image in PICTURES.items()}
SIDECARS = {f"images/{name}.txt": name for name in PICTURES}
TABLE = "image,caption\n" + "".join(f"{name}.jpg,{name}\n" for name in PICTURES)


def rows(names="abc", field=None):
    return [{"image": f"{n}.jpg", "text": n} | ({field: SPLITS[n]} if field else {}) for n in names]


def coco(names="abc", folder=lambda name: "", **field):
    return {
        "images": [
            {"id": ord(n), "file_name": f"{folder(n)}{n}.jpg"} | dict.fromkeys(field, SPLITS[n])
            for n in names
        ],
        "annotations": [{"id": ord(n), "image_id": ord(n), "caption": n} for n in names],
    }


def samples(key=lambda name: name, names="abc", field=False):
    files = {}
    for name in names:
        files |= {f"{key(name)}.jpg": PICTURES[name], f"{key(name)}.txt": name}
        files |= {f"{key(name)}.json": {"split": SPLITS[name]}} if field else {}
    return files


def in_folder(name):
    return f"{SPLITS[name]}/{name}"


LAYOUTS = {
    "folders of sidecars": samples(in_folder),
    "classes with the names of splits": samples(lambda name: f"{SPLITS[name]}/test_tube/{name}"),
    "under a folder called dev": samples(lambda name: f"dev/{SPLITS[name]}2017/{name}"),
    "in the names": samples(lambda name: f"COCO_{SPLITS[name]}2014_{name}"),
    "parallel folders": NESTED | {f"text/{in_folder(name)}.txt": name for name in PICTURES},
    "a field of sidecars": samples(field=True),
    "paths in a table": NESTED | {"t.csv": "".join(f"{path},{path[-5]}\n" for path in NESTED)},
    "bare names in a table": NESTED | {"t.csv": TABLE},
    "paths in coco": NESTED | {"t.json": coco(folder=lambda name: f"{SPLITS[name]}/")},
    "a field in coco": FLAT | {"t.json": coco(split=True)},
    "a field of another name in coco": FLAT | {"t.json": coco(subset=True)},
    "a field of another name in sidecars": samples()
    | {f"{name}.json": {"phase": split} for name, split in SPLITS.items()},
    "folders called sets": samples(lambda name: f"{SPLITS[name]}set/{name}"),
    "a column": FLAT | {"t.json": rows(field="Split")},
    "a column of another name": FLAT | {"t.json": rows(field="partition")},
    "a column, in a file named after two": FLAT | {"train_val.json": rows(field="split")},
    "a column of yes and no": FLAT
    | {"t.csv": "image,text,is_valid\na.jpg,a,False\nb.jpg,b,False\nc.jpg,c,True\n"},
    "a column for each split": FLAT
    | {"t.csv": "image,text,train,val\na.jpg,a,True,False\nb.jpg,b,True,False\nc.jpg,c,False,True"},
    "flags that are empty where they are not set": FLAT
    | {"t.csv": "image,text,is_val\na.jpg,a,\nb.jpg,b,\nc.jpg,c,1\n"},
    "lists with glued names": FLAT
    | {"t.csv": TABLE, "flickr8ktrain.txt": "a\nb\n", "flickr8kval.txt": "c\n"},
    "a coco root": {f"{SPLITS[name]}2017/{name}.jpg": image for name, image in PICTURES.items()}
    | {"annotations/captions_train2017.json": coco("ab")}
    | {"annotations/captions_val2017.json": coco("c")},
    "a table in each folder": NESTED
    | {"train/t.csv": TABLE[:-8], "val/t.csv": "image,caption\nc.jpg,c\n"},
    "a field inside another": FLAT
    | {"t.json": [row | {"meta": {"split": SPLITS[row["text"]]}} for row in rows()]},
    "flickr8k's lists": FLAT
    | {"t.csv": TABLE, "F.trainImages.txt": "a.jpg\nb.jpg\n", "F.devImages.txt": "c.jpg\r\n"},
    "lists of ids": FLAT | SIDECARS | {"sets/main/train.txt": "a\nb\n", "sets/main/val.txt": "c"},
    "lists for coco": FLAT | {"t.json": coco(), "train.lst": "a\nb", "val.lst": "./images/c.jpg"},
    "lists in json": FLAT
    | {"t.csv": TABLE, "splits.json": {"train": ["a.jpg", "b.jpg"], "validation": ["c.jpg"]}},
    "a table of splits": FLAT
    | {"t.csv": TABLE, "split.csv": "name,set\na.jpg,train\nb.jpg,train\nc.jpg,val\n"},
    "keys with lists": FLAT | {"t.json": {"v": 1, "train": rows("ab"), "valid": rows("c")}},
    "keys with maps": FLAT
    | {"t.json": {"train": {"a.jpg": "a", "b.jpg": "b"}, "val": {"c.jpg": "c"}}},
    "keys with coco": FLAT | {"t.json": {"train": coco("ab"), "val": coco("c")}},
    "files": FLAT | {"myTrain.jsonl": json_lines(*rows("ab")), "myVal.json": rows("c")},
    "folders in a tar": {"s.tar": tar_bytes(samples(in_folder))},
    "lists for a tar": {"s.tar": tar_bytes(samples()), "train.txt": "a\nb\n", "val.txt": "c\n"},
    "a flag beside a column": FLAT
    | {"t.csv": "image,text,split,is_val\na.jpg,a,train,0\nb.jpg,b,train,0\nc.jpg,c,train,1\n"},
    "a field in a tar": {"s.tar": tar_bytes(samples(field=True))},
    "tars": {
        "dev-set_train.tar": tar_bytes(samples(names="ab")),
        "dev-set_val.tar": tar_bytes(samples(names="c")),
    },
}


def records(source, **options):
    read = Read(source, **options)
    assert read.skips == []
    return sorted(read.records.values(), key=lambda record: record[1])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_split_is_taken_alone_and_joined_only_on_request(tmp_path, layout):
    root = write(tmp_path / "dev/test/set", LAYOUTS[layout])
    assert records(root, split="train") == [(A, ["a"]), (B, ["b"])]
    assert records(root, split="validation") == [(C, ["c"])]
    assert "no split 'test'" in refusal(root, split="test")
    assert warned([refusal(root)], "--split all", "train", "dev" if "8k's" in layout else "val")
    assert len(records(root, split="all")) == len(records(root, split="train+val")) == 3


@pytest.mark.parametrize("layout", ["paths in a table", "flickr8k's lists"])
def test_so_it_is_when_the_table_itself_is_the_source(tmp_path, layout):
    root = write(tmp_path / "val", LAYOUTS[layout])
    assert records(root / "t.csv", split="val") == [(C, ["c"])]


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("subset", ["train", "train", "holdout"]),
        ("data_split", ["train2014", "train2014", "val2014"]),
        ("split_id", [0, 0, 1]),
        ("is_training_image", [1, 1, 0]),
    ],
)
def test_a_column_with_other_words_for_its_splits_is_noticed(tmp_path, field, values):
    table = [row | {field: value} for row, value in zip(rows(), values, strict=True)]
    assert "--split all" in refusal(write(tmp_path, FLAT | {"t.json": table}))


def test_a_key_that_is_passed_over_is_named(tmp_path, logs):
    records(write(tmp_path, FLAT | {"t.json": {"train": rows("ab"), "spare": rows("c")}}))
    assert warned(logs, "not read: spare")


def test_eval_is_a_split_and_stands_for_test_only_where_there_is_none(tmp_path):
    for name, folder in (("a", "train"), ("b", "evaluation")):
        files = {"1.jpg": PICTURES[name], "metadata.csv": f"file_name,text\n1.jpg,{name}\n"}
        write(tmp_path / folder, files)
    assert "has the splits train, evaluation. Choose" in refusal(tmp_path)
    assert records(tmp_path, split="eval") == records(tmp_path, split="test") == [(B, ["b"])]
    write(tmp_path / "test", {"1.jpg": C, "metadata.csv": "file_name,text\n1.jpg,c\n"})
    assert records(tmp_path, split="test") == [(C, ["c"])]


def test_dev_and_val_are_two_splits_where_there_are_both(tmp_path):
    write(tmp_path, samples(lambda name: f"{'dev' if name == 'a' else 'val'}/{name}", "ab"))
    assert records(tmp_path, split="dev") == [(A, ["a"])]
    assert "has the splits dev" in refusal(tmp_path, split="validation")


@pytest.mark.parametrize("name", ["", "t.csv", "s.tar", "*.tar"])
def test_a_folder_above_the_source_is_no_split(tmp_path, name):
    root = write(tmp_path / "val/dev", FLAT | {"t.csv": TABLE, "s.tar": tar_bytes(samples())})
    source = root / name if name else write(tmp_path / "val/set/more", samples())
    assert "has no splits" in refusal(source, split="val")


def test_a_source_that_is_named_after_a_split_is_not_divided_again(tmp_path, logs):
    write(tmp_path, NESTED | {"karpathy_train.csv": TABLE})
    for source in (tmp_path, tmp_path / "karpathy_train.csv"):
        assert len(records(source)) == len(records(source, split="train")) == 3
        assert "no split 'val' (found: train)" in refusal(source, split="val")
    assert not warned(logs, "--split")


def test_a_few_classes_with_the_names_of_splits_are_no_splits(tmp_path, logs):
    classes = ("bullet_train", "test_tube", "cat", "dog", "tram")
    assert len(records(write(tmp_path, {f"{name}/1.jpg": A for name in classes}))) == 5
    assert not warned(logs, "--split")


def test_a_split_may_have_a_name_of_its_own(tmp_path):
    write(tmp_path, samples(lambda name: f"{'hold_out' if name == 'c' else 'train'}/{name}"))
    assert records(tmp_path, split="hold_out") == [(C, ["c"])]


def test_a_table_that_holds_its_images_goes_by_their_paths():
    table = [
        {"image": {"bytes": data, "path": path}, "text": path[-5]} for path, data in NESTED.items()
    ]
    assert records(table, split="val") == [(C, ["c"])]


def late(root, layout):
    """Three hundred pictures with no split, and then one in each of two."""
    names = [f"p{number}" for number in range(300)]
    fields = {name: {} for name in names} | {"b": {"split": "val"}, "c": {"split": "test"}}
    table = [{"image": f"{name}.jpg", "text": name} | own for name, own in fields.items()]
    if layout == "coco":
        images = [{"id": n, "file_name": f"{n}.jpg"} | own for n, own in fields.items()]
        notes = [{"image_id": name, "caption": name} for name in fields]
        return write(root, FLAT | {"t.json": {"images": images, "annotations": notes}})
    if layout == "a stream":
        return (row | {"image": A, "image_id": row["text"]} for row in table)
    if layout == "a tar":
        files = [((f"{n}.jpg", A), (f"{n}.json", {"text": n} | own)) for n, own in fields.items()]
        return write(root, {"s.tar": tar_bytes([file for pair in files for file in pair])})
    cells = "".join(f"{row['image']},{row['text']},{row.get('split', '')}\n" for row in table)
    content = json_lines(*table) if layout == "jsonl" else "image,text,split\n" + cells
    return write(root, FLAT | {f"t.{layout}": content})


@pytest.mark.parametrize("layout", ["jsonl", "csv", "coco", "a tar", "a stream"])
def test_a_split_may_first_appear_late(tmp_path, layout, logs):
    assert "--split all" in refusal(late(tmp_path, layout))
    assert list(Read(late(tmp_path, layout), split="val").captions.values()) == [["b"]]
    assert warned(logs, "Left out", "test 1", "unmarked 300")
    assert len(Read(late(tmp_path, layout), split="unmarked").items) == 300


@pytest.mark.parametrize("header", ["is_val,is_test", "isVal,IS_TEST", "validation,test"])
def test_every_flag_column_counts(tmp_path, header):
    text = f"image,text,{header}\na.jpg,a,0,0\nb.jpg,b,1,0\nc.jpg,c,0,1\n"
    write(tmp_path, FLAT | {"t.csv": text})
    for split, name in zip(("train", "val", "test"), "abc", strict=True):
        assert records(tmp_path, split=split) == [(PICTURES[name], [name])]


def test_unmarked_rows_go_with_training_data_but_not_with_what_is_held_out(tmp_path):
    write(tmp_path, FLAT | {"t.json": rows("c") + rows("ab", field="split")})
    assert len(records(tmp_path)) == 3
    write(tmp_path, {"t.json": rows("ab") + rows("c", field="split")})
    assert "has the splits val (1), unmarked (2)" in refusal(tmp_path)


def test_a_file_called_train_is_divided_by_its_own_column(tmp_path):
    write(tmp_path, FLAT | {"train.json": rows(field="split")})
    assert "--split all" in refusal(tmp_path)
    assert len(records(tmp_path, split="train")) == 2
    assert records(tmp_path, split="val") == [(C, ["c"])]


def test_a_mix_of_datasets_has_no_splits(tmp_path):
    paths = {"coco/train2017/a.jpg": A, "gqa/images/b.jpg": B, "textvqa/train_images/c.jpg": C}
    write(tmp_path, paths | {"mix.json": [{"image": path, "text": path[-5]} for path in paths]})
    assert len(records(tmp_path)) == 3
    assert "has no splits" in refusal(tmp_path, split="train")


def test_small_folders_of_splits_count_beside_a_large_one_of_none(tmp_path):
    files = samples(in_folder) | {f"unlabeled/{number}.jpg": A for number in range(9)}
    assert "train (2), val (1), unmarked (9)" in refusal(write(tmp_path, files))


def test_joined_tables_may_each_count_from_one_and_have_a_first_picture(tmp_path):
    files = {"train/1.jpg": A, "val/1.jpg": B}
    tables = {f"{s}.json": [{"id": 1, "image": "1.jpg", "text": s}] for s in ("train", "val")}
    read = Read(write(tmp_path, files | tables), split="all")
    assert read.records == {"train/1.jpg": (A, ["train"]), "val/1.jpg": (B, ["val"])}


def test_python_records_are_divided_too():
    dicts = [{"image_id": n, "image": A, "captions": [n], "split": s} for n, s in SPLITS.items()]
    tuples = [(name, A, [name], {"split": split}) for name, split in SPLITS.items()]
    assert "--split all" in refusal(dicts)
    assert records(dicts, split="val") == records(tuples, split="val") == [(A, ["c"])]
    assert len(records(tuples)) == 3


def test_images_called_after_splits_are_no_top_level_keys(tmp_path):
    write(tmp_path, {"train_1.jpg": A, "t.json": {"train_1": {"caption": "x"}}})
    assert records(tmp_path) == [(A, ["x"])]
