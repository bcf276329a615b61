"""Pickles made by earlier releases name modules that have since moved. These names still import.

Only unpickling uses them. Whoever moves or renames a class that a reader, dataset or loader holds
adds it here, and uses `renaming` for an attribute. tests/formats has a released pickle of each.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# For each former module: its present one, and those of its names that went elsewhere.
_MOVED: dict[str, tuple[str, dict[str, str]]] = {
    "selection": ("sampling.selection", {}),
    "sharing": ("runtime.shared_memory", {}),
    "store.opening": ("store.read.opening", {"_reopen": "store.base._reopen"}),
    "store.remote": ("store.read", {}),
    "store.remote.room": ("store.read.cache_quota", {}),
    "training.layout": ("training.batching", {}),
    "training.place": ("training.schedule", {"Place": "training.schedule.Progress"}),
}


class _FormerModules(MetaPathFinder, Loader):
    """Makes each former module on demand, so that nothing is imported until a pickle asks."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        is_former = name.startswith("captiondb.") and name.removeprefix("captiondb.") in _MOVED
        return ModuleSpec(name, self, is_package=True) if is_former else None

    def exec_module(self, module: ModuleType) -> None:
        home, elsewhere = _MOVED[module.__name__.removeprefix("captiondb.")]

        def find(name: str) -> Any:
            present, _, name = elsewhere.get(name, f"{home}.{name}").rpartition(".")
            return getattr(import_module(f"captiondb.{present}"), name)

        vars(module)["__getattr__"] = find


def install() -> None:
    sys.meta_path.append(_FormerModules())


def renaming(**renamed: str) -> Callable[[Any, dict[str, Any]], None]:
    """A `__setstate__` for a class whose attributes were renamed, given as `former="present"`."""

    def restore(self: Any, state: dict[str, Any]) -> None:
        vars(self).update({renamed.get(name, name): value for name, value in state.items()})

    return restore
