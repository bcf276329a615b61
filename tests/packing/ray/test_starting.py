"""Clusters that a pack starts, joins or cannot reach."""

import json
import os
import socket
import threading

import pytest

import captiondb
from tests.packing.ray.nodes import BUSY
from tests.services import free_port
from tests.support import make_records, run_cli, run_python, write_coco

pytestmark = pytest.mark.xdist_group("ray")
pytest.importorskip("ray")

LOCAL_PACK = """
import os, signal, sys
import psutil, ray
import captiondb

def look(record):
    family = psutil.Process(driver).children(recursive=True) + [psutil.Process(driver)]
    seen = {"commands": [], "hosts": []}
    for process in family:
        try:
            seen["commands"].append(" ".join(process.cmdline()[:3]))
            for one in process.net_connections():
                seen["hosts"] += [end.ip for end in (one.laddr, one.raddr) if end]
        except psutil.NoSuchProcess:
            pass
    return record | seen

driver, before = os.getpid(), signal.getsignal(signal.SIGTERM)
captiondb.pack(sys.argv[1], sys.argv[2], ray="local", transform=look)
assert not ray.is_initialized()
assert "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER" not in os.environ
assert signal.getsignal(signal.SIGTERM) == before
_, alive = psutil.wait_procs(psutil.Process().children(recursive=True), 60)
assert not alive, alive
"""


def test_a_local_cluster_keeps_to_loopback_and_is_stopped_afterwards(short_folder, tmp_path):
    write_coco(tmp_path / "coco", make_records(2))
    plain = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    variables = plain | BUSY | {"HOME": str(tmp_path), "RAY_TMPDIR": short_folder}
    result = run_python("-c", LOCAL_PACK, tmp_path / "coco", tmp_path / "out", env=variables)
    assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "out/manifest.json").read_text())["shard_size"] == 10**9
    seen = captiondb.LmdbReader(tmp_path / "out").record(0).extra
    assert set() < set(seen["hosts"]) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    # That server is what asks for the cloud's metadata, and sends usage statistics.
    assert any("raylet" in command for command in seen["commands"])
    assert not any("dashboard.py" in command for command in seen["commands"])


def test_the_command_joins_a_cluster_and_leaves_it_running(cluster, tmp_path):
    write_coco(tmp_path / "coco", make_records(5))
    flags = "-o", tmp_path / "out", "--ray", cluster.address, "--json"
    result = run_cli("pack", tmp_path / "coco", *flags)
    assert result.returncode == 0, result.stderr
    again = captiondb.pack(tmp_path / "coco", tmp_path / "again", ray="local")
    assert json.loads(result.stdout)["fingerprint"] == again.fingerprint
    assert pytest.importorskip("ray").is_initialized()


@pytest.mark.parametrize("kind", ["nothing", "another server", "no port"])
def test_an_address_where_no_ray_answers_is_an_error_of_one_line(tmp_path, kind):
    def answer():
        with server.accept()[0] as connection:
            connection.recv(100)
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as server:
        address = {"nothing": f"127.0.0.1:{free_port()}", "no port": "127.0.0.1"}.get(kind)
        if address is None:
            address = f"127.0.0.1:{server.getsockname()[1]}"
            threading.Thread(target=answer, daemon=True).start()
        result = run_cli("pack", tmp_path, "-o", tmp_path / "out", "--ray", address)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and line.startswith(f"error: Ray at {address} cannot be used: ")
    assert not (tmp_path / "out").exists()
