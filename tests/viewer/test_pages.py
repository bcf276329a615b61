"""The pages, in Chromium."""

import json
import socket
import socketserver
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import numpy as np
import pytest

import captiondb
from captiondb import CaptionDataset, CaptionDBError, LmdbReader, RandomResizedCrop
from captiondb.columns.flags import JoinFlags
from tests.columns.support import write
from tests.support import image_bytes, make_records, picture, pillow_pixels
from tests.viewer import datasets
from tests.viewer.datasets import ARABIC, AWKWARD, CHINESE, MARKUP, Endless
from tests.viewer.support import pixels_of, settled

PAGES = ["", "record?position=0", "model", "stats", "duplicates"]


@pytest.fixture(scope="module")
def captions(demo_file):
    """By id, from the demo's own annotation file."""
    path = demo_file.parent / "coco" / "annotations" / "captions_train2017.json"
    found = {}
    for note in json.loads(path.read_text())["annotations"]:
        found.setdefault(str(note["image_id"]), []).append(note["caption"])
    return found


def texts(page, selector):
    """Through JSON, in which a lone surrogate survives."""
    script = "nodes => JSON.stringify(nodes.map(node => node.textContent))"
    return json.loads(page.eval_on_selector_all(selector, script))


def fields(page, selector=".about section > .fields"):
    return dict(zip(texts(page, f"{selector} dt"), texts(page, f"{selector} dd"), strict=True))


def pictures(page):
    """How many the browser could decode."""
    script = "async nodes => (await Promise.all(nodes.map(node => node.decode()))).length"
    return page.eval_on_selector_all("main img", script)


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
        settled(page)


def focused(page):
    return page.evaluate("document.activeElement.dataset.position")


def go_back(page):
    page.go_back()
    return settled(page)


def test_the_grid_pages_through_every_record_once(visit, demo, captions):
    page, seen = visit(demo), []
    assert "train.lmdb" in page.title() and "130 records" in page.inner_text("#facts")
    for count in (60, 60, 10):
        assert pictures(page) == count
        seen += zip(texts(page, ".card .id"), texts(page, ".card .caption"), strict=True)
        press(page, "n")
    assert seen == [(image_id, several[0]) for image_id, several in captions.items()]
    assert page.url == demo + "?page=3"
    page.fill(".toolbar .pager input", "2")
    press(page, "Enter")
    assert texts(page, ".card .id")[0] == "61"
    assert "no such page" in visit(demo + "?page=4").inner_text("main")


def test_typing_searches_and_the_url_holds_the_search(visit, demo, captions):
    due = [i for i, several in captions.items() if "red circle" in several[0].lower()]
    page = visit(demo + "?page=2")
    page.fill("[type=search]", '"Red circle"')
    page.wait_for_url(demo + "?q=%22Red+circle%22")
    for _ in range(2):
        assert texts(settled(page), ".card .id") == due != []
        assert set(texts(page, ".card mark")) == {"red circle"}
        assert page.inner_text(".status") == f"{len(due)} matches in 130 records"
        assert page.input_value("[type=search]") == '"Red circle"'
        page.reload()
    assert texts(go_back(settled(page)), ".card .id")[0] == "61"
    assert page.input_value("[type=search]") == ""
    assert "Nothing matches" in visit(demo + "?q=zebra").inner_text("main")


def test_a_card_shows_the_caption_that_matched(visit, demo, captions):
    page = visit(demo + "?q=background&page=3")
    assert texts(page, ".card .caption") == [several[2] for several in captions.values()][120:]


def test_it_works_by_keyboard_alone(visit, demo, captions):
    page = visit(demo)
    press(page, "/", "b", "a", "c", "k", "Enter", "ArrowDown", "ArrowRight")
    assert (page.url, focused(page)) == (demo + "?q=back", "1")
    tops = []
    for key in ["ArrowDown"] * 5 + ["ArrowUp"]:
        press(page, key)
        tops.append(page.evaluate("document.activeElement.offsetTop"))
    assert tops[:5] == sorted(set(tops)) and tops[5] == tops[3]
    position, scroll = focused(page), page.evaluate("scrollY")
    press(page, "Enter")
    assert page.url == f"{demo}record?position={position}&q=back"
    assert texts(page, ".captions .text") == captions[str(int(position) + 1)]
    assert focused(go_back(page)) == position and page.evaluate("scrollY") == scroll > 0

    page = visit(demo + "record?position=0")
    press(page, *["Tab"] * 7, "Enter", "Enter", "n", "p")
    assert page.url == demo + "record?position=2"


