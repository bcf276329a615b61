"""Requests through fsspec, with one file system for each server, set of options and process."""

import asyncio
import os
import re
import time
from collections.abc import Callable, Coroutine, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any, Literal, NamedTuple, TypeVar
from urllib.parse import unquote
from urllib.request import getproxies

from captiondb.errors import CaptionDBError
from captiondb.fs import urls
from captiondb.fs.retries import TIMEOUT, Attempts
from captiondb.runtime.environment import require
from captiondb.runtime.threads import Stopped, is_done, pause

Result = TypeVar("Result")

Purpose = Literal["request", "upload", "parts"]

S3, GCS = ("s3", "s3a"), ("gs", "gcs")
PART_BYTES, PARTS_AT_ONCE = 8 << 20, 8  # of an upload
_ANONYMOUS = "CAPTIONDB_ANONYMOUS"  # lists the buckets that are asked without credentials
_WITHOUT_CREDENTIALS: dict[str, dict[str, Any]] = {
    "gs": {"token": "anon"},
    "gcs": {"token": "anon"},
    "hf": {"token": False},
}
_OWN_SIGNATURE = re.compile(r"--xa?-s3$|://arn:")
_SLOWEST_UPLOAD, _SLOWEST_DOWNLOAD = 100_000, 10_000  # bytes a second, where a client hides them
_LARGEST_TIMED = 1 << 26  # bytes, which stand for a download of unknown size too
_TAGS = ("ETag", "Etag", "etag", "generation")
_TIMES = ("Last-Modified", "LastModified", "mtime", "last_modified", "updated", "created")
_SETTINGS = ("AWS_", _ANONYMOUS)
_LONGEST_REQUEST = 300  # seconds, where a client can limit only the whole

# A forked child keeps its parent's too: closing them would close the parent's connections.
_systems: dict[tuple[Any, ...], Any] = {}


class Status(NamedTuple):
    """What a server says of a file."""

    size: int | None  # None if the server does not say
    version: str  # changes when the file does, as far as the server shows it


def status_of(size: int | None, facts: Mapping[str, Any]) -> Status:
    """From fsspec's `info` or from a response's headers, which then agree."""
    for name in _TAGS:
        if tag := str(facts.get(name) or "").removeprefix("W/").strip('"'):
            return Status(size, tag)
    when = next((facts[name] for name in _TIMES if facts.get(name)), "")
    with suppress(ValueError):
        when = parsedate_to_datetime(when) if isinstance(when, str) else when
    return Status(size, str(when.timestamp() if isinstance(when, datetime) else when))


@dataclass(frozen=True, repr=False)
class Address:
    """A URL with its storage options: what a request is made to. `str` and `repr` show no secret.

    Each request is retried. It raises `FileNotFoundError`, or for other failures `Unreachable`.
    """

    url: str
    options: Mapping[str, Any] = field(default_factory=dict, compare=False)

    def __repr__(self) -> str:
        return urls.shown(self.url)

    def __truediv__(self, name: str) -> "Address":
        return Address(urls.joined(self.url, name), self.options)

    @property
    def name(self) -> str:
        name = urls.split(self.url)[0].rstrip("/").rpartition("/")[2]
        return unquote(name) if urls.is_web(self.url) else name

    @property
    def parent(self) -> "Address":
        """A bucket or host is its own parent."""
        base, rest = urls.split(self.url)
        folder = base.rstrip("/").rpartition("/")[0]
        return Address(folder + rest, self.options) if "://" in folder else self

    def call(
        self, action: Callable[[Any, str], Result], verb: str = "read", purpose: Purpose = "request"
    ) -> Result:
        """`action(file system, path)`, which must be safe to repeat. See `connect`."""
        attempts = Attempts(self.url, verb, self.options)
        return attempts.run(lambda: action(*connect(self.url, self.options, purpose)))

    def status(self) -> Status | None:
        """None unless it is a file."""
        with suppress(FileNotFoundError):
            facts = self.call(lambda system, path: ask(system, "info", download_seconds(0), path))
            return status_of(facts["size"], facts) if facts["type"] != "directory" else None
        return None

    def entries(self) -> dict[str, Status | None]:
        """The status of each file in this folder, and None for each folder. Empty if it is none."""

        def list_folder(system: Any, path: str) -> dict[str, Status | None]:
            afresh = {"refresh": True} if urls.is_hub(self.url) else {}  # It keeps all listings.
            return {
                name.rpartition("/")[2]: (
                    None if one["type"] == "directory" else status_of(one["size"], one)
                )
                for one in system.ls(path, detail=True, **afresh)
                if (name := one["name"].rstrip("/")) != path.rstrip("/")
            }

        with suppress(FileNotFoundError):
            return self.call(list_folder, "listed")
        return {}


