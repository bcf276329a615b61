"""Finding the dataset in a folder: the files that say what it holds."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePosixPath

from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath
from captiondb.fs.retries import Unreachable
from captiondb.fs.zips import unzipped
from captiondb.runtime.messages import progress_bar
from captiondb.sources import splits
from captiondb.sources.announce import files_text
from captiondb.sources.base import SourceOptions
from captiondb.sources.finding.names import is_picture
from captiondb.sources.finding.pairing import pair
from captiondb.sources.formats import coco, imagefolder, packed, sidecars
from captiondb.sources.formats.registry import FORMATS, REGISTERED
from captiondb.sources.image_splits import SplitClues, find_lists
from captiondb.sources.inputs import InputFiles, InputFormat
from captiondb.sources.sidecar_reader import CAPTION_SUFFIXES, is_about_the_dataset, told_suffixes
from captiondb.sources.text_file import TextFile
from captiondb.store.manifest import MANIFEST

_DEEPEST_ANNOTATION = 2  # folders down
_DEEPEST_LIST = 3
_MOST_TRIED = 200
_USUAL = re.compile(r"(captions|annotations|results)\.\w+(\.gz)?|flickr8k\.token\.txt")
_NOT_CAPTIONS = re.compile(
    r"(instances|person_keypoints|panoptic|stuff)_.*|.*(\.skipped\.jsonl|\.unlisted\.jsonl|"
    r"_stats\.json)|(dataset_(infos?|dict)|state|package)\.json|cache-.*\.arrow|lock\.mdb|~\$.*"
)
_NEVER_CAPTIONS = re.compile(
    r".*\.(md|rst|py|pyc|sh|bat|ipynb|log|lock|toml|ini|cfg|npz|safetensors|ckpt|mp4|mov|svg|ico|"
    r"html?|css|js|pdf)|(?!.*caption)[^.]*"
)
_AROUND_NAMES = re.compile(r'["/\\,;|#\t\r\n]')


def find_dataset(folder: AnyPath, options: SourceOptions, with_images: bool) -> InputFiles:
    """`paths` is then the annotation file or the shards, or for sidecars the folder itself."""
    folder.check_finished()
    if options.format in (None, "captiondb") and packed.holds_shards(folder, options):
        return InputFiles(str(folder), [folder / MANIFEST], options, with_images)
    if options.format in (None, "coco") and (found := coco.split_files(folder)):
        file = coco.split_file(folder, found, options.split)
        inputs = InputFiles(str(file), [file], replace(options, split=None), with_images, folder)
        inputs.clues = SplitClues(next(split for split in found if found[split] is file))
        inputs.unread = [f"annotations/{other.name}" for other in found.values() if other != file]
        return inputs
    contents = list(progress_bar("Listing", None, folder.walk()))
    whole = InputFiles(str(folder), [folder], options, with_images, folder, contents)
    return _FolderSearch(whole, folder).find()


def _may_hold_captions(name: str) -> bool:
    own = name.rpartition("/")[2].lower()
    is_known = _NOT_CAPTIONS.fullmatch(own) or _NEVER_CAPTIONS.fullmatch(own)
    return not (is_known or is_about_the_dataset(own))


class _FolderSearch:
    """Chooses among a folder's files, and refuses where two could be the dataset."""

    def __init__(self, whole: InputFiles, folder: AnyPath) -> None:
        self._whole, self._folder, self._options = whole, folder, whole.options
        self._pairing = pair(whole.contents)
        self._pictures, self._sidecars = self._pairing.pictures, self._pairing.sidecars
        self._others = [n for n in whole.contents if not is_picture(n) and _may_hold_captions(n)]
        near = [name for name in self._pairing.loose if name.count("/") <= _DEEPEST_LIST]
        self._lists = find_lists(folder, near, whole.options)
        self._loose = [name for name in self._pairing.loose if name not in self._lists]
        whole.clues = SplitClues(lists=tuple(folder / name for name in self._lists))
        self._refusal: CaptionDBError | None = None  # of a file that may be meant as annotations

    def find(self) -> InputFiles:
        inputs = self._choose()
        if inputs.folder == self._folder:
            read = {*inputs.paths, *inputs.clues.lists}
            inputs.unread = [
                name
                for name in self._others
                if self._folder / name not in read and not name.lower().endswith(".zip")
            ]
        return inputs

    def _choose(self) -> InputFiles:
        format = self._options.format
        if format == "sidecars":
            return self._whole
        names = [name for name in self._loose if imagefolder.is_metadata(name)]
        if format in (None, "folder") and names:
            return self._shards(self._one_per_folder(names))
        formats = REGISTERED if format is None else (FORMATS[format],)
        single = [one for one in formats if not one.sharded]
        names = list(self._annotations([one for one in single if not one.last_resort]))
        if format is None and names[1:] and self._are_one_for_each_picture(names):
            return self._whole
        if names and not (format is None and self._sidecars_prevail(names)):
            return self._one(self._shards(names))
        if format is None and self._has_sidecars():
            return self._whole
        for one in formats:
            if one.sharded and (names := self._ending(*one.suffixes)):
                return self._shards(names)
        if names := list(self._annotations([one for one in single if one.last_resort])):
            return self._one(self._shards(names))
        if format is None and sidecars.SidecarFolder(self._whole, self._pairing).parallel:
            return self._whole
        if self._refusal:
            raise self._refusal
        if format is None and (self._pictures or self._only_captions()):
            return self._whole
        if format in (None, "captiondb", "virtex") and (names := self._ending(".mdb", ".lmdb")):
            return self._one(self._shards(names))
        if len(zips := self._ending(".zip")) == 1 and not self._folder.archive:
            archive = unzipped(self._folder / zips[0])
            return find_dataset(archive, self._options, self._whole.with_images)
        wanted = f"no {format} dataset" if format else "no pictures, annotations, tars or Parquet"
        raise CaptionDBError(
            f"{self._folder}: nothing to pack, as it holds {wanted}. Give the dataset's folder, "
            "or its annotation file."
            + (f" Not read: {files_text(self._others)}." if self._others else "")
        )

    def _ending(self, *suffixes: str) -> list[str]:
        return [name for name in self._others if name.lower().endswith(suffixes)]

    def _has_sidecars(self) -> bool:
        told = (name.lower().lstrip("_-") for name in told_suffixes(self._options))
        wanted = {*CAPTION_SUFFIXES, "json", *told}
        suffixes = {suffix for own in self._sidecars.values() for suffix in own}
        return any(suffix in wanted or suffix.rpartition(".")[2] in wanted for suffix in suffixes)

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

    def _only_captions(self) -> bool:
        return not self._whole.with_images and bool(self._ending(".txt", ".caption"))

    def _annotations(self, formats: list[InputFormat]) -> Iterator[str]:
        suffixes = tuple(suffix for format in formats for suffix in format.suffixes)
        names = [
            name
            for name in self._loose
            if name.lower().removesuffix(".gz").endswith(suffixes)
            and name.count("/") <= _DEEPEST_ANNOTATION
            and _may_hold_captions(name)
        ]
        for name in sorted(names, key=lambda n: (n.count("/"), n.endswith(".txt")))[:_MOST_TRIED]:
            path = self._folder / name
            inputs = replace(self._whole, name=str(path), paths=[path])
            format = next(one for one in formats if inputs.has_suffix(*one.suffixes))
            try:
                if format.has_captions(inputs):
                    yield name
            except Unreachable:
                raise
            except CaptionDBError as error:
                self._refusal = self._refusal or error

    def _one_per_folder(self, names: list[str]) -> list[str]:
        folders: dict[str, str] = {}
        for name in names:
            if (other := folders.setdefault(name.rpartition("/")[0], name)) != name:
                raise self._several([other, name])
        return names

    def _shards(self, names: list[str]) -> InputFiles:
        """The files of the wanted split."""
        chosen, named = splits.choose_files(str(self._folder), names, self._options.split)
        files = [self._folder / name for name in chosen]
        return replace(
            self._whole,
            name=str(files[0] if len(files) == 1 else self._folder),
            paths=files,
            options=replace(self._options, split=None) if named else self._options,
            contents=[],
            clues=replace(self._whole.clues, named=named),
        )

    def _one(self, inputs: InputFiles) -> InputFiles:
        usual = [file for file in inputs.paths if _USUAL.fullmatch(file.name.lower())]
        files = usual if len(usual) == 1 else inputs.paths
        if len(files) > 1:
            raise self._several([str(file).removeprefix(f"{self._folder}/") for file in files])
        return replace(inputs, name=str(files[0]), paths=files)

    def _several(self, names: list[str]) -> CaptionDBError:
        return CaptionDBError(
            f"{self._folder} has several files that may hold the captions (found: "
            f"{', '.join(names[:20])}). Give one of them as the source, or choose with --format."
        )