def test_a_records_page_has_its_captions_size_codec_and_extras(visit, serve, tmp_path):
    extra = {"url": "a/b", "big": 2**63 - 1, "tags": ["狗", None], "captions": [{"by": 1}, {}]}
    records = [
        (2**63 - 1, image_bytes(picture(200, 100)), ["one", " two\n"], extra),
        (2**63 - 2, picture(30, 20), []),
    ]
    captiondb.pack(records, path := tmp_path / "a.lmdb", short_edge_size=50)
    page = visit(serve(path) + "?q=9223372036854775807")
    page.click(".card")
    assert texts(settled(page), "h2.id") == ["9223372036854775807"] and pictures(page) == 1
    assert texts(page, ".captions .text") == ["one", " two\n"]
    assert fields(page, ".captions .fields") == {"by": "1"}
    due = {"Before resizing": "100 \u00d7 200", "Codec": "jpeg, tiled", "url": "a/b"}
    due |= {"big": "9223372036854775807", "tags": '["狗", null]'}
    assert fields(page).items() >= due.items() and "50 \u00d7 100" in fields(page)["Size"]
    with page.expect_download() as saved:
        page.click("text=exact pixels")
    assert np.array_equal(pillow_pixels(saved.value.path()), LmdbReader(path, False)[0][1])


def test_captions_and_ids_stay_text_whatever_they_hold(visit, awkward):
    page = visit(awkward)
    assert texts(page, ".card .id")[:7] == [record[0] for record in AWKWARD[:7]]
    assert texts(page, ".card .caption")[:5] == [record[2][0] for record in AWKWARD[:5]]
    page.click(".card")
    assert fields(settled(page))["<i>key</i>"] == "<u>value</u>"
    for image_id, _, several, _ in AWKWARD[:6]:
        assert texts(page, "h2.id") == [image_id]
        assert texts(page, ".captions .text") == list(filter(None, several))
        press(page, "n")
    for path in ("?q=<img src", "model?shuffle=false", "record?position=1"):
        assert MARKUP in texts(visit(awkward + path), ".caption, .id")
        assert not page.locator("main :is(script, b, i, u, [onerror])").count()


def test_arabic_runs_from_the_right_and_both_scripts_can_be_searched(visit, awkward):
    for text, caption, direction in (("الكرة", ARABIC, "rtl"), ("草地", CHINESE, "ltr")):
        page = visit(f"{awkward}?q={text}")
        assert texts(page, ".caption")[0] == caption and texts(page, "mark")[0] == text
        for selector in (".caption", ".captions .text"):
            node = page.locator(selector).first
            assert node.evaluate("node => getComputedStyle(node).direction") == direction
            node.click()
            settled(page)


def test_nothing_overflows_a_narrow_window(visit, awkward):
    visit(awkward).set_viewport_size({"width": 320, "height": 600})
    for path in [*PAGES, "record?position=5", "?q=" + "w" * 200]:
        assert visit(awkward + path).evaluate("document.documentElement.scrollWidth") <= 320, path


def test_a_damaged_record_shows_as_one_and_the_page_goes_on(visit, awkward):
    broken = [datasets.BROKEN_IMAGE, datasets.BROKEN_CAPTIONS, datasets.BROKEN_EXTRA]
    for path, due in (("", broken), ("model?shuffle=false", broken[:2])):
        page = visit(awkward + path)
        script = "nodes => nodes.map(node => Number(node.dataset.position))"
        assert page.eval_on_selector_all(".card:has(.damage)", script) == due
        assert pictures(page) == len(AWKWARD) - len(due)
    for position, part in zip(broken, ("image", "id and captions", "extra fields"), strict=True):
        page = visit(f"{awkward}record?position={position}")
        assert f"its {part} fail" in page.inner_text(".damage")
        press(page, "n")
        assert pictures(page) == 1
    assert "1 damaged record not searched" in visit(awkward + "?q=dog").inner_text(".status")


def test_the_model_page_shows_a_subset_by_id_and_its_digest(visit, demo, demo_file):
    page = visit(demo + "model?size=8&shuffle=false&page=2")
    page.fill("[name=count]", "5")
    press(page, "Enter")
    subset = LmdbReader(demo_file).subset(count=5)
    status = f"5 samples in epoch 0, of 130 records, with the digest {subset.digest()}"
    assert settled(page).inner_text(".status") == status
    assert page.locator(".card .id").all_text_contents() == list(map(str, subset.ids()))


