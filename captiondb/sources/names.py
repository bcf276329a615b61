"""Files' names: how annotations spell a picture's, and which files go with a picture."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from urllib.parse import unquote

from captiondb.fs.path import composed, split_name

PICTURES = tuple(
    f".{suffix}"
    for suffix in (
        *("jpg", "jpeg", "jpe", "jfif", "png", "webp", "tif", "tiff", "bmp", "gif", "avif"),
        *("heic", "heif", "jp2", "ppm", "pgm", "pbm", "pnm"),
    )
)
PICTURE_SUFFIX = f"(?:{'|'.join(map(re.escape, PICTURES))})"  # as a regular expression
CAPTION_SUFFIXES = ("caption", "txt", "text")
LESSER_SUFFIXES = ("captions", "cap", "tags", "wd14", "blip")
MASK_FOLDERS = ("masks", "mask")
_MASK_FOLDER = re.compile(r"masks?|annotations?|labels?|seg(mentations?)?|gt")
_PICTURE_FOLDER = re.compile(r"(jpeg)?(images?|imgs?)|photos?|pictures?|rgb|")
_MASK_START = re.compile(r"^(mask|seg)[._-]")
MASK_ENDING = re.compile(r"[._-](mask|masklabel|condlabel|seg|segmentation|matte)$")

_PICTURE_IN_TEXT = re.compile(PICTURE_SUFFIX, re.IGNORECASE)
_ABSOLUTE = re.compile(r"[/\\]|[A-Za-z]:[/\\]|file://")
_ABOUT_THE_DATASET = re.compile(
    r"(readme|licen[sc]e|copying|credits|notice|citation|requirements)([-_. ].*)?", re.IGNORECASE
)
_BEFORE_A_SUFFIX = re.compile(r"[._-]")
_LONGEST_SUFFIX = 3  # parts, as in `a_caption.en.txt`

Sidecars = dict[str, dict[str, str]]  # by picture, and then by suffix in lower case


def start_of(name: str) -> str:
    if _ABSOLUTE.match(name):
        return "/"
    return ".." if ".." in name and ".." in split_name(name) else ""


def parsed(name: str) -> tuple[str, tuple[str, ...]]:
    """How a name starts (`/`, `..` or neither), and its steps from there down."""
    if "/" not in name and "\\" not in name:
        return "", (name,)
    start = start_of(name)
    if name.startswith("file://"):
        name = unquote(name[len("file://") :])
    steps: list[str] = []
    for step in split_name(name):
        if step != "..":
            steps.append(step)
        elif steps:
            steps.pop()
    return start, tuple(steps)


def is_picture(name: str) -> bool:
    return name.lower().endswith(PICTURES)


def folded(name: str) -> str:
    return composed(name).casefold()


def bare(name: str) -> str:
    """Without case, the spelling of accents, or a picture's suffix."""
    name = folded(name)
    return name.rpartition(".")[0] if name.endswith(PICTURES) else name


def mentions_picture(text: str) -> bool:
    return bool(_PICTURE_IN_TEXT.search(text))


def is_about_the_dataset(name: str) -> bool:
    return bool(_ABOUT_THE_DATASET.fullmatch(name.rpartition("/")[2]))


def masks_among(pictures: list[str]) -> dict[str, str]:
    """Each mask's picture. A mask has that one's name, beside `mask` or in the likes of `gt/`."""
    stems = {}
    for name in pictures:
        folder, _, stem = name.lower().rpartition(".")[0].rpartition("/")
        own = _MASK_START.sub("", MASK_ENDING.sub("", stem))
        if any(map(_MASK_FOLDER.fullmatch, folder.split("/"))):
            stems[name] = own
        elif own != stem:
            stems[name] = f"{folder}/{bare(own)}"
    owners = {}
    for name in pictures if stems else ():
        if name not in stems:
            folder, _, stem = name.lower().rpartition(".")[0].rpartition("/")
            owners[stem] = owners[f"{folder}/{stem}"] = name
    found = {name: owners[stem] for name, stem in stems.items() if stem in owners}
    return {name: owner for name, owner in found.items() if not _are_of_two_classes(name, owner)}


def _are_of_two_classes(one: str, other: str) -> bool:
    """As `masks/1.jpg` and `hats/1.jpg` are."""
    (*above, folder, name), (*other_above, other_folder, other_name) = (
        f"/{path}".lower().split("/") for path in (one, other)
    )
    are_alike = (above, name) == (other_above, other_name) and folder != other_folder
    return are_alike and not _PICTURE_FOLDER.fullmatch(other_folder)


