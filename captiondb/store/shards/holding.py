"""Keeping some of a folder's files open, within a share of the process's descriptors."""

import os
import resource
import weakref

_MOST = 640  # More would give other files descriptors above 1,023, which `select` refuses.
_all_held: set[int] = set()


class Holder:
    """The first files to be asked for stay open for as long as this lives."""

    def __init__(self, folder: int) -> None:
        self._folder = folder
        self._held: dict[str, int] = {}
        weakref.finalize(self, _release, self._held).atexit = False

    def descriptor(self, name: str) -> int:
        """-1 if there is no room for it, or it cannot be opened."""
        if name not in self._held and len(_all_held) < _most():
            try:
                file = os.open(name, os.O_RDONLY | os.O_NONBLOCK, dir_fd=self._folder)
            except OSError:
                return -1
            if self._held.setdefault(name, file) == file:
                _all_held.add(file)
            else:  # Another thread was first.
                os.close(file)
        return self._held.get(name, -1)


def _most() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MOST if limit == resource.RLIM_INFINITY else min(limit // 8, _MOST)


def _release(held: dict[str, int]) -> None:
    _all_held.difference_update(held.values())
    for descriptor in held.values():
        os.close(descriptor)