def test_the_model_page_shows_what_caption_dataset_gives(visit, demo, demo_file):
    page = visit(demo + "model")
    for name, value in {"size": 48, "seed": 2**63 + 1, "epoch": 2, "percentage": 20}.items():
        page.fill(f"[name={name}]", str(value))
        press(page, "Enter")
    assert page.url == f"{demo}model?size=48&seed={2**63 + 1}&epoch=2&percentage=20"
    page.reload()
    reader = LmdbReader(demo_file, percentage=20, seed=2**63 + 1)
    dataset = CaptionDataset(reader, crop=RandomResizedCrop(48), flip=0.5, include="flipped")
    dataset.set_epoch(2)
    status = f"26 samples in epoch 2: 20% of 130 records, with the digest {reader.digest()}"
    assert settled(page).inner_text(".status") == status
    script = """nodes => nodes.map(node => [
        ...[".id", ".caption", ".badge"].map(part => node.querySelector(part)?.textContent),
        node.querySelector("img").src,
    ])"""
    shown = page.eval_on_selector_all(".card", script)
    page.click("a[rel=next]")
    shown += settled(page).eval_on_selector_all(".card", script)
    assert len(shown) == len(dataset)
    for index, (image_id, caption, badge, source) in enumerate(shown):
        due = dataset[index]
        assert (image_id, caption) == (str(due["image_id"]), due["caption"])
        assert (badge == "flipped") == due["flipped"]
        assert np.array_equal(pixels_of(source), due["image"].permute(1, 2, 0))


def problems(page):
    script = """nodes => nodes.map(node => [
        node.name, [node.value, node.closest(".setting").querySelector(".problem").textContent],
    ])"""
    return dict(page.eval_on_selector_all("[aria-invalid]", script))


def test_wrong_values_stay_as_typed_and_are_explained_beside_their_fields(visit, demo):
    page = visit(demo + "model?size=big&crop=RandomCorp&scale=0.5,1")
    page.fill("[name=flip]", "0,5")
    press(page, "Enter")
    wrong = problems(page)
    assert wrong["flip"] == ["0,5", "flip must be a number, not '0,5'"]
    assert wrong["size"][0] == "big" and "such as 224" in wrong["size"][1]
    assert wrong["crop"][0] == "RandomCorp" and "one of Resize, " in wrong["crop"][1]
    assert len(wrong) == 3 and pictures(page) == 0
    page.select_option("[name=crop]", "RandomResizedCrop")
    for name, value in {"size": "16", "flip": "1"}.items():
        page.fill(f"[name={name}]", value)
        press(page, "Enter")
    assert pictures(page) == 24 and not problems(page)
    assert page.url == demo + "model?size=16&scale=0.5%2C1&flip=1"
    assert "no setting named sise" in visit(demo + "model?size=8&sise=9").inner_text(".status")
    visit.errors[:] = [error for error in visit.errors if "400" not in error]


def test_the_wheel_scrolls_and_changes_no_field(visit, demo):
    page = visit(demo + "model?size=8")
    for selector in ("[name=epoch]", "[name=flip]", ".paging input"):
        page.click(selector)
        before, scroll = page.input_value(selector), page.evaluate("scrollY")
        page.mouse.wheel(0, 20)
        page.wait_for_function("before => scrollY > before", arg=scroll)
        assert page.input_value(selector) == before


def test_a_step_is_added_from_the_list_and_the_python_gives_what_shows(visit, demo):
    page = visit(demo + "model?size=16&crop=ResizeAndPad&fill=255")
    for step in ("ColorJitter", "GaussianBlur"):
        page.select_option(".adder", step)
    code = settled(page).text_content(".code code")
    assert "fill=255" in code and "p=0.8), GaussianBlur()]" in code
    exec(code, names := {})
    sources = page.eval_on_selector_all(".card img", "nodes => nodes.map(node => node.src)")
    assert len(sources) == 24
    for index, source in enumerate(sources):
        assert np.array_equal(pixels_of(source), names["dataset"][index]["image"].permute(1, 2, 0))


