"""Which tests are of the integration tier. All others are the core, which `make test` runs.

The core needs only the `test` extra and is quick. A test is outside it if it needs a large library,
a server or a browser, or takes many seconds. Most are known by their folder or by a fixture, and
the rest carry `@pytest.mark.integration`.
"""

from tests.support import ROOT

CORE = "not integration"  # the `-m` of `make test`

# The core does not even collect these, so they may import anything as they load.
_PATHS = [
    "images/test_fuzz.py",  # It compiles every kernel again, with bounds checks.
    "manual/test_examples.py",
    "manual/test_recipes.py",
    "packing/ray",
    "test_benchmarks.py",
    "test_examples.py",
    "training/test_frameworks.py",
    "training/trainers",
    "viewer/test_pages.py",
]
_FIXTURES = {"browser", "cluster", "datasets", "kernel", "load_dataset", "s3"}


def is_integration_path(path):
    return any(path.is_relative_to(ROOT / "tests" / name) for name in _PATHS)


def is_integration(item):
    """A parameter counts if it names one of the fixtures, for `request.getfixturevalue`."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names = {*item.fixturenames, *(value for value in parameters if isinstance(value, str))}
    return is_integration_path(item.path.resolve()) or not _FIXTURES.isdisjoint(names)
