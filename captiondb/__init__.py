"""Pack image-caption datasets into LMDB files, and feed them to PyTorch.

Only the names in `__init__.pyi` are public. Each is imported on first use, so that the command line
starts without PyTorch.
"""

import sys

import lazy_loader

if sys.platform == "win32":
    raise ImportError("captiondb runs on Linux and macOS, and on Windows only inside WSL 2.")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
