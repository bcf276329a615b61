"""Which failures are worth another try, how long to go on trying, and what to say at the end."""

import errno
import math
import os
import random
import ssl
import time
from collections.abc import Mapping
from typing import Any

from loguru import logger

from captiondb.errors import CaptionDBError, UsageError
from captiondb.fs.urls import is_web, origin, redacted, shown
from captiondb.runtime.threads import pause

TIMEOUT = 15  # seconds of silence from a server, after which a request has failed
_PATIENCE = 30.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 3.0
_LASTING = (
    *(FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, FileExistsError),
    *(TypeError, ValueError, LookupError, AttributeError, NotImplementedError),
    ssl.SSLCertVerificationError,
)
_LASTING_CODES = (errno.EINVAL, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_jitter = random.SystemRandom()  # The global generator is the user's.

# When each host was last given up. Work that was queued for it would otherwise wait as long again.
_gave_up: dict[tuple[str | None, ...], float] = {}


class Unreachable(CaptionDBError):
    """Storage failed. That says nothing of the data, so nothing may be skipped for it."""


class RequestRefused(Unreachable):
    """Asking again would not help."""


class Denied(RequestRefused):
    """The server refused. S3 answers so for a missing file too, to those who may not list."""


class CannotList(Unreachable):
    """A folder's files may still be read, by whoever knows their names."""


def patience() -> float:
    text = os.environ.get("CAPTIONDB_RETRY_SECONDS")
    try:
        return float(text) if text else _PATIENCE
    except ValueError:
        raise UsageError(f"CAPTIONDB_RETRY_SECONDS must be a number, not {text!r}") from None


def http_status(error: BaseException) -> int:
    """0 if it has none. Clients differ in what they call it."""
    given = (getattr(error, name, None) for name in ("status", "status_code", "code"))
    return next((status for status in given if isinstance(status, int)), 0)


def _is_denial(error: BaseException) -> bool:
    return (
        isinstance(error, PermissionError)
        or http_status(error) in (401, 403)
        or "Credential" in type(error).__name__
    )


def _is_lasting(error: BaseException) -> bool:
    if 300 <= (status := http_status(error)) < 500:
        return status not in (408, 429)
    return (
        isinstance(error, _LASTING)
        or _is_denial(error)
        or type(error).__name__ == "ParamValidationError"  # boto's
        or getattr(error, "errno", None) in _LASTING_CODES
    )


def _host_of(url: str, options: Mapping[str, Any]) -> tuple[str | None, ...]:
    """An object store's URL names only a bucket. Its options or the environment name the host."""
    if is_web(start := origin(url)):
        return (start,)
    return start, repr(options), *map(os.environ.get, ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"))


class Attempts:
    """One operation's failures. It is given up early only if its own host has just been."""

    def __init__(self, url: str, verb: str, options: Mapping[str, Any]) -> None:
        self._url, self._name, self._verb, self._options = url, shown(url), verb, options
        self._warned = False
        self._since = self._tried = time.monotonic()
        self._pause, self._count = _FIRST_PAUSE, 0

    def failed(self, error: Exception) -> None:
        """Pause before the next try, or raise. `FileNotFoundError` is left for the caller."""
        if isinstance(error, CaptionDBError):
            raise error
        if isinstance(error, FileNotFoundError):
            raise FileNotFoundError(errno.ENOENT, "missing file", self._name) from None
        cause = " ".join(redacted(str(error), self._options, self._url).split())[:300].rstrip(".")
        message = f"{self._name} cannot be {self._verb}: {cause or type(error).__name__}."
        if _is_denial(error):
            raise Denied(f"{message} Check the credentials, and that they may do so.") from None
        if _is_lasting(error):
            raise RequestRefused(f"{message} Check the URL and storage_options.") from None
        now, self._count = time.monotonic(), self._count + 1
        self._since += max(now - self._tried - TIMEOUT, 0)  # A long transfer is no waiting.
        host = _host_of(self._url, self._options)
        hopeless = self._count > 1 and 0 <= self._since - _gave_up.get(host, -math.inf) < 1
        if now - self._since >= patience() or hopeless:
            _gave_up[host] = now
            raise Unreachable(
                f"{message} It was tried {self._count} times in {now - self._since:.0f} s. Check "
                "the server and the network, and run it again."
            ) from None
        if now - self._since > 2 and not self._warned:
            self._warned = True
            logger.warning("{} Trying again for up to {:g} s.", message, patience())
        pause(self._pause * _jitter.uniform(0.5, 1))
        self._pause, self._tried = min(2 * self._pause, _LONGEST_PAUSE), time.monotonic()