def test_the_charts_count_what_the_annotations_hold(visit, demo, captions):
    every = [caption for several in captions.values() for caption in several]
    page = visit(demo + "stats")
    totals = texts(page, ".totals dd:not(.share)")
    assert totals == ["130", "390", "0", "0", str(390 - len(set(every))), "0"]
    words = page.locator(".chart", has_text="Words per caption").locator("tr").all_inner_texts()
    due = Counter(len(caption.split()) for caption in every)
    assert {int(row.split()[0]): int(row.split()[1]) for row in words} == due
    widths = page.locator(".chart", has_text="Words per caption").locator(".track div")
    short, long = sorted(bar.bounding_box()["width"] for bar in widths.all())
    assert short / long == pytest.approx(min(due.values()) / max(due.values()), abs=0.01)

    caption = page.inner_text(".repeats a")
    assert every.count(caption) == max(Counter(every).values())
    page.click(".repeats a")
    assert texts(settled(page), ".card .caption") == [caption] * every.count(caption)


def test_duplicates_stand_side_by_side(visit, awkward):
    page = visit(awkward + "duplicates")
    for group, due in zip(page.locator(".group").all(), datasets.COPIES, strict=True):
        assert group.locator(".id").all_inner_texts() == [AWKWARD[i][0] for i in due]
        assert len({image.bounding_box()["y"] for image in group.locator("img").all()}) == 1
    assert pictures(page) == 5 and texts(page, ".left-out a") == ["7", "9", "11"]


def test_the_statistics_count_damaged_images_and_fields_too(visit, awkward):
    page = visit(awkward + "stats")
    assert page.inner_text(".left-out") == "3 damaged records, at positions 7, 9, 11"


def test_many_groups_and_large_ones_are_paged(visit, serve, tmp_path):
    seeds = [0] * 62 + 2 * list(range(1, 14))
    records = [(i, image_bytes(picture(seed=seed)), ["x"]) for i, seed in enumerate(seeds)]
    captiondb.pack(records, tmp_path / "a.lmdb")
    page = visit(serve(tmp_path / "a.lmdb") + "duplicates?page=2")
    assert texts(page, ".card .id") == ["73", "86", "74", "87"]
    press(page, "p")
    page.click("text=Show all")
    press(settled(page), "n")
    assert page.url.endswith("/duplicates?group=1&page=2")
    assert texts(page, ".card .id") == ["60", "61"]


def test_every_page_of_an_empty_dataset_says_so(visit, serve, tmp_path):
    captiondb.LmdbWriter(tmp_path / "a.lmdb").close()
    url = serve(tmp_path / "a.lmdb")
    due = {"": "empty", "?q=a": "Nothing", "model": "empty", "duplicates": "No duplicates"}
    for path, text in due.items():
        assert text in visit(url + path).inner_text(".notice")
    assert texts(visit(url + "stats"), ".totals dd") == ["0"] * 6


def test_every_page_shows_a_virtex_file(visit, serve, tmp_path):
    records = [(i, picture(seed=i % 3), [f"number {i}"]) for i in range(4)]
    url = serve(datasets.virtex_file(tmp_path / "old.lmdb", records))
    assert [pictures(visit(url + path)) for path in PAGES] == [4, 1, 4, 0, 2]
    assert "VirTex" in visit(url).inner_text("#facts")


@pytest.mark.parametrize("shard_size", [None, "8kB"])
def test_every_page_shows_a_dataset_at_a_url(visit, serve, s3, shard_size):
    records = [(i, image_bytes(picture(seed=i % 11)), [f"number {i}"]) for i in range(12)]
    captiondb.pack(records, s3.folder / "a.lmdb", shard_size=shard_size)
    url = serve(f"{s3.url}/a.lmdb")
    assert [pictures(visit(url + path)) for path in PAGES] == [12, 1, 12, 0, 2]
    page = visit(url + "?q=1")
    assert texts(page, ".card .id") == ["1", "10", "11"] and texts(page, "h1") == [
        f"{s3.url}/a.lmdb"
    ]


def test_the_first_and_last_pages_of_a_vast_dataset_need_no_scan(visit, serve):
    store = Endless()
    url = serve(store)
    assert pictures(visit(url)) == 60 and store.calls == 0
    assert texts(visit(url + "?page=8333334"), ".card .id")[-1] == "499999999"
    assert pictures(visit(url + "model?size=8&percentage=1&by=@position")) == 24


def test_a_search_shows_its_matches_so_far(visit, serve, monkeypatch):
    monkeypatch.setattr("captiondb.viewer.search.MOMENT", 0)
    store = Endless(2048, held_from=1024)
    try:
        page = visit(serve(store) + "?q=note", wait=False)
        page.wait_for_selector("text=so far, in 50.0%")
        assert texts(page, ".card .id") == ["0", "500", "1000"]
    finally:
        store.gate.set()
    assert texts(settled(page), ".card .id") == ["0", "500", "1000", "1500", "2000"]


