import pytest

from captiondb.fs.resolve import as_path
from captiondb.fs.retries import Unreachable
from tests.services import Meter
from tests.websites import site  # noqa: F401


@pytest.fixture(params=["site", "s3"])
def hosts(request, monkeypatch):
    """One file through two hosts, of which the first has just been given up."""
    server = request.getfixturevalue(request.param)
    (server.folder / "x").write_bytes(b"abc")
    if request.param == "s3":  # The URLs are the same, and only the endpoints differ.
        dead = Meter(server.server.port)
        lost = as_path(f"{server.url}/x", {"endpoint_url": dead.endpoint})
    else:
        dead = Meter(server.server.server_port)
        lost = as_path(f"{dead.endpoint}/x")
    request.addfinalizer(dead.stop)
    other = as_path(f"{server.url}/x")
    assert other.read_bytes() == b"abc"  # Its client is now made.
    dead.fault = lambda *request: 503
    monkeypatch.setenv("CAPTIONDB_RETRY_SECONDS", "0.05")
    with pytest.raises(Unreachable):
        lost.read_bytes()
    monkeypatch.setenv("CAPTIONDB_RETRY_SECONDS", "20")
    return lost, other, server.meter


def test_a_dead_host_does_not_shorten_the_retries_to_another(hosts):
    _, other, meter = hosts
    faults = [503] * 3
    meter.fault = lambda *request: faults.pop() if faults else None
    assert other.read_bytes() == b"abc" and not faults


def test_work_queued_for_a_dead_host_does_not_wait_again(hosts):
    with pytest.raises(Unreachable, match="tried 2 times"):
        hosts[0].read_bytes()
