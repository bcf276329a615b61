"""The manual's pages, and the examples in them."""

import re
from typing import NamedTuple

from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
NOT_EXAMPLES = ("text", "json", "toml")

_FENCE = re.compile(r"^(?P<indent> *)```(?P<language>.*)\n(?P<body>(?s:.*?))^ *```$", re.MULTILINE)
_PROMPT = re.compile(r"\w*\$ +")  # perhaps after a machine's name


class Example(NamedTuple):
    """A Python block, or one command of a console block with the output shown below it."""

    line: int
    language: str
    code: str
    output: list[str]


def examples(page):
    text, found = page.read_text(), []
    for fence in _FENCE.finditer(text):
        first, language = text.count("\n", 0, fence.start("body")) + 1, fence["language"]
        lines = [line.removeprefix(fence["indent"]) for line in fence["body"].splitlines()]
        if language == "python":
            found.append(Example(first, language, "\n".join(lines), []))
        elif language == "console":
            assert _PROMPT.match(lines[0]), f"{page.name}:{first} does not start with a prompt"
            found += _commands(first, lines)
        else:
            assert language in NOT_EXAMPLES, f"{page.name}:{first} is neither python nor console"
    return found


def _commands(first, lines):
    found = []
    for number, line in enumerate(lines, first):
        if prompt := _PROMPT.match(line):
            found.append(Example(number, "console", line[prompt.end() :], []))
        elif found[-1].code.endswith("\\"):
            found[-1] = found[-1]._replace(code=found[-1].code[:-1] + line)
        else:
            found[-1].output.append(line)
    return [one._replace(code=re.sub(r" +# .*", "", one.code)) for one in found]
