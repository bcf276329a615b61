"""Reaching a Ray cluster, or starting one that keeps to this machine."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.parse import urlsplit

from captiondb.errors import CaptionDBError
from captiondb.runtime.environment import require
from captiondb.runtime.messages import logger

LOCAL = "local"

_ANSWER_SECONDS = 5
# What an HTTP/2 client says first, and the type of the frame that a server answers with.
_GREETING, _SETTINGS = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0", b"\x04"
_QUIET = {"log_to_driver": False, "logging_level": logging.ERROR}


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """The `ray` module, ready for tasks. A Ray that was running already is left running."""
    ray = require("ray", "ray")
    if ray.is_initialized():
        logger.info("Using the Ray that is already running.")
        yield ray
        return
    try:
        start(ray, address, **_QUIET)
        yield ray
    finally:
        ray.shutdown()


def start(ray: Any, address: str, **options: Any) -> None:
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # Ray sets a handler of its own.
            handler = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
            stack.callback(signal.signal, signal.SIGTERM, handler)
        if address == LOCAL:
            _keep_to_loopback(ray, stack)
            options |= {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
        try:
            if address == "auto":
                address = ray._private.services.canonicalize_bootstrap_address(address)
            if address != LOCAL:
                _check_answers(address)
            ray.init(address, **options)
        except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise CaptionDBError(
                f"Ray at {address} cannot be used: {first_line(error)}. Run this on a node of a "
                f"running cluster and give its head's HOST:PORT, or give '{LOCAL}' to start one."
            ) from None


def _keep_to_loopback(ray: Any, stack: ExitStack) -> None:
    """Ray has no public settings for these.

    Unless it is in the single-machine mode that it has for macOS, it turns 127.0.0.1 into the
    machine's outer address. And without a dashboard it still starts that server, which calls the
    cloud's metadata addresses and Ray's makers even when usage statistics are off.
    """
    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    stack.enter_context(environment(variables))
    for owner, name, value in (
        (ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False),
        (ray._private.node.Node, "start_api_server", lambda *arguments, **keywords: None),
    ):
        stack.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


def _check_answers(address: str) -> None:
    """Ray itself goes on trying for many minutes."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    if not (parts.hostname and parts.port):
        raise ValueError("it is not of the form HOST:PORT")
    with socket.create_connection((parts.hostname, parts.port), _ANSWER_SECONDS) as connection:
        if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
            connection.sendall(_GREETING)
            with connection.makefile("rb") as answer:
                if answer.read(4)[3:] != _SETTINGS:
                    raise ConnectionError("what answers there is not Ray")


def first_line(error: BaseException) -> str:
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return text.splitlines()[0][:300].rstrip(". ")


@contextmanager
def environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """These variables for a while. None unsets one."""
    before = {name: os.environ.get(name) for name in variables}
    try:
        _assign(variables)
        yield
    finally:
        _assign(before)


def _assign(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
