"""fsspec's file systems: one for each place, set of options and process."""

import os
from collections.abc import Mapping
from typing import Any
from urllib.request import getproxies

from captiondb.errors import CaptionDBError
from captiondb.fs import urls
from captiondb.fs.retries import TIMEOUT
from captiondb.runtime.extras import require

S3 = ("s3", "s3a")
_LONGEST_REQUEST = 300  # seconds, where a client can limit only the whole

# A forked child keeps its parent's too: closing them would close the parent's connections.
_systems: dict[tuple[Any, ...], Any] = {}


def options_for(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Options may be given by protocol, as in `{"s3": {...}, "https": {...}}`."""
    known = require("fsspec", "remote").available_protocols()
    if not all(name in known and isinstance(own, Mapping) for name, own in options.items()):
        return dict(options)
    return dict(options) if "::" in url else dict(options.get(urls.protocol_of(url) or "", {}))


def connect(url: str, options: Mapping[str, Any], *, in_parts: bool = False) -> tuple[Any, str]:
    """The file system, and the URL's path in it.

    S3's client would multiply our retries by its own. It keeps those only for an upload `in_parts`,
    where a part that fails should not cost the whole.
    """
    if not urls.is_web(url) and "::" in url:
        chained = options_for(url, options)
        for link in url.split("::")[1:]:
            if protocol := urls.protocol_of(link):
                chained[protocol] = _with_defaults(link, dict(chained.get(protocol, {})), in_parts)
        return _open(url, chained)
    settings = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
    key = os.getpid(), "/".join(url.split("/")[:3]), repr(options), in_parts, *settings
    if key not in _systems:
        own = _with_defaults(url, options_for(url, options), in_parts)
        system, _ = _open(url, own | {"skip_instance_cache": True, "use_listings_cache": False})
        if urls.protocol_of(url) in S3:
            system.retries = 1
        _systems.setdefault(key, system)
    return _systems[key], _systems[key]._strip_protocol(url)


def _with_defaults(url: str, options: dict[str, Any], in_parts: bool) -> dict[str, Any]:
    """Every request must end."""
    configured = require("fsspec.config", "remote").conf.get(urls.protocol_of(url), {})
    options = dict(configured) | options
    if urls.protocol_of(url) in S3:
        if urls.login_of(url):
            raise CaptionDBError(
                f"{urls.shown(url)} has keys in its URL, where S3 takes none. Give them as "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or in storage_options."
            )
        require("s3fs", "remote")
        config = {
            "retries": {"total_max_attempts": 5 if in_parts else 1, "mode": "standard"},
            "signature_version": "s3v4",
            "read_timeout": 4 * TIMEOUT if in_parts else TIMEOUT,  # Joining parts takes a while.
            "max_pool_connections": 64,
        }
        return options | {"config_kwargs": config | dict(options.get("config_kwargs") or {})}
    if urls.protocol_of(url) in ("gs", "gcs"):
        return {"requests_timeout": _LONGEST_REQUEST} | options
    if urls.is_web(url):
        timeout = require("aiohttp", "remote").ClientTimeout(
            sock_connect=TIMEOUT, sock_read=TIMEOUT
        )
        # Looking for a proxy costs each request as much again.
        client = {"timeout": timeout, "trust_env": not {"http", "https"}.isdisjoint(getproxies())}
        return options | {"client_kwargs": client | dict(options.get("client_kwargs") or {})}
    return options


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
