"""One dataset, as a file and as shards, on a disk and on the S3 server."""

import shutil

import pytest

import captiondb
from captiondb import CaptionDataset, Loader, RandomResizedCrop
from tests.support import image_bytes, picture

COUNT = 400
FILE, SHARDS = "one.lmdb", "shards"
on_shards = pytest.mark.parametrize("url", [SHARDS], indirect=True)


@pytest.fixture(scope="session")
def photos():
    """About 12 kB each, so that they and not the index make up the dataset."""
    return [
        (i, image_bytes(picture(128, 160, seed=i), quality=95), [f"photo {i}"], {"n": i})
        for i in range(COUNT)
    ]


@pytest.fixture(scope="session")
def packed(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    captiondb.pack(photos, folder / "one.lmdb")
    captiondb.pack(photos, folder / "shards", shard_size="1MB")
    return folder


@pytest.fixture(params=[FILE, SHARDS])
def url(request, s3, packed):
    shutil.copytree(packed, s3.folder, dirs_exist_ok=True)
    s3.server.stop()
    s3.server.flags = ()  # Its own caches make it several times quicker.
    s3.server.start()
    return f"{s3.url}/{request.param}"


def loader_of(reader, batch_size=16, extra=True, **options):
    dataset = CaptionDataset(reader, crop=RandomResizedCrop(16), include=["extra"] * extra)
    return Loader(dataset, batch_size, **options)


def epoch_of(reader, epoch=0, **options):
    loader = loader_of(reader, **options)
    loader.set_epoch(epoch)
    return [
        (
            batch["image_id"].tolist(),
            batch["caption"],
            batch["extra"],
            batch["image"].numpy().tobytes(),
        )
        for batch in loader
    ]
