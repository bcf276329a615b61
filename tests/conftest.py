import os

import pytest
from hypothesis import HealthCheck, settings
from loguru import logger

import captiondb
from tests.support import DATA, make_records

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def _fail_a_skip_in_ci(report):
    if report.skipped and os.environ.get("CI"):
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


@pytest.fixture
def logs():
    """The messages that captiondb logs during the test."""
    messages = []
    sink = logger.add(lambda message: messages.append(message.record["message"]), level="INFO")
    yield messages
    logger.remove(sink)
