"""Whom the server answers, and how it refuses."""

import asyncio
import socket

import pytest

from tests.viewer.support import fetch

ROUTES = ["", "static/main.js", "api/dataset"]


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:9000", "127.0.0.1:1", "[::1]:9000"])
def test_this_machine_is_answered_on_any_port_as_a_tunnel_needs(demo, host):
    assert [fetch(demo + route, Host=host)[0] for route in ROUTES] == [200] * 3


@pytest.mark.parametrize(
    "host",
    [
        "other.example",
        "localhost.other.example",
        "127.0.0.1.other.example:80",
        "192.0.2.1",
        "",
        ":",
    ],
)
def test_any_other_host_header_is_refused(demo, host):
    for route in ROUTES:
        status, _, body = fetch(demo + route, Host=host)
        assert status == 403 and b"--host" in body


def test_off_loopback_it_answers_to_addresses_and_its_own_names_only(view_extra):
    from starlette.responses import Response

    from captiondb.viewer.server import RequestGuard

    def status(host):
        sent = []

        async def send(message):
            sent.append(message)

        scope = {
            "type": "http",
            "method": "GET",
            "path": "/",
            "headers": [(b"host", host.encode())],
        }
        asyncio.run(RequestGuard(Response(), "Given.example", loopback=False)(scope, None, send))
        return sent[0]["status"]

    hosts = ["192.0.2.1:80", "given.example:80", socket.gethostname(), "other.example"]
    assert list(map(status, hosts)) == [200, 200, 200, 403]


@pytest.mark.parametrize("method", ["POST", "PUT", "PATCH", "DELETE"])
def test_it_only_reads(demo, method):
    assert [fetch(demo + route, method)[0] for route in ROUTES] == [405] * 3


def test_another_site_may_link_to_a_page_but_not_start_work(demo):
    foreign = {"Sec-Fetch-Site": "cross-site"}
    assert fetch(demo + "stats", **foreign)[0] == 200
    assert fetch(demo + "api/stats", **foreign)[0] == 403


def test_every_answer_forbids_inline_and_foreign_content(demo):
    for route in [*ROUTES, "absent"]:
        policy = fetch(demo + route)[1]["Content-Security-Policy"]
        assert "default-src 'none'" in policy and "script-src 'self';" in policy
        assert "unsafe" not in policy and "*" not in policy


def test_no_file_outside_the_static_folder_is_served(demo):
    for route in ("static/../guard.py", "static/%2e%2e/guard.py", "train.lmdb"):
        assert fetch(demo + route)[0] == 404


@pytest.mark.parametrize(
    ("route", "message"),
    [
        ("record?position=130", "has 130 records"),
        ("record?position=-1", "none at position -1"),
        ("picture?position=x", "position must be a whole number, not 'x'"),
        ("records?start=0&stop=100000", "stop must be at most"),
        ("thumbnails?side=64&positions=1,,2", "position must be"),
    ],
)
def test_a_bad_request_is_told_what_is_wrong(demo, route, message):
    status, _, body = fetch(f"{demo}api/{route}")
    assert status == 400 and message in body.decode()
