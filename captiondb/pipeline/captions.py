"""A sample's caption: chosen, kept true of a mirrored picture, transformed, and perhaps dropped."""

from collections.abc import Callable, Sequence

import numpy as np

from captiondb.errors import naming
from captiondb.pipeline.recipe import Recipe
from captiondb.pipeline.sides import swap_sides
from captiondb.sampling import order
from captiondb.sampling.order import RandomKeys
from captiondb.store.base import Head


def caption_numbers(recipe: Recipe, heads: Sequence[Head], keys: RandomKeys) -> list[int] | None:
    """Which caption each record gives, or -1 if it has none. None with `caption="all"`."""
    if recipe.caption == "all":
        return None
    picks = order.uniform(keys, "caption", 2)[:, 0] * (recipe.caption == "random")
    return [
        int(pick * len(head.captions)) if head.captions else -1
        for head, pick in zip(heads, picks.tolist(), strict=True)
    ]


def choose_captions(
    recipe: Recipe, heads: Sequence[Head], keys: RandomKeys, flipped: Sequence[bool]
) -> list[str] | list[list[str]]:
    """A caption for each record, or with `caption="all"` a list of them."""
    if (numbers := caption_numbers(recipe, heads, keys)) is None:
        chosen = [list(head.captions) for head in heads]
    else:
        chosen = [
            [head.captions[number] if head.captions else ""]
            for head, number in zip(heads, numbers, strict=True)
        ]
    if recipe.swap_left_right:
        chosen = [
            list(map(swap_sides, texts)) if swap else texts
            for texts, swap in zip(chosen, flipped, strict=True)
        ]
    if recipe.caption_transform is not None:
        seeds = order.keys(keys, order.key("caption_transform")).tolist()
        chosen = [
            _transformed(recipe.caption_transform, texts, head, seed)
            for texts, head, seed in zip(chosen, heads, seeds, strict=True)
        ]
    if recipe.caption_dropout:
        drops = order.uniform(keys, "caption", 2)[:, 1].tolist()
        chosen = [
            [""] * len(texts) if drop < recipe.caption_dropout else texts
            for texts, drop in zip(chosen, drops, strict=True)
        ]
    return chosen if recipe.caption == "all" else [texts[0] for texts in chosen]


def _transformed(
    transform: Callable[[str, np.random.Generator], str], texts: list[str], head: Head, seed: int
) -> list[str]:
    rng = np.random.default_rng(seed)
    try:
        results = [transform(text, rng) for text in texts]
        for result in results:
            if not isinstance(result, str):
                raise TypeError(f"caption_transform must return a str, not {result!r:.80}")
    except Exception as error:
        raise naming(error, head.image_id) from error
    return list(map(str, results))  # `rng.choice` gives NumPy's kind of str.
