"""Each message that docs/errors.md quotes is one that the package still has."""

import ast
import re
from functools import cache

import pytest

from tests.support import ROOT

QUOTES = [
    " ".join(line.removeprefix("> ") for line in block.splitlines())
    for block in (ROOT / "docs/errors.md").read_text().split("\n\n")
    if block.startswith("> ")
]


@cache
def strings_by_module():
    """The parser joins adjacent literals, so a message is found however its lines are broken."""
    return [
        "\n".join(
            node.value
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.Constant) and isinstance(node.value, str)
        )
        for path in (ROOT / "captiondb").rglob("*.py")
    ]


def is_in_the_package(quote):
    """Whether one module has all of its words, but for those in italics, which vary."""
    fixed = [part.strip() for part in re.split(r"\*.+?\*", quote)]
    return any(all(part in strings for part in fixed) for strings in strings_by_module())


@pytest.mark.parametrize("quote", QUOTES)
def test_a_quoted_message_is_in_the_package(quote):
    assert is_in_the_package(quote)


def test_a_reworded_message_is_not():
    assert QUOTES
    assert not is_in_the_package("*train.lmdb* is cut short: *1 GB* of *2 GB*. Fetch it once more.")
