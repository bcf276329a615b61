"""The one retry loop: which failures are worth another try, for how long, and what to say then."""

import errno
import math
import os
import random
import re
import ssl
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

from captiondb.errors import CaptionDBError, UsageError
from captiondb.fs.urls import is_web, origin, protocol_of, redacted, shown
from captiondb.runtime.messages import logger
from captiondb.runtime.threads import pause

Result = TypeVar("Result")

TIMEOUT = 15  # seconds of silence from a server, after which a request has failed
usual_patience = ContextVar("usual_patience", default=30.0)  # seconds
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 3.0
_LASTING = (
    *(FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, FileExistsError),
    *(TypeError, ValueError, LookupError, AttributeError, NotImplementedError),
    ssl.SSLCertVerificationError,
)
_LASTING_CODES = (errno.EINVAL, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_ASKED_WAITS = 10  # times the patience, which a server's own requests to wait may add
_RATE_LIMIT = re.compile(r"\br=0;\s*t=(\d+)")  # The Hub's: none remain, for so many seconds.
_AWS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or a profile"
_GOOGLE = "GOOGLE_APPLICATION_CREDENTIALS, or `gcloud auth application-default login`"
_CREDENTIALS = {"s3": _AWS, "s3a": _AWS, "gs": _GOOGLE, "gcs": _GOOGLE}
_jitter = random.SystemRandom()  # The global generator is the user's.

# When each host was last given up. Work that was queued for it would otherwise wait as long again.
_gave_up: dict[tuple[str | None, ...], float] = {}


class Unreachable(CaptionDBError):
    """Storage failed. That says nothing of the data, so nothing may be skipped for it."""


class RequestRefused(Unreachable):
    """Asking again would not help."""


class Denied(RequestRefused):
    """The server refused. S3 answers so for a missing file too, to those who may not list."""


class NoRanges(Unreachable):
    """The server sends whole files only."""


class CannotList(Unreachable):
    """A folder's files may still be read, by whoever knows their names."""


class BadStatus(Exception):
    """An HTTP status that brings no bytes, in a form that the retries can judge."""

    def __init__(self, response: Any) -> None:
        super().__init__(f"the server answered {response.status} {response.reason or ''}")
        self.status, self.headers = response.status, response.headers


def patience() -> float:
    text = os.environ.get("CAPTIONDB_RETRY_SECONDS")
    try:
        return float(text) if text else usual_patience.get()
    except ValueError:
        raise UsageError(f"CAPTIONDB_RETRY_SECONDS must be a number, not {text!r}") from None


def http_status(error: BaseException) -> int:
    """0 if it has none. Clients differ in what they call it."""
    holders = error, getattr(error, "response", None)
    given = (getattr(one, name, 0) for one in holders for name in ("status", "status_code", "code"))
    return next((status for status in given if status and isinstance(status, int)), 0)


def _response_of(error: BaseException) -> Any:
    """File systems wrap their clients' errors."""
    return getattr(error, "response", None) or getattr(error.__cause__, "response", None)


def _boto_metadata(error: BaseException) -> Mapping[str, Any]:
    response = _response_of(error)
    return response.get("ResponseMetadata", {}) if isinstance(response, Mapping) else {}


def asked_wait(error: BaseException) -> float:
    """The seconds for which the server asked to be left alone, or 0."""
    headers = (
        _boto_metadata(error).get("HTTPHeaders")
        or getattr(error, "headers", None)
        or getattr(_response_of(error), "headers", None)
    )
    if limit := _RATE_LIMIT.search((headers or {}).get("ratelimit", "")):
        return float(limit[1])
    if (text := (headers or {}).get("retry-after", "").strip()).isdecimal():
        return float(text)
    with suppress(ValueError, OverflowError):
        return max(parsedate_to_datetime(text).timestamp() - time.time(), 0)
    return 0


def _is_denial(error: BaseException) -> bool:
    return (
        isinstance(error, PermissionError)
        or http_status(error) in (401, 403)
        or _boto_metadata(error).get("HTTPStatusCode") in (401, 403)  # s3fs knows only AWS's codes.
        or "Credential" in type(error).__name__
        or (type(error) is OSError and str(error).startswith("Forbidden"))  # gcsfs's 403
    )


def _credentials_for(url: str) -> str:
    if (protocol := protocol_of(origin(url))) == "hf":
        return (
            " (HF_TOKEN, or `hf auth login`), and that they may do so. A repository that is "
            "private, gated or misspelt is refused alike"
        )
    if protocol not in _CREDENTIALS:
        return ", and that they may do so"
    option = '"anon": True' if _CREDENTIALS[protocol] == _AWS else '"token": "anon"'
    return (
        f" ({_CREDENTIALS[protocol]}), and that they may do so. Read a public bucket with "
        f"--anonymous, or storage_options={{{option}}}"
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
    """The tries of one operation. It is given up early only if its own host has just been."""

    def __init__(self, url: str, verb: str, options: Mapping[str, Any]) -> None:
        self.url = url  # of the file that a failure names
        self._verb, self._options = verb, options
        self.start_again()

    def start_again(self) -> None:
        """Forget the failures so far, because a part of the operation has succeeded."""
        self._warned = False
        self._since = self._tried = time.monotonic()
        self._pause, self._count, self._waited = _FIRST_PAUSE, 0, 0.0

    def run(self, attempt: Callable[[], Result]) -> Result:
        """Call `attempt` until it returns, or until `failed` gives up."""
        while True:
            try:
                return attempt()
            except CaptionDBError:
                raise
            except Exception as error:
                # Libraries keep their errors in cycles. Through a traceback, those would hold all
                # that the callers have, such as a reader and its lock, until the next collection.
                failure = error.with_traceback(None)
            self.failed(failure)  # Out here, its errors hold no context that may show a secret.

    def failed(self, error: Exception) -> None:
        """Pause before the next try, or raise. `FileNotFoundError` is left for the caller."""
        if isinstance(error, FileNotFoundError):
            if isinstance(refusal := error.__cause__, Exception) and _is_denial(refusal):
                self.failed(refusal)  # The Hub's file system calls a private repository missing.
            raise FileNotFoundError(errno.ENOENT, "missing file", shown(self.url)) from None
        cause = " ".join(redacted(str(error), self._options, self.url).split())[:300].rstrip(".")
        message = f"{shown(self.url)} cannot be {self._verb}: {cause or type(error).__name__}."
        if _is_denial(error):
            cure = _credentials_for(self.url)
            raise Denied(f"{message} Check the credentials{cure}.") from None
        if _is_lasting(error):
            raise RequestRefused(f"{message} Check the URL and storage_options.") from None
        if asked := asked_wait(error):
            self._wait_as_asked(asked, message)
            return
        now, self._count = time.monotonic(), self._count + 1
        self._since += max(now - self._tried - TIMEOUT, 0)  # A long transfer is no waiting.
        host = _host_of(self.url, self._options)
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

    def _wait_as_asked(self, seconds: float, message: str) -> None:
        """A rate limit may last minutes, and is no sign that the server is down."""
        self._waited += seconds
        if self._waited > (_ASKED_WAITS + 1) * patience():
            raise Unreachable(
                f"{message} The server asks for a wait of {seconds:.0f} s. Run it again later, "
                "or raise CAPTIONDB_RETRY_SECONDS."
            ) from None
        if seconds > 2:
            logger.warning("{} Waiting {:.0f} s, as the server asks.", message, seconds)
        started = time.monotonic()
        pause(seconds + min(seconds, _LONGEST_PAUSE) * _jitter.uniform(0, 0.3))
        self._tried = time.monotonic()
        self._since += self._tried - started
