"""Running users' own code reproducibly: the generators that it may draw from are seeded for it."""

import gc
import os
import pickle
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

from captiondb.errors import UsageError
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


def check_uses_own_rng(caption_transform: Callable[[str, np.random.Generator], str]) -> None:
    """It runs on threads, which share the global generators, so those cannot be seeded for it."""

    def states() -> bytes:
        return pickle.dumps(
            [random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()]
        )

    with globals_restored():
        before = states()
        with suppress(Exception):  # It may take only the dataset's own captions.
            caption_transform("A cat, a dog, two birds. They sit.", np.random.default_rng(0))
        if states() != before:
            raise UsageError(
                "caption_transform draws from the global generator of random, NumPy or torch, so a "
                "run could not be repeated or resumed exactly. Draw from its second argument, as "
                "in rng.shuffle(tags) or rng.random()."
            )


def transformed(transform: Callable[..., Any], image: torch.Tensor) -> Any:
    """albumentations takes an array with its channels last, and everything else the tensor."""
    if not isinstance(transform, _pipeline_classes()):
        return transform(image)
    result = transform(image=np.ascontiguousarray(image.permute(1, 2, 0)))["image"]
    if isinstance(result, np.ndarray):
        return torch.from_numpy(np.ascontiguousarray(np.atleast_3d(result).transpose(2, 0, 1)))
    return result


def _pipeline_classes() -> tuple[type, ...]:
    module = sys.modules.get("albumentations")
    return () if module is None else (module.BaseCompose, module.BasicTransform)


class _Pipelines:
    """Every albumentations pipeline and step in the process, since a function may use any.

    Each has generators of its own, and every worker starts with a copy in the same state.
    """

    def __init__(self) -> None:
        self._found: list[weakref.ref[Any]] | None = None
        self._is_wanted = False

    def expect_new(self) -> None:
        """A new function of the user's may come with new ones."""
        self._found, self._is_wanted = None, True

    def before_fork(self) -> None:
        """In a forked worker, the search would copy every page of the parent's heap."""
        if self._is_wanted:
            self()

    def __call__(self) -> list[Any]:
        if self._found is None and (classes := list(_pipeline_classes())):
            for kind in classes:
                classes += kind.__subclasses__()
            kinds = set(map(id, classes))
            found = (one for one in gc.get_objects() if id(type(one)) in kinds)
            self._found = [weakref.ref(one) for one in found if hasattr(one, "py_random")]
        pipelines = (reference() for reference in self._found or ())
        return [pipeline for pipeline in pipelines if pipeline is not None]


_pipelines = _Pipelines()
expect_new_pipelines = _pipelines.expect_new
os.register_at_fork(before=_pipelines.before_fork)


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