def png_twins(pictures: list[str]) -> dict[str, str]:
    """The PNG files that have the name of a picture in another format, each with that one."""
    stems = {name[:-4]: name for name in pictures if name.lower().endswith(".png")}
    others = (name for name in (pictures if stems else ()) if not name.lower().endswith(".png"))
    return {stems[stem]: name for name in others if (stem := name.rpartition(".")[0]) in stems}


@dataclass
class Pairing:
    """A folder's files. `sidecars` has only the pictures with any."""

    pictures: list[str]
    sidecars: Sidecars = field(default_factory=dict)
    loose: list[str] = field(default_factory=list)  # the files that go with no picture


def _stems(picture: str) -> tuple[str, str]:
    """For `a.jpg.txt`, and for `a.txt`."""
    return picture, picture.rpartition(".")[0]


def _cuts(name: str) -> Iterator[tuple[str, str]]:
    """Each way to cut a file's name into a stem and a suffix, the shortest suffix first."""
    name = composed(name).removesuffix(".gz")
    if (dot := name.rfind(".")) > (slash := name.rfind("/")):
        marks = [mark.start() for mark in _BEFORE_A_SUFFIX.finditer(name, slash + 2, dot + 1)]
        yield from (
            (name[:at], name[at + 1 :].lower()) for at in marks[: -_LONGEST_SUFFIX - 1 : -1]
        )


def pair(names: list[str]) -> Pairing:
    """A longer suffix, as in `a.en.txt` or `a_caption.txt`, counts if half of the pictures have it.

    Otherwise `cat_black.txt`, whose picture is missing, would go with `cat.jpg`.
    """
    pairing = Pairing([])
    others: list[str] = []
    for name in names:
        (pairing.pictures if name.lower().endswith(PICTURES) else others).append(name)
    wanted = {stem.casefold() for name in others for stem, _ in _cuts(name)}
    owners = defaultdict(list)
    folders = {name.rpartition("/")[0] for name in others}
    for picture in pairing.pictures:
        if picture.rpartition("/")[0] in folders:
            for stem in wanted.intersection(_stems(folded(picture))):
                owners[stem].append(picture)

    cuts = {n: next((cut for cut in _cuts(n) if cut[0].casefold() in owners), None) for n in others}
    counts = Counter(cut[1] for cut in cuts.values() if cut)
    for name, cut in cuts.items():
        free = []
        if cut and ("." not in cut[1] or 2 * counts[cut[1]] >= len(pairing.pictures)):
            found = owners[cut[0].casefold()]
            found = [one for one in found if cut[0] in _stems(composed(one))] or found
            free = [one for one in found if cut[1] not in pairing.sidecars.get(one, ())]
            for picture in free:
                pairing.sidecars.setdefault(picture, {})[cut[1]] = name
        if not free:
            pairing.loose.append(name)
    return pairing


def _folders(name: str) -> list[str]:
    return folded(name).split("/")[:-1]


def parallel_folders(pictures: list[str], texts: Iterable[str]) -> dict[str, Sidecars]:
    """For each folder that holds no picture, the pictures whose names its files have.

    `text/cats/1.txt` goes with `images/cats/1.jpg`, and never with `images/dogs/1.jpg`. A file that
    fits two pictures goes with neither.
    """
    by_stem = defaultdict(list)
    for text in texts:
        by_stem[folded(text).rpartition("/")[2].rpartition(".")[0]].append(text)
    namesakes, known = defaultdict(list), set()
    for picture in pictures if by_stem else ():
        known.update(_folders(picture))
        for stem in by_stem.keys() & _stems(folded(picture).rpartition("/")[2]):
            namesakes[stem].append(picture)

    found: dict[str, Sidecars] = defaultdict(dict)
    for stem, candidates in namesakes.items():
        steps = {picture: set(_folders(picture)) for picture in candidates}
        for text in sorted(by_stem[stem], key=lambda text: len(set(_folders(text)) - known)):
            own = [step for step in _folders(text) if step not in known]
            shared = known.intersection(_folders(text))
            fitting = [picture for picture in candidates if shared <= steps[picture]]
            if own and len(fitting) == 1:
                suffix = text.rpartition(".")[2].lower()
                found[own[0]].setdefault(fitting[0], {}).setdefault(suffix, text)
    return found
