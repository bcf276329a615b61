"""A reader's display in a notebook."""

import tempfile
from html.parser import HTMLParser

import pytest

import captiondb
from captiondb import LmdbReader
from tests.support import psnr, run_python
from tests.viewer.datasets import ARABIC, BROKEN_CAPTIONS, BROKEN_IMAGE, CHINESE, MARKUP
from tests.viewer.support import pixels_of


class Display(HTMLParser):
    def __init__(self, reader=None, html=None):
        super().__init__()
        self.tags, self.pictures, self.texts = set(), [], []
        self.feed((html or reader._repr_html_()).encode().decode())  # as a notebook is saved

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.pictures += [pixels_of(value) for name, value in attributes if name == "src"]

    def handle_data(self, text):
        self.texts.append(text)


def test_a_reader_shows_its_first_items_in_its_own_order(small_file):
    reader = LmdbReader(small_file, percentage=50, seed=3)
    reader.set_epoch(2)
    display, items = Display(reader), [reader[i] for i in range(8)]
    assert "20 records" in display.texts[0]
    assert display.texts[2:] == [
        text for id, _, captions in items for text in (captions[0], str(id))
    ]
    for shown, (_, image, _) in zip(display.pictures, items, strict=True):
        assert psnr(shown, image) > 28


def test_captions_and_ids_stay_text(awkward_file):
    display = Display(LmdbReader(awkward_file, shuffle=False)[:7])
    assert display.tags == {"div", "p", "b", "figure", "figcaption", "img"}
    assert len(display.pictures) == 7 and display.texts.count(MARKUP) == 2
    assert {CHINESE, ARABIC, "lone \ufffd"} <= set(display.texts)


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    """A client of a real Jupyter kernel, which it reaches by sockets in a folder."""
    pytest.importorskip("ipykernel", reason="ipykernel is not installed")
    from jupyter_client import KernelManager

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path))
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        manager = KernelManager(
            transport="ipc", ip=f"{folder}/kernel", connection_file=f"{folder}/kernel.json"
        )
        manager.start_kernel()
        client = manager.client()
        try:
            client.start_channels()
            client.wait_for_ready(60)
            yield client
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)


def test_a_jupyter_kernel_sends_the_grid_as_a_cells_result(kernel, awkward_file):
    cell = f"import captiondb; captiondb.LmdbReader({str(awkward_file)!r}, shuffle=False)[:12]"
    messages = []
    reply = kernel.execute_interactive(cell, output_hook=messages.append, timeout=120)
    [result] = [one["content"]["data"] for one in messages if one["msg_type"] == "execute_result"]
    assert reply["content"]["status"] == "ok" and "12 records" in result["text/plain"]
    display = Display(html=result["text/html"])
    assert len(display.pictures) == 7 and display.texts.count("Damaged record") == 1
    assert {MARKUP, CHINESE, "lone \ufffd", "x" * 900} <= set(display.texts)


def test_a_damaged_record_shows_as_one_among_the_others(awkward_file):
    display = Display(LmdbReader(awkward_file, False).select([0, BROKEN_IMAGE, BROKEN_CAPTIONS, 2]))
    assert len(display.pictures) == 2 and display.texts.count("Damaged record") == 2


def test_an_empty_reader_shows_its_title(tmp_path):
    captiondb.LmdbWriter(tmp_path / "a.lmdb").close()
    [title] = Display(LmdbReader(tmp_path / "a.lmdb")).texts
    assert "0 records" in title


def test_it_needs_no_extra():
    code = "import sys, captiondb.viewer.notebook; print({'starlette', 'uvicorn'} & {*sys.modules})"
    assert run_python("-c", code).stdout == "set()\n"
