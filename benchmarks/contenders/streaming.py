"""One tool's first epoch from a URL, in a new process with an empty cache.

It prints the seconds to the first batch and to the last, from before the dataset is opened. Imports
are not timed, those of the S3 clients included.
"""

import os
import sys
import time
from typing import Any

from benchmarks.workloads import BATCH, SIZE, WORKERS


def ours(url: str, cache: str, block: str) -> Any:
    import s3fs  # noqa: F401

    from captiondb import CaptionDataset, LmdbReader, Loader, RandomResizedCrop

    def make() -> Any:
        reader = LmdbReader(url, cache_dir=cache, shuffle_block=int(block))
        dataset = CaptionDataset(reader, crop=RandomResizedCrop(SIZE), flip=0.5)
        return Loader(dataset, BATCH, num_workers=WORKERS)

    return make


def litdata(url: str, cache: str) -> Any:
    import obstore  # noqa: F401
    from litdata.streaming import downloader, item_loader

    from benchmarks.contenders.litdata import loader_of

    # Its quickest downloader refuses a server without TLS, and has no setting for that.
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    # Its batched reads can take the whole of a chunk that two workers share again for each image,
    # which makes it several times slower. Its plain way of reading an item does not.
    item_loader.PyTreeLoader._load_batched_item = lambda *arguments: item_loader._BATCH_SKIP
    return lambda: loader_of(url, cache_dir=cache)


def main(tool: str, *arguments: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Some tools print.
    make = globals()[tool](*arguments)
    started, first, count = time.perf_counter(), None, 0
    for batch in make():
        first = first or time.perf_counter() - started
        count += len(batch["image"] if isinstance(batch, dict) else batch[0])
    print(count, first, time.perf_counter() - started, file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
