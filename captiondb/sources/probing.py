"""Finding images where no folder can be listed: a few are asked for in each likely folder."""

import re
from collections.abc import Iterator

from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath
from captiondb.fs.retries import Denied
from captiondb.runtime.threads import map_in_order

_SAMPLE = 8


def likely_folders(top: AnyPath, annotation: str) -> Iterator[AnyPath]:
    """As `captions_train2017.json` names `train2017`."""
    named = re.findall(r"(?:train|val|test)[a-z]*\d*", annotation)[-1:]
    yield top
    for name in (*named, "images", "Images", *(f"images/{name}" for name in named)):
        yield top / name


def best_folder(folders: list[AnyPath], paths: list[str]) -> AnyPath | None:
    """The first that holds half of a sample, or else the one that holds most."""
    sample = paths[:: len(paths) // _SAMPLE + 1]
    best, most, refusal = None, 0, None
    for folder in folders:
        answers = list(map_in_order(is_there, (folder / p for p in sample), _SAMPLE, _SAMPLE))
        refusal = refusal or next((a for a in answers if isinstance(a, CaptionDBError)), None)
        if answers.count(True) > most:
            best, most = folder, answers.count(True)
            if 2 * most >= len(sample):
                break
    if best is None and refusal:
        raise refusal
    return best


def is_there(path: AnyPath) -> bool | Denied:
    try:
        return path.is_file()
    except Denied as error:  # S3's answer for a missing file, to those who may not list
        return error
