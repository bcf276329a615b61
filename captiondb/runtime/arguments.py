"""Checks of the arguments that users pass. Each names the argument and shows the value."""

import math
import numbers
import operator
import re
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from captiondb.errors import UsageError

_SIZE = re.compile(r"(\d+(?:\.\d+)?(?:e\d\d?)?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)


def check_int(name: str, value: Any, least: int | None = None, most: int | None = None) -> int:
    """`value` as a plain `int`. NumPy's and PyTorch's integers pass; `True` and `2.0` do not."""
    try:
        number = operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if least is not None and number < least:
        raise UsageError(f"{name} must be at least {least}, not {number}")
    if most is not None and number > most:
        raise UsageError(f"{name} must be at most {most}, not {number}")
    return number


def check_number(name: str, value: Any, least: float, most: float) -> float:
    value = value.tolist() if hasattr(value, "tolist") else value  # a tensor of one number
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not least <= float(value) <= most:
        raise UsageError(f"{name} must be from {least} to {most}, not {value}")
    return float(value)


def check_interval(name: str, pair: Any, least: float, most: float) -> tuple[float, float]:
    """Two numbers within these limits, the smaller first."""
    ends = pair.tolist() if hasattr(pair, "tolist") else pair
    if not isinstance(ends, Sequence) or len(ends) != 2:
        raise TypeError(f"{name} must be a pair (least, most), not {pair!r}")
    low, high = (check_number(name, end, least, most) for end in ends)
    if low > high:
        raise UsageError(f"{name} must be (least, most), not {pair!r}")
    return low, high


def check_bytes(name: str, value: Any, least: int) -> int:
    """A number of bytes, or a size such as "500MB" or "1GiB"."""
    if isinstance(value, str):
        if not (match := _SIZE.fullmatch(value.strip())):
            raise UsageError(f"{name} must be a size such as 500MB or 1GiB, not {value!r}")
        power = " kmgt".index((match[2] or " ").lower())
        value = int(Decimal(match[1]) * (1024 if match[3] else 1000) ** power)
    elif isinstance(value, float) and math.isfinite(value):
        value = int(value)
    return check_int(name, value, least)


def check_storage_options(value: Any) -> None:
    """The value is not shown, as it may hold a secret."""
    if not isinstance(value, Mapping | None):
        raise TypeError(f"storage_options must be a dict, not a {type(value).__name__}")


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be true or false, not {value!r}")


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_seed(name: str, value: Any) -> int:
    """Any 64-bit integer, signed or not, as a signed one. Both spellings give the same order."""
    return (check_int(name, value, -(2**63), 2**64 - 1) + 2**63) % 2**64 - 2**63


def check_index(index: Any, count: int) -> int:
    """A position from 0, given one that may count from the end."""
    number = operator.index(index)
    if not -count <= number < count:
        raise IndexError(f"index {number} is out of range for {count} records")
    return number % count


def check_indices(values: Any, count: int) -> Any:
    """`check_index`, for a NumPy array."""
    if values.ndim != 1 or (len(values) and values.dtype.kind not in "iu"):
        raise TypeError(f"indices must be integers, or {count} booleans, not {values!r:.80}")
    for extreme in (values.min(), values.max()) if len(values) else ():
        check_index(extreme, count)
    return values.astype("int64") % max(count, 1)


def in_fixed_order(values: Iterable[Any]) -> list[Any]:
    """As a list. A set is sorted as text, since its own order differs from process to process."""
    return sorted(values, key=str) if isinstance(values, set | frozenset) else list(values)


def parse_int(name: str, text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise UsageError(f"{name} must be a whole number, not {text!r}") from None


def parse_number(name: str, text: str) -> float:
    """An `int` where it can be, so that it prints as it was typed."""
    try:
        value = float(text)
    except ValueError:
        raise UsageError(f"{name} must be a number, not {text!r}") from None
    return int(value) if value.is_integer() else value


def check_unmasked(name: str, array: Any) -> None:
    """NumPy's conversions of a masked array give the values that lie under its mask."""
    if (masked := sys.modules.get("numpy.ma")) and masked.is_masked(array):
        raise UsageError(
            f"{name} is a NumPy masked array, whose mask cannot be stored. Say what the masked "
            "places are to hold, as in array.filled(255)"
        )
