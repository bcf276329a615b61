"""Running users' code reproducibly."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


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
