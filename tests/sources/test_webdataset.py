import gzip
import tarfile

import pytest

from tests.sources.support import A, B, C, Read, refusal, tar_bytes, write

SAMPLES = {"1.jpg": A, "1.txt": "x", "2.jpg": B, "2.txt": "y", "3.jpg": C, "3.txt": "z"}
RECORDS = {"1": (A, ["x"]), "2": (B, ["y"]), "3": (C, ["z"])}


@pytest.fixture
def shard(tmp_path):
    return lambda files, mode="w": write(tmp_path, {"s.tar": tar_bytes(files, mode)}) / "s.tar"


def test_shards_by_brace_pattern_star_or_folder(tmp_path):
    for number, key in zip((8, 9, 10), "123", strict=True):
        files = {name: value for name, value in SAMPLES.items() if name[0] == key}
        write(tmp_path, {f"shard-{number:03d}.tar": tar_bytes(files), "._shard-008.tar": b"\0"})
    for name in ("shard-{008..010}.tar", "shard-{008,009,010}.tar", "*.tar", ""):
        assert list(Read(f"{tmp_path}/{name}").records.items()) == list(RECORDS.items())
    assert "shard-011.tar does not exist" in refusal(f"{tmp_path}/shard-{{008..011}}.tar")
    assert "does not exist" in refusal(f"{tmp_path}/shard-{{0..99999999999}}.tar")


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:xz"])
def test_a_samples_files_need_not_be_neighbours(shard, mode):
    files = dict(sorted(SAMPLES.items(), key=lambda file: file[0][-1], reverse=True))
    assert Read(shard({"./._1.jpg": b"\0"} | files, mode)).records == RECORDS


def test_dots_in_names(shard):
    files = {"./v1.0/photo.1.jpg": A, "./v1.0/photo.1.txt": "x", "photo.2.jpg": B}
    files |= {"photo.2.txt": "y", "k.image.jpg": C, "k.caption.txt": "z", "k.meta.json": {"n": 1}}
    read = Read(shard(files))
    assert read.records == {"v1.0/photo.1": (A, ["x"]), "photo.2": (B, ["y"]), "k": (C, ["z"])}
    assert read.extras["k"] == {"n": 1}


def test_ids_captions_and_fields_in_json(shard):
    files = {"a.jpg": A, "a.txt": "first", "b.jpg": B, "b.cls": "3", "b.json": {"caption": "y"}}
    files["a.json"] = {"image_id": "007", "captions": [], "extra": {"text": 1}, "url": "u"}
    read = Read(shard(files))
    assert read.records == {"007": (A, []), "b": (B, ["y"])}
    assert read.extras == {"007": {"url": "u", "text": 1}, "b": {"cls": 3}}


def test_whatever_is_left_out_is_listed(shard, logs):
    files = [*SAMPLES.items(), ("1.seg.png", C), ("1.npy", b"\0"), ("4.txt", "w"), ("2.txt", "new")]
    read = Read(path := shard([*files, ("3.json", "{")]))
    assert read.records == {"1": (A, ["x"]), "2": (B, ["new"])}
    names = [skip.where.rpartition("/")[2] for skip in read.skips]
    assert names == ["1.seg.png", "3.jpg", "4.txt", "2.txt"]
    assert any("1 .npy" in line for line in logs)
    assert Read(path, image_column="seg.png").records == {"1": (C, ["x"])}


def test_one_key_in_two_shards_names_both(tmp_path):
    write(tmp_path, {"a.tar": tar_bytes(SAMPLES), "b.tar": tar_bytes(SAMPLES)})
    assert f"{tmp_path}/a.tar/1.jpg and {tmp_path}/b.tar/1.jpg" in refusal(tmp_path)
    assert list(Read(tmp_path, id_column="@position").records) == list(range(6))


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_tar_cut_anywhere_gives_whole_records_and_says_so(tmp_path, mode):
    data = tar_bytes(SAMPLES, mode)
    end = len(data) if mode == "w:gz" else len(data.rstrip(b"\0")) + 512
    for length in range(0, end, 128):
        read = Read(write(tmp_path, {"s.tar": data[:length]}) / "s.tar")
        assert read.records.items() <= RECORDS.items()
        assert read.skips[-1].where == str(tmp_path / "s.tar")


def test_tars_joined_end_to_end_are_not_cut_off_in_silence(tmp_path):
    read = Read(write(tmp_path, {"s.tar": tar_bytes(SAMPLES) + tar_bytes({"4.jpg": A})}))
    assert "more after its end mark" in read.skips[-1].reason


def test_members_never_lead_outside_the_archive(tmp_path):
    write(tmp_path, {"secret.jpg": C})
    with tarfile.open(path := tmp_path / "s.tar", "w") as archive:
        link = tarfile.TarInfo("1.jpg")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "secret.jpg")
        archive.addfile(link)
    read = Read(path)
    assert (read.items, [skip.image_id for skip in read.skips]) == ([], ["1"])

    path.write_bytes(tar_bytes({"../up.jpg": A, "../up.txt": "x"}))
    assert list(Read(path).records.values()) == [(A, ["x"])]
    assert not list(tmp_path.parent.glob("up.*"))


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_gzipped_members(shard, mode):
    files = {
        f"{name}.gz": gzip.compress(v if isinstance(v, bytes) else v.encode())
        for name, v in SAMPLES.items()
    }
    assert Read(shard(files, mode)).records == RECORDS
    bomb = {"1.jpg": A, "1.txt.gz": gzip.compress(bytes(10**6))}
    assert "--max-file-size" in Read(shard(bomb, mode), max_file_size=10**5).skips[0].reason


@pytest.mark.parametrize(
    "order", [(0, 1, 2, 3, 4, 5), (1, 0, 3, 2, 5, 4), (0, 2, 4, 1, 3, 5)], ids=str
)
def test_samples_that_share_a_key_each_keep_their_own_caption(shard, order, logs):
    members = [(f"k{name[1:]}", value) for name, value in SAMPLES.items()]
    read = Read(shard([members[number] for number in order]))
    assert read.records == dict(zip(("k", "k#2", "k#3"), RECORDS.values(), strict=True))
    assert not read.skips and any("2 of the samples" in line for line in logs)


def test_one_of_them_that_lacks_a_caption_takes_no_others(shard):
    members = [("k.jpg", A), ("1.jpg", C), ("k.txt", "y"), ("k.jpg", B)]
    assert Read(shard(members)).records == {"k": (A, []), "1": (C, []), "k#2": (B, ["y"])}
