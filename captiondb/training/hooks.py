"""Running users' code reproducibly, and saying which record it failed on."""

import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress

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


def naming(error: Exception, image_id: ImageId) -> Exception:
    """The error with the record's id in its message, and of the same type if that can be built."""
    message = f"{error} (while making the sample of image_id {image_id!r})"
    with suppress(Exception):
        named = type(error)(message)
        # A loop would take StopIteration for the end of the epoch.
        if "image_id" in str(named) and not isinstance(named, StopIteration):
            return named
    return RuntimeError(f"{type(error).__name__}: {message}")
