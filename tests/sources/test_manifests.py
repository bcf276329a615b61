"""A folder's own list of its files."""

import pytest

from tests.sources.support import A, B, C, Read, json_lines, refusal, write
from tests.sources.test_ids import parquet_bytes


def part(image, text):
    return parquet_bytes([{"image": image, "text": text}])


def captions(source, **options):
    return sorted(text for own in Read(source, **options).captions.values() for text in own)


def readme(*lines):
    return "\n".join(["---", "license: mit", "configs:", *lines, "pretty_name: x", "---", "Hello"])


def test_a_hub_repository_with_two_configurations_is_refused_with_a_way_on(tmp_path):
    text = readme(*(f"- config_name: {n}\n  data_files: {n}/train-*" for n in ("short", "long")))
    files = {f"{name}/train-0.parquet": part(A, name) for name in ("short", "long")}
    message = refusal(write(tmp_path, files | {"README.md": text}))
    assert "(found: short, long)" in message
    assert captions(message.split("'")[1]) == captions(tmp_path / "short") == ["short"]


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_its_one_configuration_says_which_files_and_splits_there_are(tmp_path, end):
    text = readme(
        *("- config_name: default", "  data_files:"),
        *("  - split: train", "    path: data/a-*"),
        *("  - split: test", "    path:", '    - "data/b-0.parquet"'),
    )
    files = {"data/a-0.parquet": part(A, "a"), "data/b-0.parquet": part(B, "b")}
    write(tmp_path, files | {"old/0.parquet": part(C, "old"), "README.md": text.replace("\n", end)})
    assert "has the splits train, test" in refusal(tmp_path)
    assert captions(tmp_path, split="test") == ["b"]
    assert captions(tmp_path, split="all") == ["a", "b"]


def test_a_delta_table_has_only_the_files_of_its_last_commit(tmp_path):
    files = {"part-0-a.parquet": part(A, "old"), "part-0-b.parquet": part(A, "new")}
    files["part-0-c.parquet"] = part(B, "never committed")
    first, second = (f"_delta_log/{number:020d}.json" for number in range(2))
    files[first] = json_lines({"commitInfo": {}}, {"add": {"path": "part-0-a.parquet"}})
    files[second] = json_lines(
        {"remove": {"path": "part-0-a.parquet"}}, {"add": {"path": "part-0-b.parquet"}}
    )
    assert captions(write(tmp_path, files)) == ["new"]
    (tmp_path / first).unlink()
    assert "plain Parquet" in refusal(tmp_path)


def test_what_spark_leaves_behind_is_not_read(tmp_path):
    files = {"part-0-new.parquet": part(A, "new"), "part-0-old.parquet": part(B, "old")}
    files |= {"_temporary/0/part-1.parquet": part(C, "half"), "_SUCCESS": ""}
    files["_committed_17"] = {"added": ["part-0-new.parquet"], "removed": ["part-0-old.parquet"]}
    assert captions(write(tmp_path, files)) == ["new"]


@pytest.mark.parametrize("suffix", ["parquet", "json", "csv"])
def test_hives_partitions_are_columns(tmp_path, suffix):
    def table(name):
        row = {"image": name, "text": "x"}
        texts = {"json": json_lines(row, row | {"text": "y"}), "csv": f"image,text\n{name},x\n"}
        return texts.get(suffix) or parquet_bytes([row])

    files = {"lang=en/year=2020": "a.jpg", "lang=pt%20br/year=__HIVE_DEFAULT_PARTITION__": "b.jpg"}
    write(tmp_path, {f"{folder}/part-0.{suffix}": table(name) for folder, name in files.items()})
    read = Read(write(tmp_path, {"images/a.jpg": A, "images/b.jpg": B}))
    assert [image for image, _ in read.records.values()] == [A, B]
    assert list(read.extras.values()) == [
        {"lang": "en", "year": 2020},
        {"lang": "pt br", "year": None},
    ]