def test_a_scan_shows_progress_and_leaves_the_other_pages_usable(visit, serve):
    store = Endless(2048, held_from=1024)
    try:
        page = visit(serve(store) + "stats", wait=False)
        page.wait_for_selector("text=1,024 of 2,048 records read")
        page.click("nav >> text=Records")
        assert pictures(settled(page)) == 60
    finally:
        store.gate.set()
    assert texts(go_back(page), ".totals dd")[0] == "2,048"


def test_a_failed_read_is_shown_and_a_reload_tries_again(visit, serve):
    store = Endless(10)
    url = serve(store)
    for path in ("", "?q=even", "stats"):
        store.fault = CaptionDBError("endless cannot be reached. Try again.")
        assert "cannot be reached" in visit(url + path).inner_text("[role=alert]")
        assert "503" in visit.errors.pop()
        store.fault = None
        assert visit(url + path).locator(".card, .chart").count() >= 5


@contextmanager
def tunnel(url):
    """Forwards another local port, as `ssh -L` does."""

    def copy(source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    class Forward(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as far:
                threading.Thread(target=copy, args=[self.request, far], daemon=True).start()
                copy(far, self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Forward) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"http://localhost:{server.server_address[1]}/"
        finally:
            server.shutdown()


def test_it_works_through_a_tunnel_to_another_port(visit, demo):
    with tunnel(demo) as url:
        page = visit(url)
        page.click(".card")
        assert pictures(settled(page)) == 1 and page.url == url + "record?position=0"


def test_an_open_page_never_mixes_one_viewers_pictures_with_anothers(visit, demo, awkward):
    page = visit(demo + "?q=1")
    page.route("**/api/**", lambda route: answer_from(awkward, route))

    def answer_from(url, route):
        route.fulfill(response=route.fetch(url=route.request.url.replace(demo, url)))

    with page.expect_event("load"):
        page.click("nav >> text=Records")
    assert "awkward.lmdb" in settled(page).inner_text("h1")
    assert page.eval_on_selector(".card img", "image => image.naturalWidth") == 160


def test_a_match_deep_in_a_long_caption_is_in_sight(visit, serve, tmp_path):
    captiondb.pack([(1, picture(), ["word " * 500 + "needle and more"])], tmp_path / "a.lmdb")
    page = visit(serve(tmp_path / "a.lmdb") + "?q=needle")
    caption, mark = (page.locator(selector).bounding_box() for selector in (".caption", "mark"))
    assert caption["y"] <= mark["y"] < caption["y"] + caption["height"]


@pytest.mark.parametrize("loss", ["missing", "cut short", "missing at a URL"])
def test_a_lost_shards_records_show_as_damaged_among_the_others(
    visit, serve, tmp_path, request, loss
):
    s3 = request.getfixturevalue("s3") if "URL" in loss else None
    folder = (s3.folder if s3 else tmp_path) / "shards"
    captiondb.pack(make_records(24), folder, shard_size="40kB")
    first, second, *_ = sorted(folder.glob("shard-*"))
    start = len(LmdbReader(first))
    lost = [*range(start, start + len(LmdbReader(second)))]
    content = second.read_bytes()
    second.write_bytes(content[:9000]) if loss == "cut short" else second.unlink()
    source = f"{s3.url}/shards" if s3 else folder
    url = serve(source)
    for path in ("", "model"):
        page = visit(url + path)
        script = "nodes => nodes.map(node => Number(node.dataset.position))"
        assert sorted(page.eval_on_selector_all(".card:has(.damage)", script)) == lost
        assert pictures(page) == 24 - len(lost)
    assert pictures(visit(url + "?q=picture")) == 24 - len(lost)
    assert f"{len(lost)} damaged records not searched" in page.inner_text(".status")
    assert loss[:7] in visit(f"{url}record?position={start}").inner_text(".damage")
    grid = LmdbReader(source, shuffle=False)[start - 1 : start + 1]._repr_html_()
    assert (grid.count("<img"), grid.count("Damaged record")) == (1, 1)

    (folder / "back").write_bytes(content)
    (folder / "back").replace(second)
    for path in ("", "?q=picture", "model"):
        assert pictures(visit(url + path)) == 24


@pytest.mark.parametrize("how", ["moved", "copied", "shards", "s3"])
def test_an_open_page_notices_that_its_dataset_was_replaced(
    visit, serve, tmp_path, request, monkeypatch, how
):
    monkeypatch.setattr("captiondb.viewer.watching.REMOTE_PAUSE", 0)
    s3 = request.getfixturevalue("s3") if how == "s3" else None
    path = (s3.folder if s3 else tmp_path) / "a.lmdb"
    shard_size = "40kB" if how == "shards" else None
    captiondb.pack(make_records(5), path, shard_size=shard_size)
    page = visit(serve(f"{s3.url}/a.lmdb" if s3 else path) + "?q=picture")
    new = tmp_path / "new.lmdb" if how == "copied" else path
    captiondb.pack(make_records(3, 100), new, shard_size=shard_size, overwrite=True)
    path.write_bytes(new.read_bytes()) if how == "copied" else None
    with page.expect_event("load"):
        page.click("nav >> text=Records")
    assert texts(settled(page), ".card .id") == [str(one[0]) for one in make_records(3, 100)]
    assert "replaced, and opened again" in page.inner_text("#facts")


def test_next_follows_a_field_that_was_just_edited(visit, demo):
    page = visit(demo + "model")
    page.fill("[name=epoch]", "5")
    page.hover("a[rel=next]")
    page.mouse.down()
    assert "epoch 5" in settled(page).inner_text(".status")
    page.mouse.up()
    assert settled(page).url == demo + "model?epoch=5&page=2"


@pytest.mark.parametrize("path", ["record?position=3", "stats", ""])
def test_keys_typed_straight_after_a_slash_are_searched_for(visit, demo, path):
    page, held = visit(demo + "record?position=3"), []
    if path:
        visit(demo + path)
    page.route("**/api/**", lambda route: held.append(route))  # as a slow server would
    if not path:
        visit(demo, wait=False)
    page.keyboard.type("/green")
    assert page.input_value("[type=search]") == "green"
    page.unroute("**/api/**")
    page.wait_for_url(demo + "?q=green")


def test_next_and_previous_stay_among_a_searchs_results(visit, demo):
    page = visit(demo + "?q=%22red+circle%22")
    found = texts(page, ".card .id")
    page.click(".card")
    seen = []
    for _ in found:
        seen += texts(settled(page), "h2.id")
        press(page, "n")
    assert seen == found and page.inner_text(".origin") == f'Match {len(found)} for "red circle"'
    press(page, "p")
    assert texts(page, "h2.id") == [found[-2]]


def test_a_long_id_can_be_read_on_its_card(visit, serve, tmp_path):
    ids = ["train2017/part-00017/000000391895.jpg", "x" * 400]
    captiondb.pack([(one, picture(), ["a"]) for one in ids], tmp_path / "a.lmdb")
    page = visit(serve(tmp_path / "a.lmdb"))
    script = """nodes => nodes.map(node =>
        node.scrollWidth <= node.clientWidth && node.scrollHeight <= node.clientHeight)"""
    assert page.eval_on_selector_all(".id", script) == [True, False]
    page.hover(".id >> nth=1")
    assert page.eval_on_selector_all(".id", script) == [True, True]


def test_a_flipped_samples_id_is_whole_in_a_narrow_window(visit, serve, tmp_path):
    captiondb.pack(make_records(4, 123456789), tmp_path / "a.lmdb")
    page = visit(serve(tmp_path / "a.lmdb") + "model?flip=1")
    page.set_viewport_size({"width": 340, "height": 600})
    script = "nodes => nodes.map(node => node.scrollWidth <= node.clientWidth)"
    assert page.eval_on_selector_all(".id", script) == [True] * 4


def test_joined_values_are_shown_searched_and_filtered_by(serve, visit, small_file, tmp_path):
    path = write(
        tmp_path / "columns.lmdb",
        score=float,
        captions=lambda i: [f"new {i}"],
        latent=lambda i: np.full((2, 3), i, np.float16),
    )
    url = serve(
        JoinFlags([str(path), f"control={small_file}"], ["score>=130"]).open(str(small_file))
    )
    page = visit(url + "record?position=1")
    assert fields(page)["score"] == "131.0"
    assert fields(page)["latent"] == "float16[2, 3] from 131 to 131, mean 131"
    assert pictures(page) == 2
    assert pictures(visit(url + "?q=new")) == 10
    code = visit(url + "model").text_content(".code code")
    exec(code, names := {})
    assert names["reader"].ids() == list(range(130, 140))
    for name in ("stats", "duplicates"):
        visit(url + name)
