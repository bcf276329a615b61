"""A reader in a notebook: a small grid that needs no script, style sheet or server."""

import html
import re
from functools import partial

from captiondb.sampling.selection import Selection
from captiondb.store.base import DamagedRecord, RecordHeader
from captiondb.viewer.records import previews, read_each

_SHOWN, _SIDE, _LONGEST_TEXT = 8, 256, 200
_SURROGATES = re.compile("[\ud800-\udfff]")  # A notebook is saved as UTF-8, which has none.

# Colours are the notebook's own, or translucent, so that they suit light and dark themes.
_GRID = "display:grid;grid-template-columns:repeat(auto-fill,minmax(160px,1fr));gap:14px"
_FRAME = "width:100%;height:130px;margin:0 0 5px;border-radius:6px;background:rgba(128,128,128,.12)"
_ID = "opacity:.6;max-height:4.2em;overflow-y:auto"
_DAMAGE = "display:grid;place-items:center;color:#d6453d;font-weight:600"


def html_grid(selection: Selection, title: str) -> str:
    """The first few records, each with its first caption. All text is escaped."""
    store, positions = selection.store, next(selection.runs(_SHOWN), [])
    headers = read_each(store, partial(store.headers, images=False), positions)
    figures = map(_figure, headers, previews(store, positions, _SIDE))
    more = f" (the first {len(positions)})" if selection.count > len(positions) else ""
    return (
        # These classes keep MathJax from typesetting what lies between two dollar signs.
        '<div class="tex2jax_ignore mathjax_ignore" style="max-width:760px">'
        f'<p style="margin:0 0 10px"><b>{_text(title)}</b>{more}</p>'
        f'<div style="{_GRID}">{"".join(figures)}</div></div>'
    )


def _figure(header: RecordHeader | DamagedRecord, picture: str | DamagedRecord) -> str:
    if isinstance(picture, DamagedRecord):
        top = f'<div style="{_FRAME};{_DAMAGE}">Damaged record</div>'
    else:
        top = f'<img src="{picture}" alt="" style="{_FRAME};display:block;object-fit:contain">'
    if isinstance(header, DamagedRecord):
        text = _text(str(header))
    else:
        text = (
            f'<div dir="auto">{_text(header.captions[0]) if header.captions else ""}</div>'
            f'<div style="{_ID}">{_text(str(header.image_id), None)}</div>'
        )
    return (
        '<figure style="margin:0;font-size:12px;line-height:1.4;overflow-wrap:anywhere">'
        f"{top}<figcaption>{text}</figcaption></figure>"
    )


def _text(text: str, longest: int | None = _LONGEST_TEXT) -> str:
    short = text if text[:longest] == text else text[:longest] + "…"
    return html.escape(_SURROGATES.sub("\ufffd", short))
