"""A sample's caption: chosen, kept true of a mirrored picture, transformed, and perhaps dropped.

A flip swaps left and right in English. Both words have other meanings, as in "left alone" and
"right next to", so each is taken for a direction unless the words around it say otherwise.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from captiondb.errors import naming
from captiondb.pipeline.recipe import Recipe
from captiondb.sampling import order
from captiondb.sampling.order import RandomKeys
from captiondb.store import caption_fields
from captiondb.store.base import RecordHeader
from captiondb.store.conversations import QUESTIONS

_SIDES = re.compile(r"\b(?:left|right)(?=(most|wards?|hand(?:ed)?)?\b)", re.IGNORECASE)
# Words in quotation marks are a sign's or a speaker's. An apostrophe has a letter on both sides.
_QUOTED = re.compile(
    r"""(?<!\w)(?:"[^"]*"|``.*?''|['\u2018](?!\d\ds)(?:[^'\u2019]|(?<=\w)['\u2019](?=\w))*['\u2019](?!\w))"""
    r"|\u201c[^\u201d]*\u201d|\u00ab[^\u00bb]*\u00bb"
)
_LONGEST_SIGN = 3  # words
_CONTEXT = 48  # characters on each side of a word


def _one_of(words: str) -> str:
    return rf"\b(?:{'|'.join(words.split())})\b"


_SIDE = _one_of("left right")
_JOINED = rf"(?:[ -]{_one_of('and or to then not')}[ -]|, |/|-)"
_TURNING = _one_of(
    r"(?:turn|bank|veer|lean|head|point|look|tilt|shift|steer|swing|bend|pan|walk)(?:s|ed|ing)? "
    r"(?:fac|mov|curv|gaz|glanc|star|angl|swerv|swip|merg)(?:e|es|ed|ing) go(?:es|ing)? "
    r"keep(?:s|ing)?"
)
_MOVING = _one_of(
    r"runs? running galloping trotting jumping leaping flying swimming sliding slides? skiing "
    r"sailing driving riding travell?ing rolling"
)
_BODY = _one_of("arm leg foot eye ear wing paw shoulder knee wrist elbow cheek lane")
_PLACING = _one_of(
    "the a an his her its their my your our whose to from on at towards? far upper lower top "
    "bottom front back rear middle cent(?:er|re) stage camera screen frame hard sharp "
    "pictured shown second third fourth"
)
_HELPING = _one_of(
    "am is are was were be been being has have had having get gets got getting just still "
    "already i you he she we they who that which someone somebody nothing"
)
_AMOUNT = _one_of(
    r"\d+ one two three four five six seven eight nine ten few some any no none only much many "
    "little half couple"
)
_PLACE = _one_of(
    "about above across after against ahead along alongside amid among around at atop away back "
    "before behind below beneath beside between by down here in inside into near next now off on "
    "onto out outside over past there through to towards? under underneath up upon when where"
)
_STATE = _one_of(
    "alone overnight open ajar closed empty full blank bare ashore outdoors indoors home town "
    "luggage his her their its them him it a an the some for with without from as "
    r"un\w+(?:ed|en|made|done) abandoned stranded parked scattered strewn exposed "
    "standing lying laying sitting hanging running leaning waiting burning"
)
_CORRECT = _one_of(
    "time moment way place size amount answer thing choice temperature person words? tools?"
)
_STRAIGHT = _one_of("at into through past ahead")
_CLOSE = _one_of("next beside there here now")

# The first rule that fits decides. `@` is the word, and the flag says whether it is a direction.
_COMMON = [
    (rf"{_SIDE}{_JOINED}(?:the )?@|@{_JOINED}(?:the )?{_SIDE}", True),
    (rf"@[ -]{_one_of('of sides? hand hands handed hander most')}", True),
]
_RULES = {
    "left": [
        (rf"{_one_of('what nothing little much anything')}(?:'s| is| was)? @ of\b", False),
        (r"\b(?:all|everything|only thing) that(?:'s| is| was) @ of\b", False),
        (r"@[ -]overs\b|@-over\b", False),
        *_COMMON,
        (rf"(?:{_PLACING}|{_TURNING}|{_MOVING})[ -]@|@ {_BODY}", True),
        (rf"(?:{_HELPING}|\b(?:what|who|that|it|he|she)'s|'ve) (?:\w+ly |all |not )?@", False),
        (rf"@[ -]{_STATE}|(?:\w |^)@ {_PLACE}|@[ -]behind\b", False),
        (rf"{_AMOUNT} (?:\w+ ){{0,3}}@ ?(?:[.!]|$)", False),
    ],
    "right": [
        (rf"@[ -]{_one_of('(?:tri)?angle[sd]? of.way side.up way.up whales? click')}", False),
        (rf"{_one_of('the a an')} @ {_CORRECT}", False),
        (r"\b(?:has|have|had) (?:the|a|no) @ to\b|\b(?:gets?|got) it @", False),
        (rf"@ to {_one_of('vote life choose know remain')}", False),
        *_COMMON,
        (rf"\b(?:look|star|point|gaz|head|walk|go)\w* @ {_STRAIGHT}", False),
        (rf"{_one_of('back front top on pictured shown')} @ {_CLOSE}", False),
        (rf"(?:{_PLACING}|{_TURNING}|'s)[ -]@", True),
        (rf"@ (?:{_PLACE}|{_one_of('from for as')})", False),
        (rf"{_one_of('all just quite not own exactly human civil legal done feels?')} @", False),
        (rf"(?:{_one_of('is are was were')}|\b(?:that|it)'s) @ ?(?:[.,!?]|$)", False),
    ],
}
_COMPILED = {
    word: [(re.compile(pattern), is_direction) for pattern, is_direction in rules]
    for word, rules in _RULES.items()
}


