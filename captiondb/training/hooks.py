"""Running users' code reproducibly, and saying which record it failed on."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from captiondb.store.base import ImageId


def seed_globals(key: int) -> None:
    random.seed(key)
    np.random.seed(key % 2**32)
    torch.default_generator.manual_seed(key)  # `torch.manual_seed` would reseed every GPU too.


@contextmanager
def globals_restored() -> Iterator[None]:
    """Leave the generators of Python, NumPy and torch as they were."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)


@contextmanager
def naming(image_id: ImageId) -> Iterator[None]:
    """Add the record's id to an error's message, keeping its type where that can be built."""
    try:
        yield
    except Exception as error:
        message = f"{error} (while making the sample of image_id {image_id!r})"
        try:
            named = type(error)(message)
        except Exception:
            named = None
        # A loop would take StopIteration for the end of the epoch.
        if named is None or isinstance(named, StopIteration) or "image_id" not in str(named):
            named = RuntimeError(f"{type(error).__name__}: {message}")
        raise named from error
