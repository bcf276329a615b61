"""What a worker borrows from the driver, so that paths and URLs mean the same to both."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from captiondb.packing.ray.cluster import environment

_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
# Not AWS_PROFILE and its like, which name things on one machine.
_SETTINGS = (
    *("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION"),
    *("AWS_EC2_METADATA_DISABLED", "CAPTIONDB_RETRY_SECONDS"),
)


class WorkerEnvironment:
    """They travel as a task's argument: Ray logs a `runtime_env`, and shows it on its dashboard."""

    def __init__(self) -> None:
        self._folder = Path.cwd()
        names = [name for name in _SETTINGS if name in os.environ]
        if _KEYS[0] in os.environ:  # A worker's own token must not go with the driver's keys.
            names += _KEYS
        self._variables = {name: os.environ.get(name) for name in names}

    @contextmanager
    def entered(self) -> Iterator[None]:
        with environment(self._variables), ExitStack() as stack:
            with suppress(OSError):  # It matters only to relative paths, which then fail.
                before = Path.cwd()
                os.chdir(self._folder)
                stack.callback(os.chdir, before)
            yield