def swap_sides(caption: str) -> str:
    """Swap left and right where they are directions and not quoted, keeping their case."""
    lowered = caption.lower()
    if "left" not in lowered and "right" not in lowered:
        return caption
    # Some files put a whole caption in quotation marks.
    quoted = [
        range(*match.span())
        for match in _QUOTED.finditer(caption)
        if match[0] != caption.strip().rstrip(". ") or len(match[0].split()) <= _LONGEST_SIGN
    ]

    def swapped(match: re.Match[str]) -> str:
        return match[0] if any(match.start() in span for span in quoted) else _mirrored(match)

    return _SIDES.sub(swapped, caption)


def swap_prompts(extra: dict[str, Any]) -> dict[str, Any]:
    """Swap them in the questions among a record's extra fields, and among each caption's.

    Its conversations are left out, as their answers are no longer the captions.
    """
    swapped = {
        name: swap_sides(extra[name]) for name in QUESTIONS if isinstance(extra.get(name), str)
    }
    return caption_fields.mapped(
        caption_fields.without_conversations(extra) | swapped, swap_prompts
    )


def _mirrored(match: re.Match[str]) -> str:
    word = match[0]
    is_compound = bool(match[1])  # "Leftmost" and its like have no other meaning.
    if word.lower() not in _COMPILED or not (is_compound or _is_direction(match)):
        return word
    other = "right" if word.lower() == "left" else "left"
    if word.isupper():
        return other.upper()
    return other.capitalize() if word[0].isupper() else other


def _is_direction(match: re.Match[str]) -> bool:
    (start, end), text = match.span(), match.string
    sides = text[max(start - _CONTEXT, 0) : start], text[end : end + _CONTEXT]
    context = "@".join(side.replace("@", " ") for side in sides)
    context = " ".join(context.lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").split())
    rules = _COMPILED[match[0].lower()]
    return next((is_direction for rule, is_direction in rules if rule.search(context)), True)


def caption_numbers(
    recipe: Recipe, headers: Sequence[RecordHeader], keys: RandomKeys
) -> list[int] | None:
    """Which caption each record gives, or -1 if it has none. None with `caption="all"`."""
    if recipe.caption == "all":
        return None
    picks = order.uniform(keys, "caption", 2)[:, 0] * (recipe.caption == "random")
    counts = np.array([len(header.captions) for header in headers])
    numbers: list[int] = np.where(counts, picks * counts, -1).astype(np.int64).tolist()
    return numbers


def dropped_captions(recipe: Recipe, keys: RandomKeys) -> list[bool]:
    """Which samples lose their caption to `caption_dropout`."""
    dropped: list[bool] = (
        order.uniform(keys, "caption", 2)[:, 1] < recipe.caption_dropout
    ).tolist()
    return dropped


def choose_captions(
    recipe: Recipe, headers: Sequence[RecordHeader], keys: RandomKeys, flipped: Sequence[bool]
) -> list[str] | list[list[str]]:
    """A caption for each record, or with `caption="all"` a list of them."""
    if (numbers := caption_numbers(recipe, headers, keys)) is None:
        chosen = [list(header.captions) for header in headers]
    else:
        chosen = [
            [header.captions[number] if header.captions else ""]
            for header, number in zip(headers, numbers, strict=True)
        ]
    if recipe.swap_left_right:
        chosen = [
            list(map(swap_sides, texts)) if swap else texts
            for texts, swap in zip(chosen, flipped, strict=True)
        ]
    if recipe.caption_transform is not None:
        seeds = order.keys(keys, order.key("caption_transform")).tolist()
        chosen = [
            _transformed(recipe.caption_transform, texts, header, seed)
            for texts, header, seed in zip(chosen, headers, seeds, strict=True)
        ]
    if recipe.caption_dropout:
        chosen = [
            [""] * len(texts) if is_dropped else texts
            for texts, is_dropped in zip(chosen, dropped_captions(recipe, keys), strict=True)
        ]
    return chosen if recipe.caption == "all" else [texts[0] for texts in chosen]


def _transformed(
    transform: Callable[[str, np.random.Generator], str],
    texts: list[str],
    header: RecordHeader,
    seed: int,
) -> list[str]:
    rng = np.random.default_rng(seed)
    try:
        results = [transform(text, rng) for text in texts]
        for result in results:
            if not isinstance(result, str):
                raise TypeError(f"caption_transform must return a str, not {result!r:.80}")
    except Exception as error:
        raise naming(error, header.image_id) from error
    return list(map(str, results))  # `rng.choice` gives NumPy's kind of str.
