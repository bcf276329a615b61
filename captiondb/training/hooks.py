"""Running users' own code reproducibly: the generators that it may draw from are seeded for it."""

import gc
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch

from captiondb.sampling import order


def fresh_keys(count: int) -> order.RandomKeys:
    """From the generator itself: `torch.initial_seed()` never changes in a persistent worker."""
    return torch.randint(2**63 - 1, (count,), device="cpu").numpy().astype(np.uint64)


def seed_globals(key: int) -> None:
    random.seed(key)
    np.random.seed(key % 2**32)
    torch.default_generator.manual_seed(key)  # `torch.manual_seed` would reseed every GPU too.
    _seed_pipelines(key)


@contextmanager
def globals_restored(key: int | None = None) -> Iterator[None]:
    """Leave all the generators that `seed_globals` seeds as they were. `key` seeds them first."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        with _pipelines_restored():
            if key is not None:
                seed_globals(key)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)


@contextmanager
def pipelines_following_torch() -> Iterator[None]:
    """Have albumentations draw from torch's generator, which differs from worker to worker."""
    with _pipelines_restored():
        if _pipelines():
            _seed_pipelines(int(fresh_keys(1)[0]))
        yield


def transformed(transform: Callable[..., Any], image: torch.Tensor) -> Any:
    """albumentations takes an array with its channels last, and everything else the tensor."""
    if not isinstance(transform, _pipeline_classes()):
        return transform(image)
    result = transform(image=np.ascontiguousarray(image.permute(1, 2, 0)))["image"]
    if isinstance(result, np.ndarray):
        return torch.from_numpy(np.ascontiguousarray(np.atleast_3d(result).transpose(2, 0, 1)))
    return result


def forget_pipelines() -> None:
    """A new dataset may come with new ones."""
    _find_pipelines.cache_clear()


def _pipeline_classes() -> tuple[type, ...]:
    module = sys.modules.get("albumentations")
    return () if module is None else (module.BaseCompose, module.BasicTransform)


def _pipelines() -> list[Any]:
    references = _find_pipelines() if _pipeline_classes() else []
    pipelines = (reference() for reference in references)
    return [pipeline for pipeline in pipelines if pipeline is not None]


@cache
def _find_pipelines() -> list[weakref.ref[Any]]:
    """Every albumentations pipeline and step in the process, since a function may use any.

    Each has generators of its own, and every worker starts with a copy in the same state.
    """
    classes = _pipeline_classes()
    found = (one for one in gc.get_objects() if issubclass(type(one), classes))
    return [weakref.ref(one) for one in found if hasattr(one, "py_random")]


def _seed_pipelines(key: int) -> None:
    """Their own `set_random_seed` would have every step draw the same numbers."""
    if pipelines := _pipelines():
        own = order.key("albumentations", key)
        generators = np.random.default_rng(own), random.Random(own)
        for pipeline in pipelines:
            pipeline.random_generator, pipeline.py_random = generators


@contextmanager
def _pipelines_restored() -> Iterator[None]:
    before = [(one, one.random_generator, one.py_random) for one in _pipelines()]
    try:
        yield
    finally:
        for pipeline, *generators in before:
            pipeline.random_generator, pipeline.py_random = generators
