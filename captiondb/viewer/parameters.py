"""Numbers from a URL's text. An error names the parameter and shows the value."""

from collections.abc import Mapping

from captiondb.errors import UsageError
from captiondb.runtime.arguments import check_int

MOST = 100  # records in one answer


def whole_number(name: str, text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise UsageError(f"{name} must be a whole number, not {text!r}") from None


def number(name: str, text: str) -> float:
    """An `int` where it can be, so that it prints as it was typed."""
    try:
        value = float(text)
    except ValueError:
        raise UsageError(f"{name} must be a number, not {text!r}") from None
    return int(value) if value.is_integer() else value


def span(parameters: Mapping[str, str], names: tuple[str, str] = ("start", "stop")) -> range:
    """Part of a list, and no more of it than one answer should hold."""
    start, stop = (whole_number(name, parameters.get(name, "")) for name in names)
    return range(check_int(names[0], start, 0), check_int(names[1], stop, start, start + MOST))
