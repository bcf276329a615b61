"""Finding the dataset in a folder: the files that say what it holds."""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePosixPath

from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath
from captiondb.fs.retries import Unreachable
from captiondb.fs.zips import unzipped
from captiondb.runtime.messages import progress_bar
from captiondb.sources import manifests, splits
from captiondb.sources.base import PREVIEWED, Skip, SourceOptions
from captiondb.sources.formats import FORMATS, REGISTERED, coco, packed, sidecars
from captiondb.sources.names import CAPTION_SUFFIXES, is_about_the_dataset, mentions_picture, pair
from captiondb.sources.roles import SeveralColumns, choose_roles
from captiondb.sources.spec import InputFiles, InputFormat, SourceSpec, files_text
from captiondb.sources.splits import Labels
from captiondb.sources.text import TextFile, Undecodable
from captiondb.store.manifest import MANIFEST, SHARD_NAME

IMAGE_FOLDER = "folder"  # Hugging Face's format, which has a table in each folder of pictures

_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_PART = re.compile(r"(.*/)?part-\d[^/]*")  # of a table that Spark wrote
_DEEPEST_ANNOTATION = 2  # folders down
_DEEPEST_LIST = 3
_MOST_TRIED = 200
_USUAL = re.compile(r"(captions|annotations|results)\.\w+(\.gz)?|flickr8k\.token\.txt")
_NOT_CAPTIONS = re.compile(
    r"(instances|person_keypoints|panoptic|stuff)_.*|.*(\.skipped\.jsonl|\.unlisted\.jsonl|"
    r"_stats\.json)|(dataset_(infos?|dict)|state|package)\.json|cache-.*\.arrow|lock\.mdb|~\$.*"
)
_CODE = re.compile(
    r".*\.(py|pyc|sh|bat|ipynb|log|lock|toml|ini|cfg|safetensors|ckpt|css|js)|events\.out\..*"
)
_SELDOM_CAPTIONS = re.compile(r".*\.(md|rst|npy|npz|pt|mp4|mov|svg|ico|html?|pdf)|[^.]*")
_AROUND_NAMES = re.compile(r'["/\\,;|#\t\r\n]')


def find_dataset(folder: AnyPath, options: SourceOptions, with_images: bool) -> SourceSpec:
    """The spec's `files` are the annotation files or the shards, or for sidecars the folder."""
    folder.check_finished()
    spec = SourceSpec(str(folder), options, with_images, folder=folder)
    if options.format in (None, "captiondb") and packed.holds_shards(folder, options):
        spec.files = {folder / MANIFEST: None}
    elif options.format in (None, "coco") and (found := coco.root_files(folder)):
        spec.files = coco.choose_files(folder, found, options.split)
        spec.unread = [f"annotations/{one.name}" for one in found.values() if one not in spec.files]
    else:
        spec = _FolderSearch(spec, folder).find()
    if len(spec.files) == 1 and next(iter(spec.files)).name != MANIFEST:
        spec.name = str(*spec.files)
    return spec


def is_metadata(name: str) -> bool:
    return name.rpartition("/")[2].lower().removesuffix(".gz") in _METADATA


def _may_hold_captions(name: str) -> bool:
    own = name.rpartition("/")[2].lower()
    if _NOT_CAPTIONS.fullmatch(own) or _CODE.fullmatch(own) or is_about_the_dataset(own):
        return False
    return "caption" in own or not _SELDOM_CAPTIONS.fullmatch(own)


