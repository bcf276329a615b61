"""Moving between the pages, by key and by tab, in Chromium."""

from contextlib import contextmanager

import pytest

from captiondb import CaptionDBError
from tests.viewer.datasets import Endless
from tests.viewer.support import settled
from tests.viewer.test_pages import focused, press, texts


@contextmanager
def held_answers(page):
    """As from a slow server."""
    page.route("**/api/**", lambda route: None)
    yield
    page.unroute("**/api/**")


def open_tab(page, name):
    page.click(f".top nav >> text={name}")
    return settled(page)


@pytest.mark.parametrize("search", ["", "q=background&"])
def test_slash_and_escape_lead_from_a_record_to_its_page(visit, demo, search):
    page = visit(f"{demo}?{search}page=2")
    page.click("#record-119")
    press(settled(page), "/")
    assert page.url == f"{demo}?{search}page=2"
    assert page.evaluate("document.activeElement.type") == "search"
    page.click("#record-119")
    press(settled(page), "Escape")
    assert (page.url, focused(page)) == (f"{demo}?{search}page=2", "119")
    assert 0 < page.locator("#record-119").bounding_box()["y"] < page.viewport_size["height"]
    press(page, "Enter", "n", "Escape")
    assert (page.url, focused(page)) == (f"{demo}?{search}page=3", "120")


def test_escape_leaves_the_search_field_and_then_the_search(visit, demo):
    page = visit(demo + "?q=background")
    press(page, "/", "Escape", "n")
    assert page.url == demo + "?q=background&page=2"
    press(page, "Escape")
    assert (page.url, page.input_value("[type=search]")) == (demo, "")


def test_escape_leads_back_to_the_page_that_a_record_was_opened_from(visit, demo):
    page = visit(demo + "model?size=8&page=2")
    position = page.get_attribute("a.card >> nth=5", "data-position")
    page.click("a.card >> nth=5")
    press(settled(page), "Escape")
    assert (page.url, focused(page)) == (demo + "model?size=8&page=2", position)


def test_the_recipe_and_the_search_outlast_a_look_at_another_tab(visit, demo):
    page = open_tab(visit(demo + "?q=background&page=2"), "As the model")
    page.fill("[name=size]", "16")  # The click on the tab is what ends the typing.
    open_tab(page, "Statistics").reload()
    assert open_tab(settled(page), "As the model").input_value("[name=size]") == "16"
    press(page, "/")
    assert page.url == demo + "?q=background&page=2"
    assert open_tab(open_tab(page, "Statistics"), "Records").url == demo + "?q=background&page=2"
    assert open_tab(page, "Records").url == demo


@pytest.mark.parametrize(
    ("start", "keys", "end"),
    [
        ("record?position=0", "nnnnpn", "record?position=4"),
        ("record?position=0&q=background", "nnn", "record?position=3&q=background"),
        ("?q=background", "nnnnnp", "?q=background&page=2"),
        ("model?size=8", "nnn", "model?size=8&page=4"),
    ],
)
def test_each_quick_press_is_a_step(visit, demo, start, keys, end):
    page = visit(demo + start)
    with held_answers(page):
        page.keyboard.type(keys)
    assert settled(page).url == demo + end


def test_quick_clicks_are_steps_until_the_reader_goes_elsewhere(visit, demo):
    page = visit(demo + "record?position=0")
    with held_answers(page):
        page.click("a[rel=next]", click_count=3)
    assert texts(settled(page), "h2.id") == ["4"]
    with held_answers(page):
        page.keyboard.type("nnn")
        page.click(".top nav >> text=Records")
    assert settled(page).url == demo


def test_a_failed_search_shows_no_count_and_enter_tries_it_again(visit, serve):
    store = Endless(200)
    page = visit(serve(store) + "?q=even")
    assert page.inner_text(".status") == "100 matches in 200 records"
    store.fault = CaptionDBError("endless cannot be reached. Try again.")
    page.fill("[type=search]", "note")
    press(page, "Enter")
    assert "cannot be reached" in page.inner_text("[role=alert]") and "503" in visit.errors.pop()
    assert texts(page, ".status, .paging") == ["", ""]
    store.fault = None
    press(page, "Enter")
    assert page.inner_text(".status") == "1 match in 200 records"
