"""The manual names all of the product, and its links lead somewhere."""

import re

import pytest
from typer.main import get_command

import captiondb
from captiondb.cli import app
from tests.manual.pages import PAGES
from tests.support import ROOT

API = (ROOT / "docs/api.md").read_text()
COMMANDS = get_command(app).commands


def test_the_api_page_has_every_public_name_command_and_extra():
    project = (ROOT / "pyproject.toml").read_text()
    extras = re.findall(
        r"(?m)^(\w+) = ", project.split("optional-dependencies]")[1].split("\n[")[0]
    )
    names = [*captiondb.__all__, *COMMANDS, *extras]
    assert [name for name in names if not re.search(rf"`{name}\b", API)] == []


def test_the_manual_has_every_flag():
    written = set(re.findall(r"(?<![\w-])--?[\w-]+", "".join(page.read_text() for page in PAGES)))
    options = [one for command in COMMANDS.values() for one in command.params]
    spellings = [{*one.opts, *one.secondary_opts} for one in options if one.opts[0][0] == "-"]
    assert [flags for flags in spellings if not flags & written] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings]
