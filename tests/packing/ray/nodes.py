"""A real Ray head and further nodes on loopback, owned by a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT

# Without the first, Ray turns 127.0.0.1 into the machine's outer address, and listens on all.
LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": "token-of-the-tests",
    "AWS_EC2_METADATA_DISABLED": "true",
}
# For a busy machine, where Ray's workers would get little time and its nodes pass for dead.
BUSY = {
    "RAY_worker_niceness": "0",
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "30000",
}


class Nodes:
    """They have no AWS keys of their own, and keep their logs below `folder`."""

    def __init__(self, folder):
        self.folder = Path(folder)
        own = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            cwd=ROOT,
            env=own | LOOPBACK | BUSY | {"RAY_TMPDIR": folder},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def add(self):
        """Start a node with one CPU, which is the head if it is the first. Returns its raylet."""
        print(file=self._process.stdin, flush=True)
        line = next(line for line in self._process.stdout if line.startswith("started "))
        _, self.address, raylet = line.split()
        return int(raylet)

    def stop(self):
        self._process.communicate(timeout=120)


def _serve():
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # Even with usage statistics off, that server calls Ray's makers and the cloud's metadata.
    Node.start_api_server = lambda *arguments, **keywords: None
    cluster = Cluster()
    try:
        while sys.stdin.readline():
            node = cluster.add_node(node_ip_address="127.0.0.1", include_dashboard=False)
            raylet = node.all_processes["raylet"][0].process.pid
            print("started", cluster.address, raylet, flush=True)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    _serve()
