"""Choosing a caption, and keeping it true of a mirrored picture."""

import re

_SIDES = re.compile(r"\b(?:[Ll][Ee][Ff][Tt]|[Rr][Ii][Gg][Hh][Tt])\b")


def swap_sides(caption: str) -> str:
    """Swap the whole words left and right, keeping their case."""
    lowered = caption.lower()
    return _SIDES.sub(_other_side, caption) if "left" in lowered or "right" in lowered else caption


def _other_side(match: re.Match[str]) -> str:
    word = match[0]
    other = "right" if word.lower() == "left" else "left"
    if word.isupper():
        return other.upper()
    return other.capitalize() if word[0].isupper() else other


def choose(
    captions: list[str], mode: str, number: float, dropped: bool, swap: bool
) -> str | list[str]:
    """`number` is random, in [0, 1). Mode "all" gives a list, and the others one caption."""
    if mode == "all":
        return ["" if dropped else swap_sides(text) if swap else text for text in captions]
    if dropped or not captions:
        return ""
    caption = captions[int(number * len(captions)) if mode == "random" else 0]
    return swap_sides(caption) if swap else caption
