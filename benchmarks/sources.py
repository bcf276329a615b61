"""What packing costs apart from its images: long tables, tiny records, and many tars.

    python -m benchmarks.sources [--rows 100000 1000000] [--kinds csv jsonl parquet sidecars]
        [--records 20000] [--samples 300000] [--work DIR]

The images are JPEGs of 16 x 16 pixels, or a little more. Each measurement runs in a fresh process,
and memory is private memory (RssAnon). A long source is packed by the command, on a terminal, until
`--stop-after` records are in.
"""

import argparse
import csv
import fcntl
import io
import json
import os
import pty
import re
import select
import signal
import struct
import subprocess
import sys
import tarfile
import tempfile
import termios
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path

from PIL import Image

from benchmarks.measuring import private_megabytes

_LINKS_TO_A_FILE = 50_000  # ext4 allows 65,000
_DISTINCT_TEXTS = 100  # among so many caption files, which saves a block of the disk for each
_SAMPLES_IN_A_TAR = 5000
_KINDS = ("csv", "folder", "jsonl", "parquet", "sidecars")  # "folder" is the CSV's
_PACKED = re.compile(rb"Packing:[^\r]*?(\d+)/\d+")


@cache
def jpeg(kind: int) -> bytes:
    picture = Image.radial_gradient("L").resize((16 + kind % 8, 16 + kind // 8))
    picture.convert("RGB").save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def caption(number: int) -> str:
    return f"A photograph of thing {number} on a wooden table, seen from above"


def write_table(root: Path, rows: int, sizes: int = 1) -> Path:
    """One image in a thousand is missing, which makes the search try other spellings."""
    (root / "images").mkdir(parents=True)
    with (root / "captions.csv").open("w") as table:
        table.write("image,caption,score\n")
        for number in range(rows):
            table.write(f'{number:09d}.jpg,"{caption(number)}",{number % 97 / 8}\n')
            file = root / f"images/{number:09d}.jpg"
            if number % _LINKS_TO_A_FILE == 0 or sizes > 1:
                (first := file).write_bytes(jpeg(number % sizes))
            elif number % 1000 != 999:
                file.hardlink_to(first)
    return root / "captions.csv"


def rewrite(table: Path, kind: str) -> Path:
    """The same records in another format, beside the same images. Returns the source."""
    if kind == "csv":
        return table
    if kind == "folder":
        return table.parent
    target = table.parent / "images" if kind == "sidecars" else table.with_suffix(f".{kind}")
    if kind == "parquet":
        from pyarrow import csv as arrow_csv
        from pyarrow import parquet

        parquet.write_table(arrow_csv.read_csv(table), target)
        return target
    with table.open() as file:
        rows = csv.DictReader(file)
        if kind == "jsonl":
            with target.open("w") as lines:
                lines.writelines(json.dumps(row) + "\n" for row in rows)
            return target
        for number, row in enumerate(rows):
            text = (target / row["image"]).with_suffix(".txt")
            if number % _LINKS_TO_A_FILE < _DISTINCT_TEXTS:
                text.write_text(row["caption"])
            else:
                first = number - number % _LINKS_TO_A_FILE + number % _DISTINCT_TEXTS
                text.hardlink_to(target / f"{first:09d}.txt")
    return target


def write_tars(root: Path, samples: int) -> Path:
    root.mkdir()
    image = jpeg(0)
    for start in range(0, samples, _SAMPLES_IN_A_TAR):
        with tarfile.open(root / f"{start:09d}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
            for number in range(start, min(start + _SAMPLES_IN_A_TAR, samples)):
                for suffix, data in (("jpg", image), ("txt", caption(number).encode())):
                    member = tarfile.TarInfo(f"{number:09d}.{suffix}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
    return root


def watch_pack(source: Path, output: Path, stop_after: int) -> tuple[float, float, float]:
    """The seconds until any progress shows and until packing begins, and the peak in megabytes."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    command = [sys.executable, "-m", "captiondb", "pack", str(source), "-o", str(output)]
    started, shown, peak, times = time.perf_counter(), b"", 0.0, {}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=theirs) as child:
        while child.poll() is None:
            peak = max(peak, private_megabytes(child.pid))
            if select.select([ours], [], [], 0.02)[0]:
                shown = shown[-2000:] + os.read(ours, 1 << 16)
                for mark in (b"records/s", b"Packing:"):
                    if mark in shown:
                        times.setdefault(mark, time.perf_counter() - started)
                if any(int(count) >= stop_after for count in _PACKED.findall(shown)):
                    child.send_signal(signal.SIGTERM)
                    child.wait()
    os.close(ours)
    os.close(theirs)
    if len(times) < 2:
        raise SystemExit(f"The pack of {source} failed: {shown.decode(errors='replace')}")
    return times[b"records/s"], times[b"Packing:"], peak


def record_cost(warm_up: Path, source: Path, output: Path) -> tuple[float, float]:
    """Milliseconds of the clock and of the processor for each record, reading the source too."""
    from loguru import logger

    from captiondb import pack

    logger.remove()
    pack(warm_up, output, overwrite=True)
    clock, processor = time.perf_counter(), time.process_time()
    count = pack(source, output, overwrite=True).count
    return 1e3 * (time.perf_counter() - clock) / count, 1e3 * (
        time.process_time() - processor
    ) / count


def bytes_kept(tars: Path, samples: int) -> float:
    """The growth from the start of the third tar to the start of the last, for each sample."""
    from loguru import logger

    from captiondb.sources.base import SourceOptions
    from captiondb.sources.detect import open_source

    logger.remove()
    first, last = 2 * _SAMPLES_IN_A_TAR, (samples - 1) // _SAMPLES_IN_A_TAR * _SAMPLES_IN_A_TAR
    items = enumerate(open_source(tars, SourceOptions()).items)
    before, after = (private_megabytes() for number, _ in items if number in (first, last))
    return 1e6 * (after - before) / (last - first)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="*", default=[100_000, 1_000_000])
    parser.add_argument("--kinds", nargs="*", choices=_KINDS, default=_KINDS)
    parser.add_argument("--records", type=int, default=20_000)
    parser.add_argument("--samples", type=int, default=300_000)
    parser.add_argument("--stop-after", type=int, default=20_000, help="records of a long source")
    parser.add_argument("--work", type=Path)
    arguments = parser.parse_args()

    def apart(function, *values):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            return process.submit(function, *values).result()

    with tempfile.TemporaryDirectory(dir=arguments.work) as folder:
        root = Path(folder)
        print("| Measure | Result |\n|---|---|")
        if arguments.records:
            warm_up = write_table(root / "warm-up", 10)
            for name, write in (
                ("a CSV", write_table),
                ("a CSV, with pictures of 64 sizes", partial(write_table, sizes=64)),
                ("tars", write_tars),
            ):
                source = write(root / name, arguments.records)
                clock, processor = apart(record_cost, warm_up, source, root / "tiny.lmdb")
                cost = f"{clock:.3f} ms ({processor:.3f} ms of processor time)"
                print(f"| A tiny record from {name} | {cost} |", flush=True)
        if arguments.samples:
            kept = apart(
                bytes_kept, write_tars(root / "many", arguments.samples), arguments.samples
            )
            print(f"| Memory kept for each sample of tars | {kept:.0f} bytes |", flush=True)
        for rows in filter(None, arguments.rows):
            table = write_table(root / f"long-{rows}", rows)
            for kind in sorted(arguments.kinds, key=_KINDS.index):  # Each leaves its files there.
                source, output = rewrite(table, kind), root / f"{kind}-{rows}.lmdb"
                first, packing, peak = watch_pack(source, output, arguments.stop_after)
                result = (
                    f"progress after {first:.1f} s, packing after {packing:.1f} s, {peak:.0f} MB"
                )
                print(f"| {rows:,} records, {kind} | {result} |", flush=True)


if __name__ == "__main__":
    main()