def upload_seconds(size: int) -> float:
    """How long so many bytes may be on their way, before the upload counts as stalled."""
    return 4 * TIMEOUT + size / _SLOWEST_UPLOAD


def download_seconds(size: int) -> float:
    """How long a file system may take to read so many bytes, before it counts as stalled."""
    return 4 * TIMEOUT + min(size, _LARGEST_TIMED) / _SLOWEST_DOWNLOAD


class Stalled(TimeoutError):
    """A request made no progress for too long, and was cancelled."""


def finish(
    system: Any,
    work: Coroutine[Any, Any, Result],
    seconds: float,
    progress: Callable[[], object] = lambda: None,
    grace: float = 0,
) -> Result:
    """Run `work` on the event loop of an asynchronous file system, and wait for it.

    Args:
        system: The file system.
        work: It is cancelled if it stalls, or if the wait is interrupted.
        seconds: How long `progress` may stay the same, before `Stalled` is raised.
        progress: Gives a value that changes as the work advances.
        grace: The seconds that the work has left, once this thread's pool is stopped.
    """
    future = asyncio.run_coroutine_threadsafe(work, system.loop)
    seen, since = progress(), time.monotonic()
    try:
        while not is_done(future):
            latest = progress()
            if latest != seen:
                seen, since = latest, time.monotonic()
            if time.monotonic() - since > seconds:
                raise Stalled(f"the transfer made no progress in {seconds:.0f} s")
            try:
                pause(0)
            except Stopped:
                if not is_done(future, grace):
                    raise
        return future.result()
    finally:
        future.cancel()


def ask(system: Any, method: str, seconds: float, *arguments: Any, **options: Any) -> Any:
    """Call a file system's method. An asynchronous one is given up after `seconds`."""
    if not type(system).async_impl:
        return getattr(system, method)(*arguments, **options)
    return finish(system, getattr(system, f"_{method}")(*arguments, **options), seconds)


def read_anonymously(names: Iterable[str]) -> None:
    """Ask the buckets of the URLs among `names` without credentials, in child processes too."""
    buckets = [urls.origin(name) for name in names if urls.protocol_of(name)]
    os.environ[_ANONYMOUS] = ",".join([*buckets, os.environ.get(_ANONYMOUS, "")])


