"""What a checkpoint and a seed know a crop or a step by. These strings may never change."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

_ADDRESS = re.compile(r" at 0x[0-9a-f]+", re.IGNORECASE)


class Described(ABC):
    """Has a name that outlasts its class's: `class Jitter(PixelStep, known_as="ColorJitter")`.

    A subclass that overrides nothing but `__init__` does what its parent does, and keeps that name.
    Any other that gives no name takes its class's.
    """

    stable_name: ClassVar[str]
    # A setting that is added after a release is not described while it has its value here.
    _defaults: ClassVar[Mapping[str, Any]] = {}

    def __init_subclass__(cls, known_as: str | None = None, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        parent, *others = cls.__bases__
        overrides = any(hasattr(parent, own) for own in vars(cls) if not own.startswith("__"))
        if known_as or overrides or others:
            cls.stable_name = known_as or cls.__name__

    def describe(self) -> str:
        """The name and the settings, as text that is the same in every process and release."""
        return _ADDRESS.sub("", self._as_call(self.stable_name, self._shown_settings()))

    def __repr__(self) -> str:
        return self._as_call(type(self).__name__, self._shown_settings())

    def _shown_settings(self) -> dict[str, Any]:
        """The public attributes. A set of strings has another order in each process."""
        return {
            name: sorted(value) if _is_set_of_text(value) else value
            for name, value in vars(self).items()
            if not name.startswith("_")
            and not (name in self._defaults and value == self._defaults[name])
        }

    @abstractmethod
    def _as_call(self, name: str, settings: dict[str, Any]) -> str: ...


def _is_set_of_text(value: Any) -> bool:
    return isinstance(value, set | frozenset) and set(map(type, value)) == {str}
