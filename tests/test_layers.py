"""The package's parts, each of which may import only those before it, with no cycle."""

import ast
from functools import cache
from graphlib import CycleError, TopologicalSorter

import pytest

from tests.support import ROOT, run_python

LAYERS = [
    "errors",
    "runtime",
    "fs",
    "images",
    "store",
    "sampling",
    "columns",
    "pipeline",
    "sources",
    "packing",
    "editing",
    "exports",
    "audit",
    "viewer",
    "items",
    "reader",
    "training",
    "cli",
    "__main__",
]
PACKAGE = ROOT / "captiondb"
FILES = [path for path in sorted(PACKAGE.rglob("*.py")) if path != PACKAGE / "__init__.py"]


def layer_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


@cache
def nodes_of(path):
    """All of them: inside functions and under TYPE_CHECKING too."""
    return list(ast.walk(ast.parse(path.read_text())))


def imported(path):
    """The modules of the package that the file names in an import."""
    names = []
    for node in nodes_of(path):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            whole = (f"{node.module}.{alias.name}" for alias in node.names)
            names += [name if name in MODULES else node.module for name in whole]
    return sorted({name for name in names if name.partition(".")[0] == "captiondb"})


MODULES = {module_name(path): path for path in FILES}


def test_imports_point_one_way():
    def rank(name):  # The package itself leads to every public name, and so up to training.
        return LAYERS.index("training" if name == "captiondb" else name.split(".")[1])

    wrong = [
        f"{name} imports {other}"
        for name, path in MODULES.items()
        for other in imported(path)
        if rank(other) > rank(name)
    ]
    assert wrong == []


def test_no_modules_import_each_other_in_a_cycle():
    try:
        TopologicalSorter({name: imported(path) for name, path in MODULES.items()}).prepare()
    except CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def looked_up(node):
    """The name that an expression finds at run time, in `sys.modules` or on an object."""
    match node:
        case ast.Subscript(value, key) if ast.unparse(value) == "sys.modules":
            return ast.unparse(key)
        case ast.Compare(key, [ast.In() | ast.NotIn()], [value]):
            return ast.unparse(key) if ast.unparse(value) == "sys.modules" else None
        case ast.Call(function, [key, *_]) if ast.unparse(function) == "sys.modules.get":
            return ast.unparse(key)
        case ast.Call(ast.Name("hasattr" | "getattr"), [_, key, *_]):
            return ast.unparse(key)


def test_lower_layers_know_readers_only_by_their_protocols():
    """Probing for another library's types is fine: it saves importing that library."""
    classes = [node for node in nodes_of(PACKAGE / "reader.py") if isinstance(node, ast.ClassDef)]
    methods = {f.name for kind in classes for f in kind.body if isinstance(f, ast.FunctionDef)}
    own = {kind.name for kind in classes} | {name for name in methods if name[:2] != "__"}
    wrong = [
        f"{name}: {ast.unparse(node)}"
        for name, path in MODULES.items()
        if LAYERS.index(layer_of(path)) < LAYERS.index("reader")
        for node in nodes_of(path)
        if (key := looked_up(node)) and ("captiondb" in key or key.strip("'") in own)
    ]
    assert wrong == []


def test_nothing_before_the_reader_loads_torch_or_a_large_extra():
    heavy = {"torch", "ray", "tensorflow", "transformers", "s3fs"}
    pytest.importorskip("starlette")
    pytest.importorskip("pyarrow")
    early = [
        path for path in FILES if layer_of(path) not in ("items", "reader", "training", "__main__")
    ]
    early = [path for path in early if path.stem != "huggingface_class"]  # a subclass of datasets'
    program = (
        f"import sys, {', '.join(map(module_name, early))}; print(*sys.modules.keys() & {heavy})"
    )
    result = run_python("-c", program)
    assert (result.stdout.strip(), result.returncode) == ("", 0), result.stderr
