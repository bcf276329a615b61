"""Compile every kernel, as `make test` does first: `python -m tests.precompile`.

Otherwise the first test to need one would wait for it, and find a line about that in its output.
"""

from importlib import import_module
from pathlib import Path

import captiondb
from captiondb.runtime.native import _Kernel


def main():
    package = Path(captiondb.__file__).parent
    for path in sorted(package.rglob("*.py")):
        if "\n@kernel" in path.read_text():
            module = import_module(".".join(path.relative_to(package.parent).with_suffix("").parts))
            for value in vars(module).values():
                if isinstance(value, _Kernel):
                    value.compile()


if __name__ == "__main__":
    main()