class _FolderSearch:
    """Chooses among a folder's files, and refuses where two could be the dataset."""

    def __init__(self, spec: SourceSpec, folder: AnyPath) -> None:
        self._spec, self._folder, self._options = spec, folder, spec.options
        self._pairing = pairing = pair(list(progress_bar("Listing", None, folder.walk())))
        self._pictures, self._sidecars = pairing.pictures, pairing.sidecars
        near = [name for name in pairing.loose if name.count("/") <= _DEEPEST_LIST]
        lists = splits.find_lists(folder, near, spec.options)
        spec.lists = {folder / name: split for name, split in lists.items()}
        pairing.loose = [name for name in pairing.loose if name not in lists]
        files = (name.rpartition("/") for name in pairing.loose)
        own = {f"{above}/{MANIFEST}" for above, _, name in files if SHARD_NAME.fullmatch(name)}
        self._others = [n for n in pairing.loose if n not in own and _may_hold_captions(n)]

        self._configured = manifests.configured_files(folder, pairing.loose, spec.options)
        kinds = {PurePosixPath(name).suffix for name in self._configured}
        stale = manifests.stale_files(folder, pairing.loose, spec.options)
        self._candidates = [
            name
            for name in self._others
            if name not in stale
            if name in self._configured
            or is_metadata(name)
            or PurePosixPath(name).suffix not in kinds
        ]
        self._refused: dict[str, CaptionDBError] = {}  # files that may be meant as annotations

    def find(self) -> SourceSpec:
        spec, folder = self._spec, self._folder
        chosen = self._choose()
        if isinstance(chosen, SourceSpec):
            return chosen
        if chosen is None:
            spec.files, spec.listing = {folder: None}, self._pairing
        else:
            spec.files = {folder / name: split for name, split in chosen.items()}
        beside = (name for own in self._sidecars.values() for name in own.values())
        spec.unread = [
            name
            for name in (*self._others, *filter(_may_hold_captions, beside))
            if chosen is None or not (name in chosen or name.lower().endswith(".zip"))
        ]
        return spec

    def _choose(self) -> Labels | SourceSpec | None:
        """The files, or the dataset in the folder's only zip. None stands for its pictures."""
        format = self._options.format
        is_open = format is None
        wants_pictures = self._options.no_captions and self._spec.with_images and self._pictures
        if format == "sidecars" or (is_open and wants_pictures and not self._has_split_tables()):
            return None
        names = list(filter(is_metadata, self._candidates))
        if format in (None, IMAGE_FOLDER) and names:
            return self._one_in_each(self._of_split(names), lambda name, _: name.rpartition("/")[0])
        formats = REGISTERED if format is None else [FORMATS[format]] if format in FORMATS else []
        single = [one for one in formats if not one.sharded]
        names = self._annotations([one for one in single if not one.comes_last])
        if is_open and names[1:] and self._are_one_for_each_picture(names):
            return None
        if names and not (is_open and self._sidecars_prevail(names)):
            return self._tables(names)
        suffixes = {suffix for own in self._sidecars.values() for suffix in own}
        if is_open and any(sidecars.is_caption(suffix, self._options) for suffix in suffixes):
            return None
        for one in formats:
            if one.sharded and (names := self._ending(*one.suffixes)):
                return self._of_split(names)
        if names := self._annotations([one for one in single if one.comes_last]):
            return self._tables(names)
        if is_open and sidecars.SidecarFolder(self._spec, self._pairing).parallel:
            return None
        if self._refused:
            raise self._first_refusal()
        only_captions = not self._spec.with_images and self._ending(".txt", ".caption")
        if is_open and (self._pictures or only_captions):
            return None
        if format in (None, "captiondb", "virtex") and (names := self._ending(".mdb", ".lmdb")):
            return self._tables(names)
        if len(zips := self._ending(".zip")) == 1 and not self._folder.archive:
            archive = unzipped(self._folder / zips[0])
            return find_dataset(archive, self._options, self._spec.with_images)
        wanted = f"no {format} dataset" if format else "no pictures, annotations, tars or Parquet"
        raise CaptionDBError(
            f"{self._folder}: nothing to pack, as it holds {wanted}. Give the dataset's folder, "
            "or its annotation file."
            + (f" Not read: {files_text(self._others)}." if self._others else "")
        )

    def _ending(self, *suffixes: str) -> list[str]:
        return [name for name in self._candidates if name.lower().endswith(suffixes)]

    def _are_one_for_each_picture(self, names: list[str]) -> bool:
        """As `meta/1.json` is for `images/1.jpg`."""
        stems = {PurePosixPath(name).stem for name in self._pictures}
        return all(n.endswith(".json") and PurePosixPath(n).stem in stems for n in names)

    def _sidecars_prevail(self, annotations: list[str]) -> bool:
        """Over files that name none of the pictures, such as a trainer's settings."""
        captioned = sum(
            not own.keys().isdisjoint(CAPTION_SUFFIXES) for own in self._sidecars.values()
        )
        if 2 * captioned <= len(self._pictures):
            return False
        pictures = {name.rpartition("/")[2] for name in self._pictures}
        for name in annotations:
            head = TextFile(self._folder / name, self._options).head
            if not pictures.isdisjoint(map(str.strip, _AROUND_NAMES.split(head))):
                raise CaptionDBError(
                    f"{self._folder} has captions both in {name} and beside its pictures. Give "
                    "that file as the source, or use --format sidecars."
                )
        return True

    def _annotations(self, formats: list[InputFormat]) -> list[str]:
        """The files of these formats that hold captions, or that may well."""
        suffixes = tuple(suffix for format in formats for suffix in format.suffixes)
        names = [
            name
            for name in self._candidates
            if name.lower().removesuffix(".gz").endswith(suffixes)
            and (name.count("/") <= _DEEPEST_ANNOTATION or _PART.fullmatch(name))
        ]
        names.sort(key=lambda name: (name.count("/"), name.endswith(".txt")))
        found = []
        for number, name in enumerate(names):
            inputs = InputFiles(self._spec, [self._folder / name])
            format = next(one for one in formats if inputs.has_suffix(*one.suffixes))
            try:
                if _PART.fullmatch(name) or (number < _MOST_TRIED and format.has_captions(inputs)):
                    found.append(name)
            except Unreachable:
                raise
            except CaptionDBError as error:
                self._refused[name] = error
        return found + [n for n in names if n in self._refused and self._is_rival(n, found)]

    def _is_rival(self, name: str, readable: list[str]) -> bool:
        """Whether a refused file may be the dataset, or a split of it, and so must be read."""
        covered = {splits.split_in(one, self._options.split) for one in readable}
        own = splits.split_in(name, self._options.split)
        if own and covered and covered.isdisjoint([own, None]):
            return True
        if not isinstance(self._refused[name], SeveralColumns | Undecodable):
            return False
        head = TextFile(self._folder / name, self._options).head
        return "caption" in name.lower() or mentions_picture(head.replace("\0", ""))

    def _first_refusal(self) -> CaptionDBError:
        name = min(self._refused, key=lambda name: splits.split_in(name) != self._options.split)
        error = self._refused[name]
        if self._pictures and "--no-captions" not in str(error):
            return CaptionDBError(f"{error} Or pack the pictures alone with --no-captions.")
        return error

    def _has_split_tables(self) -> bool:
        """Such a table must be obeyed, even if its captions are not wanted."""
        for name in self._annotations([one for one in REGISTERED if not one.sharded]):
            if splits.split_in(name, self._options.split):
                return True
            inputs = InputFiles(self._spec, [self._folder / name])
            with suppress(CaptionDBError):
                format = next((one for one in REGISTERED if one.is_format_of(inputs)), None)
                for table in format.open(inputs) if format else ():
                    roles = table.roles or choose_roles(
                        name, table.rows(), self._options, most=PREVIEWED
                    )
                    rows = (row for row in table.rows() if not isinstance(row, Skip))
                    if table.split or (roles and any(roles.splits.label(row[1]) for row in rows)):
                        return True
        return False

    def _of_split(self, names: list[str]) -> Labels:
        labels = splits.splits_of(names, self._options.split)
        labels = {name: self._configured.get(name) or label for name, label in labels.items()}
        return splits.choose_files(str(self._folder), labels, self._options.split)

    def _tables(self, names: list[str]) -> Labels:
        """One for each of the wanted splits, or all the parts of one table."""
        chosen = self._of_split(names)
        if all(name in self._configured or _PART.fullmatch(name) for name in chosen):
            return chosen
        return self._one_in_each(chosen, lambda name, split: split)

    def _one_in_each(self, chosen: Labels, place_of: Callable[[str, str | None], object]) -> Labels:
        places = defaultdict(list)
        for name, split in chosen.items():
            places[place_of(name, split)].append(name)
        if None in places:  # A file of no split may hold all of them.
            places = defaultdict(list, {None: list(chosen)})
        found = {}
        for names in places.values():
            usual = [name for name in names if _USUAL.fullmatch(name.rpartition("/")[2].lower())]
            if len(names := usual if len(usual) == 1 else names) > 1:
                raise CaptionDBError(
                    f"{self._folder} has several files that may hold the captions (found: "
                    f"{', '.join(names[:20])}). Give one of them as the source, or choose with "
                    "--format."
                )
            found[names[0]] = chosen[names[0]]
        return found
