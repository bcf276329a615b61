"""Functions run on a Ray cluster, with their errors as they would be at home."""

import os
import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from captiondb.errors import CaptionDBError
from captiondb.packing.ray.cluster import environment, first_line
from captiondb.runtime.environment import require
from captiondb.runtime.messages import logger

Returned = TypeVar("Returned")

_RETRIES = 4  # of a task whose worker or node was lost
_STOP_SECONDS = 20
_POLL_SECONDS = 1
_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
# Not AWS_PROFILE and its like, which name things on one machine.
_SETTINGS = (
    *("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION"),
    *("AWS_EC2_METADATA_DISABLED", "CAPTIONDB_RETRY_SECONDS"),
)


class WorkerEnvironment:
    """The driver's folder and variables, so that paths and URLs mean the same to a worker.

    They travel as a task's argument: Ray logs a `runtime_env`, and shows it on its dashboard.
    """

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


class _Failure(NamedTuple):
    """Returned rather than raised: Ray logs a traceback, whose causes may hold a signed URL."""

    message: str


def _run(
    worker_environment: WorkerEnvironment, function: Callable[..., Any], arguments: Any
) -> tuple[Any, dict[str, str]]:
    """The result, and the first warning of each kind. Nobody reads a worker's own log."""
    warnings: dict[str, str] = {}

    def keep(message: Any) -> None:
        text = message.record["message"]
        warnings.setdefault(message.record["extra"].get("kind", text), text)

    sink = logger.add(keep, level="WARNING", filter="captiondb")
    try:
        with worker_environment.entered():
            return function(*arguments), warnings
    except CaptionDBError as error:
        return _Failure(str(error)), warnings
    finally:
        with suppress(ValueError):  # A transform may have removed every sink.
            logger.remove(sink)


class Broadcast:
    """A value that is sent to the cluster once, for any task to use.

    The task itself unpickles it, in the driver's environment, since a store opens as it is.
    """

    def __init__(self, reference: Any) -> None:
        self._reference = reference

    @cached_property
    def value(self) -> Any:
        try:
            return pickle.loads(require("ray", "ray").get(self._reference))
        except (ImportError, AttributeError) as error:
            raise CaptionDBError(
                f"A Ray worker cannot load the pack's code: {first_line(error)}. Install the same "
                "packages on every node."
            ) from None


def pickled(value: Any) -> bytes:
    """Lambdas and a script's own classes too."""
    try:
        return bytes(require("ray.cloudpickle", "ray").dumps(value))
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            f"a transform or a reader has to pickle, to be sent to Ray's workers: {error}"
        ) from None


class RayWorkers:
    """Close it, to stop the tasks that are left.

    Each task works on `cores` cores. It does not `reserve` them if it waits for work that needs
    them, as a Ray Dataset's own steps do.
    """

    def __init__(self, ray: Any, name: str, cores: int, *, reserve: bool) -> None:
        self._ray, self._name, self._reserve = ray, name, reserve
        most = max(node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"])
        if not most:
            logger.warning("The Ray cluster has no CPUs yet. Waiting for a node that has.")
        self.cores = max(min(cores, int(most) or cores), 1)
        self._task = ray.remote(
            name="captiondb.pack",
            num_cpus=self.cores if reserve else 0,
            max_retries=_RETRIES,
            scheduling_strategy="SPREAD",
        )(_run)
        self._environment = WorkerEnvironment()
        self._running: set[Any] = set()
        self._closed = threading.Event()
        self._warned: set[str] = set()
        self._warning = threading.Lock()

    @property
    def window(self) -> int:
        """How many tasks may be under way. A cluster grows and shrinks."""
        slots = max(int(self._ray.cluster_resources().get("CPU", 0)) // self.cores, 1)
        return 2 * slots if self._reserve else slots

    def share(self, value: Any) -> Broadcast:
        return Broadcast(self._ray.put(pickled(value)))

    def submit(self, function: Callable[..., Returned], *arguments: Any) -> Callable[[], Returned]:
        """Start a task. What is returned waits for it, on any thread."""
        reference = self._task.remote(self._environment, function, arguments)
        self._running.add(reference)
        return lambda: self._result(reference)

    def _result(self, reference: Any) -> Any:
        errors = self._ray.exceptions
        try:
            while not self._closed.is_set():
                with suppress(errors.GetTimeoutError):
                    result, warnings = self._ray.get(reference, timeout=_POLL_SECONDS)
                    break
            else:
                raise CaptionDBError(f"{self._name}: the pack was stopped. Run it again.")
        except errors.RayError as error:
            self._running.discard(reference)
            cause = getattr(error, "cause", error)
            if not isinstance(cause, errors.RayError):  # a transform's own error
                raise cause from error
            raise CaptionDBError(
                f"{self._name}: a Ray task failed: {first_line(cause)}. Check that every node has "
                "this captiondb and enough memory, and run it again."
            ) from None
        self._running.discard(reference)
        with self._warning:
            for kind, text in warnings.items():
                if kind not in self._warned:
                    self._warned.add(kind)
                    logger.warning("{}", text)
        if isinstance(result, _Failure):
            raise CaptionDBError(result.message)
        return result

    def call(self, function: Callable[..., Returned], *arguments: Any) -> Returned:
        return self.submit(function, *arguments)()

    def map(
        self, function: Callable[[Any], Returned], values: Iterable[Any]
    ) -> Iterator[tuple[Any, Returned]]:
        """Each value with its result, in order, with few begun early."""
        begun: deque[tuple[Any, Callable[[], Returned]]] = deque()
        ahead = 2 * self.window
        for value in values:
            begun.append((value, self.submit(function, value)))
            if len(begun) > ahead:
                value, result = begun.popleft()
                yield value, result()
        for value, result in begun:
            yield value, result()

    def close(self) -> None:
        """A task that went on would write into a folder that is being tidied."""
        running, self._running = list(self._running), set()
        try:
            for reference in running:
                self._ray.cancel(reference)
            if running:
                self._ray.wait(
                    running, num_returns=len(running), timeout=_STOP_SECONDS, fetch_local=False
                )
        finally:
            self._closed.set()
