import gc
import multiprocessing
import os
import shutil
import sys
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings
from loguru import logger

import captiondb
from tests import tiers
from tests.remote_datasets import packed, photos, url  # noqa: F401
from tests.services import Meter, S3Server, aws_environment
from tests.shard_datasets import records, sharded, single  # noqa: F401
from tests.support import DATA, labelled, make_records

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Importing it would ask for its newest version.
# Python 3.14's default is forkserver, whose workers each import PyTorch and take no local function.
# The tests that are about start methods name theirs, and programs that tests run keep the default.
if sys.platform == "linux":
    multiprocessing.set_start_method("fork", force=True)
NO_GPU = "PyTorch finds no GPU"


def pytest_ignore_collect(collection_path, config):
    if config.option.markexpr == tiers.CORE and tiers.is_integration_path(
        collection_path.resolve()
    ):
        return True
    return None  # False would overrule pytest's own reasons to ignore it.


def pytest_itemcollected(item):
    if tiers.is_integration(item):
        item.add_marker("integration")


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise walk all that has been imported.


def pytest_make_parametrize_id(val, argname):
    """Workers must agree on tests' names, and an archive's bytes hold the time."""
    return argname if isinstance(val, bytes) else None


def _fail_a_skip_in_ci(report):
    if report.skipped and os.environ.get("CI") and NO_GPU not in str(report.longrepr):
        report.outcome = "failed"
        report.longrepr = f"A skip fails in CI: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_a_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_a_skip_in_ci((yield))


@pytest.fixture(scope="session")
def gpu():
    """A CUDA device. Its absence is the one reason for a skip that CI accepts."""
    import torch

    if not torch.cuda.device_count():  # `is_available` would spoil a later fork.
        pytest.skip(NO_GPU)
    return torch.device("cuda", 0)


@pytest.fixture(scope="session")
def data():
    """The folder of real, public sample data."""
    if not DATA.is_dir():
        pytest.skip(f"the sample data is not at {DATA}")
    return DATA


@pytest.fixture(scope="session")
def coco_file(data, tmp_path_factory):
    """The 50 real COCO training images, packed with the default settings. Do not change it."""
    path = tmp_path_factory.mktemp("coco") / "train.lmdb"
    captiondb.pack(data / "coco", path, split="train")
    return path


@pytest.fixture(scope="session")
def small_file(tmp_path_factory):
    """`make_records(40)`, packed. Do not change it."""
    path = tmp_path_factory.mktemp("small") / "small.lmdb"
    captiondb.pack(make_records(40), path)
    return path


@pytest.fixture(scope="session")
def labelled_file(tmp_path_factory):
    """`labelled()`, packed. Do not change it."""
    path = tmp_path_factory.mktemp("labelled") / "labelled.lmdb"
    captiondb.pack(labelled(), path)
    return path


@pytest.fixture
def logs():
    """The messages that captiondb logs during the test."""
    messages = []
    sink = logger.add(lambda message: messages.append(message.record["message"]), level="INFO")
    yield messages
    logger.remove(sink)


@pytest.fixture
def s3(monkeypatch, tmp_path, tmp_path_factory):
    """An empty bucket at `url`, whose files are in `folder`. `meter` sees each request."""
    pytest.importorskip("s3fs")
    if not S3Server.program:
        pytest.skip("rclone is not on the PATH")
    # With next to no cache of listings, it serves what a test has just put in its folder (with
    # none, it spins). It then hashes the whole file for each request's ETag, so the hash is quick.
    server = S3Server(tmp_path_factory.mktemp("s3"), "--dir-cache-time=1ms", "--etag-hash=crc32")
    (folder := server.root / "bucket").mkdir()
    server.start()
    meter = Meter(server.port)
    variables = {"CAPTIONDB_CACHE_DIR": str(tmp_path / "cache"), "CAPTIONDB_RETRY_SECONDS": "5"}
    for name, value in (aws_environment(meter.endpoint) | variables).items():
        monkeypatch.setenv(name, value)
    yield SimpleNamespace(url="s3://bucket", folder=folder, server=server, meter=meter)
    meter.stop()
    server.stop()
    shutil.rmtree(server.root, ignore_errors=True)
