"""Noticing that the user has changed something which a worker process has only a copy of.

Programs change a transform's strength or a global between epochs, and expect the next to show it.
"""

import gc
import marshal
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset
from xxhash import xxh3_64

# Past either limit, starting workers again is quicker than looking.
_MOST_OBJECTS, _MOST_BYTES = 100_000, 256 << 20

_PLAIN = str, bytes, bytearray, int, float, complex, range, np.generic, type(None)
_CONTAINERS = dict, list, tuple, set
_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parents[1]),
    "<frozen",
)


def user_state(*roots: Any) -> int | None:
    """A digest of what these objects hold and their code names, or None if that cannot be told.

    It keeps nothing alive, and does not look at libraries' globals.
    """
    try:
        return _digest(roots)
    except Exception:  # Some objects, such as lazy parameters, refuse to be looked at.
        return None


def _digest(roots: tuple[Any, ...]) -> int | None:
    digest, waiting, objects, size = xxh3_64(), list(roots), 0, 0
    seen: dict[int, Any] = {}
    while waiting:
        value, objects = waiting.pop(), objects + 1
        if id(value) in seen:
            continue
        is_array = issubclass(type(value), np.ndarray) and value.flags.writeable
        if is_array and value.nbytes > _MOST_BYTES:
            return None
        content = np.ndarray.tobytes(value) if is_array else _whole(value)
        digest.update(content or _identity(value))
        if not issubclass(type(value), _PLAIN):
            seen[id(value)] = value
            waiting.extend(() if content and not is_array else _parts(value))
        size += len(content)
        if objects + len(waiting) > _MOST_OBJECTS or size > _MOST_BYTES:
            return None
    return digest.intdigest()


def _whole(value: Any) -> bytes:
    """Empty unless it is all plain data. A tokenizer's large tables take no Python this way."""
    kind = type(value)
    # Arrays would pass for bytes, and those of a short list may be a mapped file of any size.
    if kind in (str, bytes, int, float) or (kind in _CONTAINERS and len(value) > 1000):
        with suppress(ValueError):
            return marshal.dumps(value, 2)  # Later versions depend on reference counts.
    return b""


def _identity(value: Any) -> bytes:
    kind = type(value)
    if issubclass(kind, _PLAIN):
        return repr(value).encode()
    if issubclass(kind, torch.Tensor) and not value.is_inference():
        return b"%d %d" % (id(value), value._version)
    if kind in _CONTAINERS:  # An equal one may stand in its place.
        return b"%d" % len(value)
    return b"%d" % id(value)


def _parts(value: Any) -> Iterator[Any]:
    kind = type(value)
    if kind is FunctionType:
        yield from (value.__closure__, value.__defaults__, value.__kwdefaults__)
        if not value.__code__.co_filename.startswith(_LIBRARIES):
            yield from _named(value.__globals__, sorted(_names(value.__code__)), set())
    elif issubclass(kind, type):
        for base in filter(lambda base: _is_users(base.__module__), value.__mro__):
            yield from (part for name, part in vars(base).items() if not name.startswith("_abc"))
    elif kind is dict:
        yield from (*value, *value.values())
    elif issubclass(kind, Dataset):
        yield from (kind, vars(value))
    elif not (issubclass(kind, ModuleType | FrameType) or _is_ours(kind)):
        yield from gc.get_referents(value)


def _named(scope: dict[str, Any], names: list[str], visited: set[int]) -> Iterator[Any]:
    """The globals of these names, and the same in the user's modules among them: `config.SIZE`."""
    visited.add(id(scope))
    for value in (scope[name] for name in names if name in scope):
        yield value
        is_module = type(value) is ModuleType
        if is_module and _is_users(value.__name__) and id(vars(value)) not in visited:
            yield from _named(vars(value), names, visited)


def _names(code: CodeType) -> set[str]:
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*inner)


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("captiondb.")


@cache
def _is_users(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    return module == "__main__" or not (file is None or file.startswith(_LIBRARIES))
