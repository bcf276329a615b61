"""The package's parts, each of which may import only those before it."""

import ast

import pytest

from tests.support import ROOT, run_python

LAYERS = [
    "compat",
    "errors",
    "runtime",
    "fs",
    "images",
    "store",
    "sampling",
    "augment",
    "sources",
    "packing",
    "editing",
    "exports",
    "audit",
    "viewer",
    "reader",
    "training",
    "cli",
    "__main__",
]
PACKAGE = ROOT / "captiondb"
FILES = [path for path in sorted(PACKAGE.rglob("*.py")) if path != PACKAGE / "__init__.py"]


def layer_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imported(node):
    """Every module that is imported anywhere below, but for those only named in annotations."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert not node.level, "imports are absolute"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported(child)


def test_imports_point_one_way():
    wrong = []
    for path in FILES:
        own = LAYERS.index(layer_of(path))
        for name in imported(ast.parse(path.read_text())):
            package, _, rest = name.partition(".")
            layer = rest.partition(".")[0]
            # The package itself leads to every layer.
            rank = LAYERS.index(layer if layer in LAYERS else "training")
            if package == "captiondb" and rank > own:
                wrong.append(f"{path.relative_to(ROOT)} imports {name}")
    assert wrong == []


def test_nothing_before_the_reader_loads_torch_or_a_large_extra():
    heavy = {"torch", "ray", "tensorflow", "transformers", "s3fs"}
    pytest.importorskip("starlette")
    pytest.importorskip("pyarrow")
    early = [path for path in FILES if layer_of(path) not in ("reader", "training", "__main__")]
    modules = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in early]
    program = f"import sys, {', '.join(modules)}; print(*sys.modules.keys() & {heavy})"
    result = run_python("-c", program.replace(".__init__", ""))
    assert (result.stdout.strip(), result.returncode) == ("", 0), result.stderr
