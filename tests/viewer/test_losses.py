"""Files that are lost, that fail or that change under the viewer, on a disk and on S3."""

import pytest

import captiondb
from captiondb import ColumnWriter, LmdbReader
from captiondb.columns.flags import JoinFlags
from captiondb.store.read.opening import open_any
from tests.support import make_records
from tests.viewer.support import command, settled

RECORDS = make_records(24)
IDS = [record[0] for record in RECORDS]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("captiondb.viewer.watching.REMOTE_PAUSE", 0)


def write(folder):
    """A dataset and its scores, each in several shards."""
    captiondb.pack(RECORDS, folder / "data", shard_size="60kB")
    write_scores(folder, lambda image_id: image_id)


def write_scores(folder, score):
    source = LmdbReader(folder / "data")
    with ColumnWriter(folder / "scores", "w", source=source, shard_size="50kB") as writer:
        for image_id in IDS[::2] + IDS[1::2]:
            writer.add(image_id, score=score(image_id), padding="x" * 3000)


def second_shard(folder):
    """Its file, and the ids in it."""
    shard = sorted(folder.glob("shard-*"))[1]
    return shard, [image_id for run in open_any(shard).ids() for image_id in run]


def whole(page):
    """The ids of the cards that have their pictures."""
    return sorted(map(int, page.locator(".card:has(img) .id").all_text_contents()))


def score_of_first(visit, url):
    return visit(url + "record?position=0").inner_text("dt:has(:text-is('score')) + dd")


@pytest.mark.parametrize(
    ("name", "where", "place"), [("scores", [], "disk"), ("data", ["score>=104"], "s3")]
)
def test_a_join_goes_on_without_a_lost_shard(visit, serve, tmp_path, request, name, where, place):
    s3 = request.getfixturevalue(place) if place == "s3" else None
    write(folder := s3.folder if s3 else tmp_path)
    shard, lost = second_shard(folder / name)
    shard.rename(tmp_path / "away")
    root, due = s3.url if s3 else folder, IDS[4:] if where else IDS
    url = serve(f"{root}/data", joins=JoinFlags([f"{root}/scores"], where))
    for path in "", "?q=picture", "model?size=8":
        page = visit(url + path)
        assert whole(page) == sorted({*due} - {*lost})
    note = page.inner_text(".left-out")
    assert f"leaves out {len(lost)} records of {root}/{name}" in note and "missing" in note
    assert score_of_first(visit, url) == str(due[0])
    assert f"verify {root}/{name} --salvage" in visit(url + "duplicates").inner_text(".command")
    (tmp_path / "away").rename(shard)
    assert whole(visit(url)) == due and not page.locator(".left-out").count()


@pytest.mark.parametrize("place", ["disk", "s3"])
def test_an_open_page_notices_a_rewritten_column_file(visit, serve, tmp_path, request, place):
    s3 = request.getfixturevalue(place) if place == "s3" else None
    write(folder := s3.folder if s3 else tmp_path)
    joins = JoinFlags([f"{s3.url if s3 else folder}/scores"], ["score>=120"])
    page = visit(url := serve(folder / "data", joins=joins) + "?q=picture")
    assert whole(page) == IDS[20:]
    write_scores(folder, lambda image_id: 222 - image_id)
    with page.expect_event("load"):
        page.click(".card")
    assert "opened again" in settled(page).inner_text("#facts")
    assert whole(visit(url)) == IDS[:3]


@pytest.mark.parametrize(("name", "status"), [("data", 500), ("scores", 403)])
def test_a_shard_that_its_server_fails_to_give_spoils_no_other(
    visit, serve, s3, monkeypatch, name, status
):
    monkeypatch.setenv("CAPTIONDB_RETRY_SECONDS", "0")
    write(s3.folder)
    shard, lost = second_shard(s3.folder / name)
    joins = JoinFlags([f"{s3.url}/scores"]) if name == "scores" else None
    url = serve(f"{s3.url}/data", joins=joins)
    s3.meter.fault = lambda method, path, number: status if shard.name in path else None
    for path in "", "?q=picture":
        page = visit(url + path)
        assert whole(page) == sorted({*IDS} - {*lost})
    if name == "data":
        assert whole(visit(url + "model?size=8")) == sorted({*IDS} - {*lost})
        assert "server fails" in page.inner_text(".damage")
    advice = visit(url + "duplicates").inner_text("[role=alert]")
    assert shard.name in advice and "salvage" not in advice and "503" in visit.errors.pop()
    s3.meter.fault = lambda method, path, number: None
    for path in "", "?q=picture":
        assert whole(visit(url + path)) == IDS
    assert "No duplicates" in visit(url + "duplicates").inner_text(".notice")


def test_the_command_shows_every_page_of_a_joined_dataset_on_s3(visit, s3):
    write(s3.folder)
    with command(f"{s3.url}/data", "--join", f"{s3.url}/scores") as (_, url):
        for path in "", "?q=caption", "model?size=8":
            assert whole(visit(url + path)) == IDS
        assert score_of_first(visit, url) == "100"
        page = visit(url + "stats")
        page.click("text=Check them")
        assert settled(page).inner_text(".totals dd") == "24"
        assert not page.locator(".left-out, .checking").count()
        assert "No duplicates" in visit(url + "duplicates").inner_text(".notice")
    assert {method for method, _, _ in s3.meter.log} <= {"GET", "HEAD"}