def options_for(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Options may be given by protocol, as in `{"s3": {...}, "https": {...}}`."""
    known = require("fsspec", "remote").available_protocols()
    if not all(name in known and isinstance(own, Mapping) for name, own in options.items()):
        return dict(options)
    return dict(options) if "::" in url else dict(options.get(urls.protocol_of(url) or "", {}))


def connect(url: str, options: Mapping[str, Any], purpose: Purpose = "request") -> tuple[Any, str]:
    """The file system, and the URL's path in it.

    S3's client would multiply our retries by its own. It keeps those only for an upload in `parts`,
    where a part that fails should not cost the whole.
    """
    if urls.is_chain(url):
        chained, links = options_for(url, options), url.split("::")
        for link in links[1:]:
            if protocol := urls.protocol_of(link):
                chained[protocol] = _with_defaults(link, dict(chained.get(protocol, {})), purpose)
        links = [str(urls.to_send(link)) if urls.is_web(link) else link for link in links]
        return _open("::".join(links), chained)
    settings = sorted(item for item in os.environ.items() if item[0].startswith(_SETTINGS))
    key = os.getpid(), "/".join(url.split("/")[:3]), repr(options), purpose, *settings
    if key not in _systems:
        own = _with_defaults(url, options_for(url, options), purpose)
        if urls.is_hub(url):
            require("huggingface_hub", "hub")
        system, _ = _open(url, own | {"skip_instance_cache": True, "use_listings_cache": False})
        if urls.protocol_of(url) in S3:
            system.retries = 1
        _systems.setdefault(key, system)
    return _systems[key], _systems[key]._strip_protocol(url)


def _with_defaults(url: str, options: dict[str, Any], purpose: Purpose) -> dict[str, Any]:
    """Every request must end."""
    configured = require("fsspec.config", "remote").conf.get(urls.protocol_of(url), {})
    options = dict(configured) | options
    if urls.origin(url) in os.environ.get(_ANONYMOUS, "").split(",") and not urls.is_web(url):
        options |= _WITHOUT_CREDENTIALS.get(urls.protocol_of(url) or "", {"anon": True})
    if urls.protocol_of(url) in S3:
        if urls.login_of(url):
            raise CaptionDBError(
                f"{urls.shown(url)} has keys in its URL, where S3 takes none. Give them as "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or in storage_options."
            )
        require("s3fs", "remote")
        # The client's clock runs while it is still sending, so `upload` times those itself.
        longest = TIMEOUT if purpose == "request" else upload_seconds(PART_BYTES * PARTS_AT_ONCE)
        config: dict[str, Any] = {
            "retries": {"total_max_attempts": 5 if purpose == "parts" else 1, "mode": "standard"},
            "read_timeout": longest,
            "max_pool_connections": 64,
        }
        # URLs would get the old signature. S3 Express and access points have kinds of their own.
        if not _OWN_SIGNATURE.search(urls.origin(url)):
            config["signature_version"] = "s3v4"
        return options | {"config_kwargs": config | dict(options.get("config_kwargs") or {})}
    if urls.protocol_of(url) in GCS:
        return {"requests_timeout": _LONGEST_REQUEST} | options
    if urls.is_web(url):
        timeout = require("aiohttp", "remote").ClientTimeout(
            sock_connect=TIMEOUT, sock_read=TIMEOUT
        )
        # Looking for a proxy costs each request as much again.
        client = {"timeout": timeout, "trust_env": not {"http", "https"}.isdisjoint(getproxies())}
        client |= {"requote_redirect_url": False} | dict(options.get("client_kwargs") or {})
        return options | {"client_kwargs": client, "encoded": True}  # See `urls.to_send`.
    return options


def without_credentials(web: Any) -> Any:
    """The HTTP file system for the other origins that one may be redirected to."""
    options = _public_options(web.storage_options)
    return web if options == web.storage_options else type(web)(skip_instance_cache=True, **options)


def _public_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """They are emptied and not left out, or fsspec's configuration would give them again."""
    public = dict(options)
    public.pop("get_client", None)  # Its session may hold any.
    for name, value in public.items():
        if name in ("auth", "cookies"):
            public[name] = None
        elif name == "headers" and value:
            public[name] = {k: v for k, v in dict(value).items() if not urls.names_a_secret(k)}
        elif name == "client_kwargs":
            public[name] = _public_options(value)
    return public


def _open(url: str, options: dict[str, Any]) -> tuple[Any, str]:
    try:
        system, path = require("fsspec", "remote").core.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        cause = urls.redacted(str(error), options, url).rstrip(".")
        raise CaptionDBError(
            f"{urls.shown(url)} cannot be opened: {cause}. Check the URL, and that fsspec's "
            "package for its protocol is installed."
        ) from None
    return system, path
