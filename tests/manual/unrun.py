"""The only commands that are not run, and what is checked of them instead."""

import re
import shlex

from tests.support import ROOT, run_python

UNRUN = (
    "sudo apt-get install ",
    "make demo",  # It installs .venv.
    "make test",
    "make bench",
    "python -m benchmarks.",
    "python -m tests.images.fuzz ",
    "python examples/caption_with_ray.py ",  # tests/packing/ray runs it, with a model of its own.
    "ray start --address ",  # Ray refuses this command in the mode that keeps it to loopback.
)

_VARIABLES = re.compile(r"^(\w+=(\$\(.*?\)|\S*) +)*")


def is_unrun(command):
    return _VARIABLES.sub("", command).startswith(UNRUN)


def check(command):
    match shlex.split(_VARIABLES.sub("", command)):
        case ["make", *arguments]:
            _check_make(arguments)
        case ["python", "-m", module, *arguments]:
            _check_module(module, arguments)
        case ["python", script, *_]:
            assert (ROOT / script).is_file(), f"there is no {script}"
        case ["ray", "start", *arguments]:
            _check_flags(["ray.scripts.scripts", "start"], arguments)


def _check_make(arguments):
    makefile = (ROOT / "Makefile").read_text()
    for name, assigns, _ in (word.partition("=") for word in arguments):
        assert (f"$({name})" if assigns else f"\n{name}:") in makefile, f"make has no {name}"


def _check_module(module, arguments):
    path = ROOT / f"{module.replace('.', '/')}.py"
    assert path.is_file(), f"there is no {module}"
    source = path.read_text()
    if module == "tests.images.fuzz":
        assert f"def fuzz_{arguments[0]}(" in source, f"{module} has no {arguments[0]}"
    if any(word.startswith("-") for word in arguments):
        assert "parse_args" in source, f"{module} takes no flags"  # and --help would run it
        _check_flags([module], arguments)


def _check_flags(program, arguments):
    known = re.findall(r"-[\w-]+", run_python("-m", *program, "--help", cwd=ROOT).stdout)
    unknown = {word.partition("=")[0] for word in arguments if word.startswith("-")} - set(known)
    assert not unknown, f"{program[0]} does not take {unknown}"
