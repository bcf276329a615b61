"""Running users' own code reproducibly: the generators that it may draw from are seeded for it."""

import inspect
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from captiondb.sampling import order

_DEPTH, _MOST_PARTS = 5, 200  # of the search for pipelines: in all, and of one object


def fresh_keys(count: int) -> order.RandomKeys:
    """From the generator itself: `torch.initial_seed()` never changes in a persistent worker."""
    return torch.randint(2**63 - 1, (count,), device="cpu").numpy().astype(np.uint64)


def seed_globals(key: int) -> None:
    random.seed(key)
    np.random.seed(key % 2**32)
    torch.default_generator.manual_seed(key)  # `torch.manual_seed` would reseed every GPU too.


@contextmanager
def globals_restored(key: int | None = None) -> Iterator[None]:
    """Leave the generators of Python, NumPy and torch as they were. `key` seeds them first."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        if key is not None:
            seed_globals(key)
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)


def transformed(transform: Callable[..., Any], image: torch.Tensor) -> Any:
    """albumentations takes an array with its channels last, and everything else the tensor."""
    if not _is_pipeline(transform):
        return transform(image)
    result = transform(image=np.ascontiguousarray(image.permute(1, 2, 0)))["image"]
    if isinstance(result, np.ndarray):
        return torch.from_numpy(np.ascontiguousarray(np.atleast_3d(result).transpose(2, 0, 1)))
    return result


def pipelines_in(*roots: Any) -> list[Any]:
    """Find the albumentations pipelines that these objects are, hold or name.

    Those have generators of their own, and each worker starts with a copy in the same state.
    """
    if "albumentations" not in sys.modules:
        return []
    found: list[Any] = []
    seen: dict[int, Any] = {}
    level = list(roots)
    for _ in range(_DEPTH):
        new = {id(value): value for value in level if id(value) not in seen}
        seen |= new
        found += filter(_is_pipeline, new.values())
        level = [part for value in new.values() for part in _parts(value)]
    return [pipeline for pipeline in found if hasattr(pipeline, "set_random_state")]


def seed_pipelines(pipelines: Sequence[Any], key: int) -> None:
    """Their own `set_random_seed` would have every step draw the same numbers."""
    if pipelines:
        own = order.key("albumentations", key)
        generators = np.random.default_rng(own), random.Random(own)
        for pipeline in pipelines:
            pipeline.set_random_state(*generators)


def _is_pipeline(value: Any) -> bool:
    module = sys.modules.get("albumentations")
    return module is not None and issubclass(
        type(value), module.BaseCompose | module.BasicTransform
    )


def _parts(value: Any) -> Iterable[Any]:
    kind = type(value)
    if _is_pipeline(value) or kind.__module__.startswith("captiondb."):
        return ()
    if inspect.isfunction(value):
        names = inspect.getclosurevars(value)
        return [*names.nonlocals.values(), *names.globals.values(), value.__defaults__]
    if inspect.ismethod(value):
        return value.__self__, value.__func__
    if kind is partial:
        return value.func, value.args, value.keywords
    if issubclass(kind, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return list(parts) if len(value) <= _MOST_PARTS else ()
    if inspect.ismodule(value) or inspect.isclass(value):
        return ()
    return _parts(getattr(value, "__dict__", ()))
