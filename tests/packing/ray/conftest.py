import os
import shutil
import signal
import sys
import tempfile

import pytest

from tests.packing.ray.nodes import LOOPBACK, Nodes

os.environ.update(LOOPBACK)  # Ray reads them as it is imported.


@pytest.fixture(scope="package")
def short_folder():
    """Ray's sockets lie deep in it, and a socket's path ends at 107 bytes."""
    folder = tempfile.mkdtemp(prefix="r", dir="/tmp")
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="package")
def cluster(short_folder):
    """A head and a second node. This process stays connected, which keeps their workers warm."""
    ray = pytest.importorskip("ray")
    handler, hook, nodes = signal.getsignal(signal.SIGTERM), sys.excepthook, Nodes(short_folder)
    try:
        nodes.add()
        nodes.second = nodes.add()
        ray.init(nodes.address, log_to_driver=False, _node_ip_address="127.0.0.1")
        yield nodes
    finally:
        ray.shutdown()
        nodes.stop()
        signal.signal(signal.SIGTERM, handler)
        sys.excepthook = hook
