"""Compiled kernels on disk, so that a machine compiles each of them once.

Numba's own cache does not serve. It ignores a folder that it cannot write to, such as that of a
container image; a failed write is an error; and it keeps a kernel whose helper in another file has
changed. This one takes its place through a dispatcher's `_cache`, and uses Numba's serialization.
"""

import fcntl
import inspect
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core import compiler, serialize
from xxhash import xxh3_64_hexdigest

from captiondb.runtime.messages import logger


class KernelCache:
    """One kernel's file, which is named after everything that its machine code depends on.

    A cache that is missing, damaged, full or read-only costs a compilation, and is never an error.
    """

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._function, self._arguments = function, arguments
        self._held = ExitStack()
        self._name = ""
        self._folder: Path | None = None  # to write in

    def compile(self, dispatcher: Any) -> None:
        """Give the dispatcher its code. Processes that miss together wait for one to compile."""
        machine = dispatcher.targetctx.codegen().magic_tuple(), numba.config.BOUNDSCHECK
        versions = numba.__version__, np.__version__, sys.implementation.cache_tag
        sources = sorted(set(_ingredients(self._function, set())))
        digest = xxh3_64_hexdigest(repr((machine, versions, self._arguments, sources)).encode())
        self._name = f"{self._function.__module__}.{self._function.__name__}-{digest}.kernel"
        dispatcher._cache = self
        with self._held:
            dispatcher.compile(self._arguments)

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba compiles the kernel if this gives None."""
        context.refresh()
        if (found := self._load(context)) is None:
            self._folder = _writable_folder()
            _announce(self._folder)
            self._lock()
            found = self._load(context)
        return found

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if self._folder is None or compiled.library.has_dynamic_globals:
            return
        payload = serialize.dumps(compiled._reduce())
        temporary = self._folder / f"{uuid.uuid4().hex}.tmp"
        try:
            temporary.write_bytes(xxh3_64_hexdigest(payload).encode() + b"\n" + payload)
            temporary.replace(self._folder / self._name)
        except OSError as error:
            with suppress(OSError):
                temporary.unlink()
            _warn_unsaved(self._folder, error.strerror)

    def _load(self, context: Any) -> Any:
        for folder in _folders():
            with suppress(OSError):
                digest, _, payload = (folder / self._name).read_bytes().partition(b"\n")
                if digest == xxh3_64_hexdigest(payload).encode():
                    return compiler.CompileResult._rebuild(context, *pickle.loads(payload))
        return None

    def _lock(self) -> None:
        """A forked child does not inherit a record lock. Where it is refused, each compiles."""
        if self._folder is not None:
            with suppress(OSError):
                file = self._held.enter_context((self._folder / f"{self._name}.lock").open("a"))
                fcntl.lockf(file, fcntl.LOCK_EX)
                self._held.callback(_remove, Path(file.name))


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _folders() -> list[Path]:
    """Where kernels are looked for. New ones go to the first that can be written."""
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR, "captiondb")]
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    folders = Path(__file__).with_name("__pycache__"), Path(caches, "captiondb", "kernels")
    return [folder for folder in folders if folder.is_absolute()]  # A user may have no home.


def _writable_folder() -> Path | None:
    for folder in _folders():
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK | os.X_OK):
                return folder
    return None


@cache
def _announce(folder: Path | None) -> None:
    kept = "They are kept for later runs."
    lost = "No cache folder is writable, so every run will: set NUMBA_CACHE_DIR to one that is."
    logger.info(
        f"Compiling captiondb's kernels, which takes up to a minute. {kept if folder else lost}"
    )


@cache
def _warn_unsaved(folder: Path, cause: str) -> None:
    logger.warning(
        f"The compiled kernels cannot be kept in {folder}: {cause}. "
        "Set NUMBA_CACHE_DIR to another folder."
    )


def _ingredients(value: Any, seen: set[int]) -> Iterator[str]:
    """The constants that compiled code names, and a digest of each file that its code is in."""
    if isinstance(value, np.ndarray):
        yield f"{value.dtype}{value.shape}{xxh3_64_hexdigest(value.tobytes())}"
    elif isinstance(value, int | float | str | tuple | np.generic):
        yield repr(value)
    elif callable(value) and id(value) not in seen:
        seen.add(id(value))
        value = inspect.unwrap(value)
        if getattr(value, "__module__", "").startswith("captiondb."):
            yield _file_digest(inspect.getfile(value))
            for name, named in _globals_of(value):
                yield from (f"{name}={part}" for part in _ingredients(named, seen))


def _globals_of(function: Any) -> Iterator[tuple[str, Any]]:
    """What a function names: its module's globals, and the attributes of those that are modules."""
    if inspect.isfunction(function):
        names = sorted(_names(function.__code__))
        named = [function.__globals__.get(name) for name in names]
        modules = [own for own in named if isinstance(own, ModuleType)]
        ours = [vars(module) for module in modules if module.__name__.startswith("captiondb.")]
        for scope in (function.__globals__, *ours):
            yield from ((name, scope[name]) for name in names if name in scope)


def _names(code: CodeType) -> set[str]:
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*inner)


@cache
def _file_digest(path: str) -> str:
    return xxh3_64_hexdigest(Path(path).read_bytes())
