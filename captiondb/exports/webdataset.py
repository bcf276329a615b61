"""WebDataset: tars in which KEY.jpg, KEY.txt and KEY.json make a sample.

Hugging Face's loader needs the same suffixes in every sample. It and webdataset both tell a
picture's format by its content, so pictures of several formats share a suffix and keep their bytes.
"""

import math
import re
import tarfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from captiondb.columns.exporting import ValueFile, value_files
from captiondb.errors import UsageError
from captiondb.exports.destination import Destination
from captiondb.exports.records import ExportRow, ImageFile, Records, divided, is_reserved, json_text
from captiondb.store.write.limits import WriteLimit

_DEFAULT_LIMITS = 10_000, 1_000_000_000  # records and bytes
_PATTERN = re.compile(r"([^%]*)%(0[1-9])?d([^%]*)")
_PACKED = re.compile(r"\.(tar\.\w+|tgz)$")
_END = bytes(2 * tarfile.BLOCKSIZE)
_IMAGE = ""  # stands for the record's own picture, among the names of joined ones


def write(
    records: Records,
    destination: Destination,
    max_count: int | None = None,
    max_size: int | None = None,
) -> str:
    """Returns the shards as a brace pattern, which webdataset and `pack` both take."""
    output = Path(destination.basename)
    if output.suffix != ".tar" and (_PATTERN.fullmatch(output.name) or _PACKED.search(output.name)):
        raise UsageError(f"{destination.name}: shards are plain tars. End the name with .tar.")
    limited = max_count is not None or max_size is not None
    count, size = (max_count or math.inf, max_size or math.inf) if limited else _DEFAULT_LIMITS
    suffixes = {_IMAGE: "jpg"} if records.has_jpeg() else {}
    samples = map(partial(_sample, suffixes), records.files())

    if match := _PATTERN.fullmatch(output.name):
        pattern = output.name
        place = destination.series(re.compile(rf"{re.escape(match[1])}\d+{re.escape(match[3])}"))
    elif output.suffix != ".tar":
        stem = re.sub(r"[^\w-]+", "_", Path(records.store.name).stem)[:50]
        pattern, place = f"{stem}-%06d.tar", destination.folder()
    elif limited or "%" in output.name:
        raise UsageError(
            f"{destination.name} names one tar. For shards, give a folder or a pattern such as "
            "name-%06d.tar."
        )
    else:
        with destination.file() as path:
            _write_tar(path, samples)
        return destination.name

    last = 0
    with place as staging:
        for last, shard in enumerate(WriteLimit(size - len(_END), count).groups(samples, len)):
            _write_tar(staging / (pattern % last), shard)
            if last:
                destination.done(staging / (pattern % last))
    numbers = re.sub(r"%\d*d", lambda d: f"{{{d[0] % 0}..{d[0] % last}}}", pattern)
    return destination.name_of(numbers if last else pattern % 0, beside=bool(match))


def _write_tar(path: Path, samples: Iterable[bytes]) -> None:
    # TarFile would keep every member in memory, and pad a shard past its limit.
    with path.open("xb") as file:
        file.writelines(samples)
        file.write(_END)


def _sample(suffixes: dict[str, str], row: ExportRow[ImageFile]) -> bytes:
    """`suffixes` has that of each column of pictures, and gains it from the column's first."""

    def suffix_of(name: str, own: str) -> str:
        # Neither library takes .avif for a picture's suffix.
        return suffixes.setdefault(name, "jpg" if own == "avif" else own)

    pictures = {
        name: ValueFile(suffix_of(name, value.suffix), value.data)
        for name, value in row.columns.items()
        if isinstance(value, ValueFile)
    }
    outer, inner = divided(row.extra, lambda name: not is_reserved(name))
    fields = {"image_id": row.image_id, "captions": row.captions, **outer}
    files = {
        suffix_of(_IMAGE, row.image.suffix): row.image.data,
        "txt": "".join(row.captions[:1]).encode(errors="replace"),
        "json": json_text(fields | ({"extra": inner} if inner else {})).encode(),
    }
    files.update(value_files(row.columns | pictures).values())
    parts = []
    for suffix, data in files.items():
        member = tarfile.TarInfo(f"{row.stem}.{suffix}")
        member.size = len(data)
        parts += [member.tobuf(), data, bytes(-len(data) % tarfile.BLOCKSIZE)]
    return b"".join(parts)
