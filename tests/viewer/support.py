"""Viewers to test, and a browser that objects to anything amiss."""

import io
import json
import shutil
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from base64 import b64decode
from contextlib import contextmanager
from urllib.parse import urlencode

import numpy as np
from PIL import Image

_CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
# Playwright's own waiting looks only every half second.
_UNTIL_SETTLED = """new Promise((resolve, reject) => {
  const main = document.querySelector("main");
  const look = () => main.ariaBusy === "false" && resolve();
  new MutationObserver(look).observe(main, { attributes: true });
  setTimeout(reject, 120_000, new Error("the page is still busy"));
  look();
})"""
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def command(file, *flags, **options):
    """`captiondb view` on a free port: the process and its URL."""
    arguments = [sys.executable, "-m", "captiondb", "view", file, "--port", "0", "--json", *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(arguments, **pipes, **options) as process:
        try:
            printed = "".join(process.stdout.readline() for _ in range(3))
            assert printed, process.stderr.read()
            yield process, json.loads(printed)["url"]
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(10)
            finally:
                process.kill()


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        path = shutil.which("chromium")
        with playwright.chromium.launch(executable_path=path, args=_CHROMIUM_FLAGS) as browser:
            yield browser


def settled(page):
    """The page, once it has shown all that its URL asks for."""
    page.evaluate(_UNTIL_SETTLED)
    return page


def fetch(url, method="GET", **headers):
    """The status, headers and body, of a refusal too."""
    request = urllib.request.Request(url, method=method, headers=headers)
    try:
        response = _DIRECT.open(request, timeout=60)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.headers, response.read()


def ask(url, route, **parameters):
    status, _, body = fetch(f"{url}api/{route}?{urlencode(parameters)}")
    assert status == 200, body
    return json.loads(body)


def finished(url, route, **parameters):
    while not (answer := ask(url, route, **parameters))["done"]:
        pass
    return answer


def pixels_of(data_url):
    return np.asarray(Image.open(io.BytesIO(b64decode(data_url.partition(",")[2]))))
